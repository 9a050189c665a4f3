// Pinned memory through which tables reach a GPU, and lengths the host. CUDA may make the host wait
// for the stream during a copy from pageable memory, and the stream may be waiting for a peer.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <span>

#include "gpu/runtime/driver.h"

namespace jaxcoll::cuda {

class UploadPool {
 public:
  static constexpr u64 kSlots = 128, kSlotBytes = 32 << 10;

  explicit UploadPool(const Driver& driver) : driver_(driver) {}

  // Pins all of it, for the current GPU. Pinning later could wait for that GPU's kernels.
  Status Allocate();

  // Queues a copy of up to kSlotBytes, after which `bytes` may change. It never waits: if the GPU
  // has yet to read the next slot, it copies nothing and sets `queued` to false.
  Status TryUpload(Address to, std::span<const std::byte> bytes, Stream stream, bool* queued);

  // Calls its argument until that sets `ready` or fails, or until it gives up.
  using Await = std::function<Status(const std::function<Status(bool* ready)>&)>;

  // Fills `bytes` from the GPU's memory, once the stream has got this far.
  Status Download(std::span<std::byte> bytes, Address from, Stream stream, const Await& await);

 private:
  struct Slot {
    std::mutex mutex;
    std::byte* memory;
    Event copied;
  };

  const Driver& driver_;
  std::array<Slot, kSlots> slots_;
  std::atomic<u64> next_ = 0;
};

}  // namespace jaxcoll::cuda
