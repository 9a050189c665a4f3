// The engine for NVIDIA GPUs. A participant's `device` is an index into the engine's GPUs.
#pragma once

#include <functional>
#include <map>

#include "core/communicator.h"
#include "core/topology.h"
#include "gpu/nccl/messenger.h"
#include "gpu/nccl/watchdog.h"
#include "runtime/registry.h"

namespace jaxcoll {

class NcclEngine final : public Engine {
 public:
  struct Options {
    Job job;
    std::vector<Location> locations = {};  // By rank.
    std::vector<cuda::Gpu*> gpus = {};
    std::shared_ptr<fault::Monitor> monitor;
    bool programs_wait = true;  // Without it, AwaitCalls does nothing.
  };

  static Status Start(Options options, std::shared_ptr<NcclEngine>* engine);

  // NCCL connects within the group's first call, where the watchdog can see it wait.
  Status Connect(const Group& group, std::unique_ptr<Communicator>* communicator) override;
  void Stop() override;

  // Makes the communicator of `child` out of that of `parent`, all of whose members call this with
  // their earlier calls finished. `child` may have no members. If the parent has not connected,
  // this does nothing, and the child connects in its first call.
  Status Split(const Group& parent, const Group& child);

  // Frees what the engine holds. Every rank must have stopped: until then NCCL's threads may still
  // be sending what a finished kernel has handed them.
  void Close();

  // Ends a program: waits until all calls that this GPU has been given have succeeded.
  Status AwaitCalls(int device, cuda::Stream stream);

  // The error of a call that has failed, if there is one. It does not wait for the GPUs.
  Status Check();

  // Whether an error has been given to anyone.
  bool has_reported() const { return has_reported_.load(); }

  // The rest is for NcclCommunicator and Messenger.

  Status Watch(const std::shared_ptr<nccl::GroupState>& group);

  // Connects the group's communicator, for the current GPU. Only its members take part.
  Status Join(nccl::GroupState& group);

  // Runs `enqueue` for the call that the group has just logged, unless the engine has failed.
  Status Launch(nccl::GroupState& group, cuda::Stream stream,
                const std::function<Status()>& enqueue);

  // Calls `poll(&ready)` until it is, or fails, or the engine does.
  Status Await(const nccl::GroupState& group, const std::function<Status(bool*)>& poll);

  // Waits for NCCL's thread to connect, or to launch its kernel, and not for the kernel.
  Status AwaitComm(const nccl::GroupState& group);

  const nccl::Api& api() const { return api_; }
  nccl::Messenger& messenger() { return messenger_; }
  const Options& options() const { return options_; }
  nccl::Watchdog& watchdog() { return watchdog_; }

 private:
  NcclEngine(const nccl::Api& api, Options options, std::vector<cuda::SharedWord> failed)
      : api_(api),
        options_(std::move(options)),
        failed_(std::move(failed)),
        watchdog_(*options_.monitor, failed_) {}

  Status FindGroup(const Group& group, nccl::GroupState** state);
  Status ShareId(const nccl::GroupState& group, nccl::UniqueId* id);

  // Gives the job's error as that of `call`, once the program's buffers are safe to free.
  Status FailProgram(int device, cuda::Stream stream, const nccl::LoggedCall& call);
  Status Error(const nccl::LoggedCall& call);

  const nccl::Api& api_;
  const Options options_;
  const std::vector<cuda::SharedWord> failed_;  // By device.
  nccl::Watchdog watchdog_;
  std::atomic<bool> has_reported_ = false;
  nccl::Messenger messenger_{*this};
  std::mutex mutex_;
  std::map<std::pair<u64, int>, std::shared_ptr<nccl::GroupState>> groups_;  // By hash and place.
  std::map<u64, std::atomic<u64>> arrivals_;  // By group: see NcclCommunicator::LocalBarrier.
  std::map<std::pair<u64, int>, std::atomic<u64>> calls_in_set_;  // By set_id and device.
};

Registry& CudaRegistry();

}  // namespace jaxcoll
