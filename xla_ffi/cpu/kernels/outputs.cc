#include "cpu/kernels/outputs.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace jaxcoll {
namespace {

constexpr u64 kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1.
// Faulting this much in by small pages takes longer than making a huge one.
constexpr u64 kMinBytesToCollapse = 512 << 10;

// The size of the output that goes with `bytes` of the bucket.
u64 OutputBytes(const Call& call, int members, u64 bytes) {
  if (call.input_rows > 0) return bytes / call.input_rows * call.output_rows;
  return Traits(call.kind).block_per_member_out ? bytes * members : bytes;
}

// MADV_COLLAPSE would override the administrator's "never".
bool AllowsHugePages() {
  static const bool allowed = [] {
    std::string choices;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), choices);
    return !choices.empty() && choices.find("[never]") == std::string::npos;
  }();
  return allowed;
}

bool IsFresh(u64 address) {
  static const u64 page = getpagesize();
  unsigned char resident = 1;
  mincore(reinterpret_cast<void*>(address / page * page), 1, &resident);
  return (resident & 1) == 0;
}

// At an output's ends, the allocator's metadata has already faulted in small pages, so a later
// fault cannot make a huge one. MADV_COLLAPSE still can, and keeps the contents.
void CollapseIfFresh(u64 begin, u64 end) {
  if (end < begin + kMinBytesToCollapse || !IsFresh((begin + end) / 2)) return;
  // The kernel refuses a range with no page at all. The byte may be an input's, so it must stay.
  volatile char* first = reinterpret_cast<volatile char*>(begin);
  *first = *first;
  madvise(reinterpret_cast<void*>(begin / kHugePage * kHugePage), kHugePage, kCollapse);
}

// All of this is only advice, which a kernel may refuse.
void AdviseHugePages(std::span<std::byte> output) {
  const u64 begin = reinterpret_cast<u64>(output.data()), end = begin + output.size();
  const u64 first = std::min(RoundUp(begin, kHugePage), end);
  const u64 last = std::max(end / kHugePage * kHugePage, first);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  CollapseIfFresh(begin, first);
  CollapseIfFresh(last, end);
}

}  // namespace

bool OutgrowsCache(const Call& call, int members) {
  // The members share one last-level cache, which also holds their inputs.
  return OutputBytes(call, members, call.bytes) * members >= 16 << 20;
}

bool ReadsFromMemory(const Call& call, int members) {
  const KindTraits& traits = Traits(call.kind);
  const u64 input_bytes = call.bytes * (traits.block_per_member_in ? members : 1);
  // A sum leaves the processor less room to run ahead by itself, and so gains sooner.
  return OutgrowsCache(call, members) || input_bytes * members >= (traits.reduces ? 8u : 16u) << 20;
}

bool RequestHugePages(const Call& call, int members) {
  if (OutputBytes(call, members, call.bytes) < kHugePage) return false;
  const Leaf& largest = *std::ranges::max_element(call.leaves, {}, &Leaf::bytes);
  const u64 middle = OutputBytes(call, members, largest.bytes) / 2;
  const bool is_fresh =
      largest.output != nullptr && IsFresh(reinterpret_cast<u64>(largest.output + middle));
  for (const Leaf& leaf : call.leaves) {
    if (leaf.output == nullptr || !AllowsHugePages()) continue;
    AdviseHugePages({leaf.output, OutputBytes(call, members, leaf.bytes)});
  }
  return is_fresh;
}

void RequestHugePages(std::span<std::byte> output) {
  if (output.size() >= kHugePage && AllowsHugePages()) AdviseHugePages(output);
}

}  // namespace jaxcoll
