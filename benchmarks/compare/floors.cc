// The work that no collective can avoid, with no protocol around it. See floors.py.
#define JAXCOLL_ISA floors

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "cpu/kernels/streaming.h"

using namespace jaxcoll;
using namespace jaxcoll::floors;

namespace {

typedef u32 Line __attribute__((vector_size(kLine), aligned(1)));

constexpr u64 kChunk = 32 << 10;
constexpr u64 kBuffers = 4;

struct Shared {
  struct {
    alignas(2 * kLine) std::atomic<u64> chunks;
  } done[2];
  alignas(4096) std::byte buffers[kBuffers][kChunk];
};

// Visits this rank's next chunks, at most `ahead` - 1 beyond those that the other rank has done.
template <typename Visit>
bool InStep(Shared& shared, int rank, u64 chunks, u64 ahead, Visit visit) {
  u64 done = shared.done[rank].chunks.load();
  for (const u64 end = done + chunks; done < end;) {
    for (u64 spins = 0; shared.done[1 - rank].chunks.load() + ahead <= done; ++spins) {
      if (spins > 1 << 10) sched_yield();
      if (spins > 1 << 26) return false;
    }
    visit(done);
    shared.done[rank].chunks.store(++done, std::memory_order_release);
  }
  return true;
}

template <int kReads, int kWrites, bool kStream>
void Pass(const Line* from, Line* to, u64 lines) {
  const bool prefetch = lines * kLine >= 2 << 20;
  for (u64 i = 0; i < lines; ++i) {
    for (int block = 0; prefetch && block < kReads; ++block) {
      PrefetchAhead(reinterpret_cast<const std::byte*>(from + block * lines + i), kLine);
    }
    const Line sum = from[i] + from[i + (kReads - 1) * lines];
    for (int block = 0; block < kWrites; ++block) {
      if (kStream) StreamLine(to + block * lines + i, &sum);
      if (!kStream) to[block * lines + i] = sum;
    }
  }
  if (kStream) FinishStreaming();
}

}  // namespace

// Reads one or two blocks of `bytes`, and writes one or two. `to` starts a line.
extern "C" void PassOverMemory(const Line* from, int reads, Line* to, int writes, u64 bytes,
                               bool stream, int calls) {
  const auto cached = reads == 2    ? Pass<2, 1, false>
                      : writes == 2 ? Pass<1, 2, false>
                                    : Pass<1, 1, false>;
  const auto streamed = reads == 2    ? Pass<2, 1, true>
                        : writes == 2 ? Pass<1, 2, true>
                                      : Pass<1, 1, true>;
  while (calls-- > 0) (stream ? streamed : cached)(from, to, bytes / kLine);
}

// Each of two processes updates `bytes` that the other has just written. False if that one is gone.
extern "C" bool TradeLines(Shared* shared, int rank, u64 bytes, int calls) {
  const u64 chunk = std::min(bytes, kChunk), per_call = bytes / chunk;
  const u64 ahead = per_call > 1 ? 2 : 1;
  return InStep(*shared, rank, calls * per_call, ahead, [&](u64 i) {
    Line* lines =
        reinterpret_cast<Line*>(shared->buffers[2 * (i % ahead) + (i / ahead + rank) % 2]);
    Pass<1, 1, false>(lines, lines, chunk / kLine);
  });
}
