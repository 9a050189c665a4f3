#include "gpu/nccl/comm.h"

#include <utility>

#include "core/traffic.h"

namespace jaxcoll::nccl {
namespace {

u64 CountOf(const Transfer& transfer) {
  constexpr u64 kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // By Type.
  return transfer.bytes / kSizes[static_cast<int>(transfer.type)];
}

// The unpacking divides a mean. NCCL's average would scale every term, and round differently.
Reduction ReductionFor(Op op) {
  if (op == Op::kMin) return Reduction::kMin;
  if (op == Op::kMax) return Reduction::kMax;
  return op == Op::kProd ? Reduction::kProd : Reduction::kSum;
}

void* Pointer(Address address) { return reinterpret_cast<void*>(address); }

Status Aborted() { return Status::Error("the communicator was aborted."); }

}  // namespace

Status Comm::Connect(const UniqueId& id) {
  const std::lock_guard lock(mutex_);
  if (aborted_) return Aborted();
  begun_ = true;
  Config config;
  return api_.Check(api_.ncclCommInitRankConfig(&handle_, members_, id, self_, &config));
}

// With no config, the child takes this one's: it does not block, and shares no resources.
Status Comm::Split(int color, int key) {
  const std::lock_guard lock(mutex_);
  if (aborted_) return Aborted();
  expects_child_ = color != kNoColor;
  return api_.Check(api_.ncclCommSplit(handle_, color, key, &child_, nullptr));
}

Status Comm::GiveChild(Comm& child) {
  const std::scoped_lock lock(mutex_, child.mutex_);
  if (aborted_ || child.aborted_) return Aborted();
  child.handle_ = std::exchange(child_, nullptr);
  child.begun_ = true;
  expects_child_ = false;
  return {};
}

template <typename Each, typename PostOne>
Status Comm::InGroup(std::span<const Each> transfers, PostOne post) {
  const std::lock_guard lock(mutex_);
  if (aborted_) return Aborted();
  launching_.emplace();
  JAXCOLL_TRY(api_.Check(api_.ncclGroupStart()));
  Status posted;
  for (size_t i = 0; i < transfers.size() && posted.ok(); ++i) posted = post(transfers[i]);
  // Even after an error: the group belongs to the thread, on which XLA calls NCCL too.
  const Result ended = api_.ncclGroupEnd();
  return posted.ok() ? api_.Check(ended) : posted;
}

Status Comm::Enqueue(const Call& call, std::span<const Transfer> transfers) {
  return InGroup(transfers, [&](const Transfer& each) { return Post(call, each); });
}

Status Comm::Enqueue(std::span<const PeerTransfer> transfers, Stream stream) {
  return InGroup(transfers, [&](const PeerTransfer& each) { return Post(each, stream); });
}

Status Comm::Post(const PeerTransfer& transfer, Stream stream) {
  const auto [sends, peer, address, bytes] = transfer;
  if (!sends) {
    return api_.Check(api_.ncclRecv(Pointer(address), bytes, Type::kUint8, peer, handle_, stream));
  }
  if (peer != self_) bytes_sent.fetch_add(bytes, std::memory_order_relaxed);
  return api_.Check(api_.ncclSend(Pointer(address), bytes, Type::kUint8, peer, handle_, stream));
}

Status Comm::Post(const Call& call, const Transfer& transfer) {
  const void* from = Pointer(transfer.from);
  void* to = Pointer(transfer.to);
  const u64 bytes = transfer.bytes, to_all_peers = bytes * (members_ - 1);
  const Reduction reduction = transfer.always_sums ? Reduction::kSum : ReductionFor(call.op);
  const auto counted = [&](u64 sent, Result result) {
    bytes_sent.fetch_add(sent, std::memory_order_relaxed);
    return api_.Check(result);
  };
  const auto send = [&](Address block, int peer) {
    return Post({true, peer, block, bytes}, call.stream);
  };
  const auto receive = [&](Address block, int peer) {
    return Post({false, peer, block, bytes}, call.stream);
  };

  switch (transfer.kind) {
    case Kind::kAllreduce:
      return counted(2 * to_all_peers / members_,
                     api_.ncclAllReduce(from, to, CountOf(transfer), transfer.type, reduction,
                                        handle_, call.stream));
    case Kind::kReduceScatter:
      return counted(to_all_peers,
                     api_.ncclReduceScatter(from, to, CountOf(transfer), transfer.type, reduction,
                                            handle_, call.stream));
    case Kind::kAllgather:
      return counted(to_all_peers,
                     api_.ncclAllGather(from, to, bytes, Type::kUint8, handle_, call.stream));
    case Kind::kBroadcast: {
      const int root = call.sources[self_];
      return counted(root == self_ ? to_all_peers : 0,
                     api_.ncclBroadcast(from, to, bytes, Type::kUint8, root, handle_, call.stream));
    }
    case Kind::kAlltoall:
      for (int peer = 0; peer < members_; ++peer) {
        JAXCOLL_TRY(send(transfer.from + peer * bytes, peer));
        JAXCOLL_TRY(receive(transfer.to + peer * transfer.to_stride, peer));
      }
      return {};
    case Kind::kPermute:
      for (int peer = 0; peer < members_; ++peer) {
        if (call.sources[peer] == self_) JAXCOLL_TRY(send(transfer.from, peer));
      }
      if (call.sources[self_] == kNoSource) return {};
      return receive(transfer.to, call.sources[self_]);
    case Kind::kReduce:
      return counted(call.sources[0] == self_ ? 0 : bytes,
                     api_.ncclReduce(from, to, CountOf(transfer), transfer.type, reduction,
                                     call.sources[0], handle_, call.stream));
    case Kind::kGather:
      for (int peer = 0; call.sources[0] == self_ && peer < members_; ++peer) {
        JAXCOLL_TRY(receive(transfer.to + peer * bytes, peer));
      }
      return send(transfer.from, call.sources[0]);
    case Kind::kScatter:
      for (int peer = 0; call.sources[0] == self_ && peer < members_; ++peer) {
        JAXCOLL_TRY(send(transfer.from + peer * bytes, peer));
      }
      return receive(transfer.to, call.sources[0]);
    case Kind::kAllgatherRagged:
    case Kind::kAlltoallRagged:
      return transfer.from ? send(transfer.from, transfer.peer)
                           : receive(transfer.to, transfer.peer);
    default:
      return Status::Error(std::string("NCCL has no ") + Traits(transfer.kind).name +
                           ". Compile the program again with this version of jaxcoll.");
  }
}

Status Comm::Poll(bool* ready) {
  const std::lock_guard lock(mutex_);
  if (aborted_) return Aborted();
  Result state = Result::kInProgress;
  if (handle_ != nullptr) JAXCOLL_TRY(api_.Check(api_.ncclCommGetAsyncError(handle_, &state)));
  *ready = state == Result::kSuccess && (!expects_child_ || std::atomic_ref(child_).load());
  if (*ready && launching_) {
    ++groups_launched;
    seconds_in_groups += launching_->seconds();
    launching_.reset();
  }
  return api_.Check(state);
}

void Comm::Abort() {
  std::unique_lock lock(mutex_);
  aborted_ = true;
  const Handle handle = std::exchange(handle_, nullptr);
  lock.unlock();
  if (handle == nullptr) return;
  api_.ncclCommAbort(handle);
  // That has ended any Split, which may have left a child.
  if (const Handle child = std::atomic_ref(child_).exchange(nullptr)) api_.ncclCommAbort(child);
}

}  // namespace jaxcoll::nccl
