// A job of several ranks as threads, each with an nccl engine of its own, and the calls to give it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "gpu/nccl/engine.h"
#include "support/monitors.h"

namespace jaxcoll::testing {

struct LeafSpec {
  DType dtype;
  i64 count;  // In one block.
  Encoding encoding = {};
  bool residual = false;
  u64 misalignment = 0;  // Of the input, in elements. The output's is one more.
};

struct CallSpec {
  Kind kind;
  Op op;
  std::vector<LeafSpec> leaves;
  std::vector<i32> sources = {};
  // In a ragged call, by sender and receiver. A leaf's count is then that of a row.
  std::vector<i32> rows_sent = {};
};

// Ends exactly where its allocation does, so that AddressSanitizer sees any access past it.
class Buffer {
 public:
  Buffer(u64 bytes, u64 misalignment)
      : storage_(bytes + misalignment, std::byte{0x5a}), misalignment_(misalignment) {}
  std::span<std::byte> bytes() { return std::span(storage_).subspan(misalignment_); }

 private:
  std::vector<std::byte> storage_;
  u64 misalignment_;
};

// One member's side of a call, with its memory.
class Side {
 public:
  Side(const CallSpec& spec, int members, int self);

  Call& call() { return *call_; }
  std::vector<Buffer> inputs, outputs, residuals;

 private:
  CallBuilder builder_;
  Call* call_;
  std::vector<i32> lengths_;
  std::vector<std::byte> scratch_;
};

// Runs `function(index)` for each index at once.
void InParallel(int count, const std::function<void(int)>& function);

class World {
 public:
  // Members are numbered rank by rank, and member m has the doubles' GPU m. Each rank has a
  // host of its own, unless `one_host`.
  explicit World(int ranks, int gpus_each = 1, double timeout = 60, bool one_host = false);
  ~World();

  int size() const { return everyone.size(); }
  Registry& registry(int rank) { return *ranks_[rank].registry; }
  NcclEngine& engine(int rank) { return *ranks_[rank].engine; }
  std::span<cuda::Gpu* const> gpus(int rank) { return engine(rank).options().gpus; }
  cuda::Stream stream(int member) { return streams_[member]; }

  // In the group of `members`, or else of everyone. On the member's stream, unless `side` has one.
  Status Enqueue(int member, Side& side, const std::vector<int>& members = {});
  Status Run(int member, Side& side, const std::vector<int>& members = {});  // And waits.

  void Leave(int rank);  // As at its shutdown().
  void Kill(int rank);   // As if its process had died.

  std::vector<Participant> everyone;

 private:
  struct Rank {
    std::unique_ptr<Registry> registry;
    std::shared_ptr<NcclEngine> engine;
  };

  std::optional<Monitors> monitors_;
  std::vector<Rank> ranks_;
  std::vector<cuda::Stream> streams_;
};

}  // namespace jaxcoll::testing
