// What one call puts on a GPU's stream. It is worked out from the call alone, with no GPU, so that
// lowering can ask how much scratch memory it needs.
#pragma once

#include <vector>

#include "core/call.h"
#include "gpu/runtime/gpu.h"
#include "gpu/runtime/nccl.h"

namespace jaxcoll::nccl {

using cuda::Address;

inline constexpr u64 kScratchAlignment = 256;

// From this size, NCCL reads and writes a leaf where it lies.
inline constexpr u64 kLargeLeaf = 1 << 20;

// One NCCL collective, or a set of sends and receives.
struct Transfer {
  Kind kind;
  Address from, to;
  u64 bytes;                 // Of one block.
  Type type = Type::kUint8;  // Matters to reductions only.
  u64 to_stride = 0;         // Between the blocks that an alltoall receives.
  bool always_sums = false;  // Whatever the call's op.
  int peer = -1;             // A ragged call's is one send, or if `from` is 0 one receive.
};

// Runs in the order of the fields. Each list of transfers is one NCCL group, unless it is empty.
struct Round {
  cuda::Rows<cuda::CopyRow> pack;
  cuda::Rows<cuda::ConvertRow> widen;
  cuda::Rows<cuda::CodecRow> encode;
  std::vector<Transfer> exchange;
  // Where our kernels reduce, each member does its share and an allreduce gathers the shares.
  cuda::Rows<cuda::ReduceRow> reduce;
  cuda::Rows<cuda::CodecRow> sum;
  cuda::Rows<cuda::ConvertRow> narrow;
  std::vector<Transfer> gather;
  cuda::Rows<cuda::CopyRow> unpack;
  cuda::Rows<cuda::CodecRow> decode;

  void Clear();  // Keeps the memory.
};

// Twice the default bucket, so that a bucket takes one round unless it has a larger leaf.
inline constexpr u64 kRoundBytes = 64 << 20;

struct Schedule {
  // These five are given, and all but `self` are the same on every member.
  u32 members = 1;
  u32 self = 0;
  bool spans_hosts = false;
  // A round takes this much of the inputs that NCCL cannot reduce as they are, and needs about
  // twice as much scratch memory for them. Everything else travels in the first round.
  u64 round_bytes = kRoundBytes;
  bool one_on_each_host = false;

  std::vector<Round> rounds = {};
  cuda::Rows<cuda::PoisonRow> poison = {};

  Address table_buffer = 0;
  Address check = 0;      // Of a cuda::Check, unless the group has one member.
  u64 scratch_bytes = 0;  // Whatever the addresses. Only a call's root needs more than others.

  // Replaces the previous call's plan.
  void Plan(const Call& call);
};

// Enough wherever the members are, so that a compiled program need not know. Of `self`, it
// matters only whether that is the call's root. A ragged call has no lengths here, and each leaf
// is as long as its input or its output, whichever is longer.
u64 ScratchBytes(const Call& call, u32 members, u32 self);

inline Address AddressOf(const void* pointer) { return reinterpret_cast<Address>(pointer); }

}  // namespace jaxcoll::nccl
