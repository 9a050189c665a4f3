#include "gpu/runtime/upload_pool.h"

#include <algorithm>

namespace jaxcoll::cuda {

Status UploadPool::Allocate() {
  void* memory;
  JAXCOLL_TRY(driver_.Check(driver_.cuMemHostAlloc(&memory, kSlots * kSlotBytes, 0), "pin memory"));
  for (u64 i = 0; i < kSlots; ++i) {
    slots_[i].memory = static_cast<std::byte*>(memory) + i * kSlotBytes;
    JAXCOLL_TRY(driver_.Check(driver_.cuEventCreate(&slots_[i].copied, kEventDisableTiming),
                              "make an event"));
  }
  return {};
}

Status UploadPool::TryUpload(Address to, std::span<const std::byte> bytes, Stream stream,
                             bool* queued) {
  *queued = false;
  Slot& slot = slots_[next_++ % kSlots];
  const std::unique_lock lock(slot.mutex, std::try_to_lock);
  if (!lock) return {};
  const Result state = driver_.cuEventQuery(slot.copied);  // Success if it was never recorded.
  if (state == Result::kNotReady) return {};
  JAXCOLL_TRY(driver_.Check(state, "run a stream's work"));

  *queued = true;
  std::ranges::copy(bytes, slot.memory);
  JAXCOLL_TRY(driver_.Check(driver_.cuMemcpyHtoDAsync_v2(to, slot.memory, bytes.size(), stream),
                            "copy to a GPU"));
  return driver_.Check(driver_.cuEventRecord(slot.copied, stream), "record an event");
}

Status UploadPool::Download(std::span<std::byte> bytes, Address from, Stream stream,
                            const Await& await) {
  Slot& slot = slots_[next_++ % kSlots];
  const std::lock_guard lock(slot.mutex);
  const auto poll = [&](bool* ready) {
    const Result state = driver_.cuEventQuery(slot.copied);
    *ready = state != Result::kNotReady;
    return *ready ? driver_.Check(state, "run a stream's work") : Status();
  };
  JAXCOLL_TRY(await(poll));
  for (u64 done = 0; done < bytes.size(); done += kSlotBytes) {
    const u64 length = std::min(kSlotBytes, bytes.size() - done);
    JAXCOLL_TRY(driver_.Check(
        driver_.cuMemcpyDtoHAsync_v2(slot.memory, from + done, length, stream), "copy from a GPU"));
    JAXCOLL_TRY(driver_.Check(driver_.cuEventRecord(slot.copied, stream), "record an event"));
    JAXCOLL_TRY(await(poll));
    std::copy_n(slot.memory, length, &bytes[done]);
  }
  return {};
}

}  // namespace jaxcoll::cuda
