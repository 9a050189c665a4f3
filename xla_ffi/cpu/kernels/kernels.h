// The CPU's inner loops. Each *_kernels.cc here is compiled once for each instruction set, in the
// namespace JAXCOLL_ISA, and the best set that the processor has is chosen at load.
#pragma once

#include <cstddef>
#include <vector>

#include "core/dtype.h"
#include "cpu/kernels/codec_kernels.h"

namespace jaxcoll {

// Combines the sources from first to last, so that the result's bits depend on nothing else.
struct Reduction {
  DType dtype;
  Op op;
  const std::byte* const* sources;
  int count;
  int addends = count;  // What kMean divides by: more than `count` if the sources are sums.
  u64 bytes;
  std::byte* output;
  std::byte* copy = nullptr;   // If set, it gets the result too.
  bool stream_output = false;  // With non-temporal stores.
  bool stream_copy = false;
  // For kF16 and kBF16: which sources, and whether the output, are float32, and so twice `bytes`.
  const bool* wide_sources = nullptr;
  bool wide_output = false;
  // If set, a source that is overwritten from `refill_from` as soon as it has been read.
  std::byte* refill = nullptr;
  const std::byte* refill_from = nullptr;
  bool prefetch_sources = false;  // All but `refill`.
  bool prefetch_refill = false;   // That is `refill_from`.
};

// Copies a message to the output and the reply over the message, in one pass.
struct Swap {
  std::byte* message;
  std::byte* output;
  const std::byte* reply;
  u64 bytes;
  bool stream;                   // Whether `output` and `also_to` get non-temporal stores.
  std::byte* also_to = nullptr;  // If set, the same pass copies `also_from` there.
  const std::byte* also_from = nullptr;
  bool prefetch = false;  // Both `reply` and `also_from`.
};

struct LowRankKernels;
struct TopKKernels;

struct Kernels {
  const char* instruction_set;
  void (*reduce)(const Reduction&);
  void (*copy)(std::byte* to, const std::byte* from, u64 bytes, bool stream);
  void (*swap)(const Swap&);
  // Between `count` values of kF16 or kBF16 and float32.
  void (*widen)(DType, const std::byte* from, u64 count, float* to);
  void (*narrow)(DType, const float* from, u64 count, std::byte* to);
  // Between `count` float32 sums of half-precision values and a shorter form that keeps every bit.
  // They return the length of that form, or 0 if it may exceed `room` or does exceed `bytes`.
  u64 (*pack_sums)(const float* from, u64 count, std::byte* to, u64 room);
  u64 (*unpack_sums)(const std::byte* from, u64 bytes, u64 count, float* to);
  const CodecKernels& codec;
  const LowRankKernels& low_rank;
  const TopKKernels& top_k;
};

// Those that this processor can run, best first. All give the same bits.
std::vector<const Kernels*> SupportedKernels();
const Kernels& BestKernels();

// XLA's threads flush subnormal numbers to zero and ours do not. Kernels run inside this scope, so
// that the result does not depend on the thread.
class IeeeArithmetic {
 public:
  IeeeArithmetic();
  ~IeeeArithmetic();
  IeeeArithmetic(const IeeeArithmetic&) = delete;

 private:
  u64 saved_;
};

// The opposite, for kernels that stand in for XLA's own code. XLA may call those on our threads
// too.
class FlushToZero {
 public:
  FlushToZero();
  ~FlushToZero();
  FlushToZero(const FlushToZero&) = delete;

 private:
  u64 saved_;
};

}  // namespace jaxcoll
