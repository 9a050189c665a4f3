#include "cpu/kernels/kernels.h"
#include "cpu/kernels/streaming.h"

namespace jaxcoll::JAXCOLL_ISA {
namespace {

JAXCOLL_INLINE void CopyLine(std::byte* to, const std::byte* from, bool stream) {
  if (stream) return StreamLine(to, from);
  CopyVectors<kLine>(to, from);
}

}  // namespace

void Copy(std::byte* to, const std::byte* from, u64 bytes, bool stream) {
  u64 done = 0;
  if (stream && bytes >= kMinStreamedBytes) {
    done = -reinterpret_cast<u64>(to) % kLine;
    __builtin_memcpy(to, from, done);
    for (; done + kLine <= bytes; done += kLine) StreamLine(to + done, from + done);
    FinishStreaming();
  }
  if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);  // Empty may be null.
}

void SwapMessage(const Swap& swap) {
  const auto [message, output, reply, bytes, stream, also_to, also_from, prefetch] = swap;
  const bool stream_output = stream && StartsLine(output);
  const bool stream_also = stream && StartsLine(also_to);
  u64 done = 0;
  const bool prefetch_also = prefetch && also_to != nullptr && also_from != reply;
  for (; done + kLine <= bytes; done += kLine) {
    if (prefetch) PrefetchAhead(reply + done, kLine);
    if (prefetch_also) PrefetchAhead(also_from + done, kLine);
    CopyLine(output + done, message + done, stream_output);
    CopyLine(message + done, reply + done, /*stream=*/false);
    if (also_to != nullptr) CopyLine(also_to + done, also_from + done, stream_also);
  }
  if (stream) FinishStreaming();
  __builtin_memcpy(output + done, message + done, bytes - done);
  __builtin_memcpy(message + done, reply + done, bytes - done);
  if (also_to != nullptr) __builtin_memcpy(also_to + done, also_from + done, bytes - done);
}

}  // namespace jaxcoll::JAXCOLL_ISA
