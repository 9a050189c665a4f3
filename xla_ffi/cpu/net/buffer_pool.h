// The buffers of the messages that have been read, for those to come.
#pragma once

#include <array>
#include <vector>

#include "core/aligned_buffer.h"

namespace jaxcoll::net {

// It keeps sizes apart. Otherwise the many buffers of a call with a short message from each peer
// would in time all grow to the longest message.
class BufferPool {
 public:
  // The newest is taken first, since it is still in the cache.
  AlignedBuffer Take(u64 bytes) {
    AlignedBuffer buffer;
    if (std::vector<AlignedBuffer>& spares = SparesFor(bytes); !spares.empty()) {
      buffer = std::move(spares.back());
      spares.pop_back();
    }
    buffer.Fit(bytes);
    return buffer;
  }

  void GiveBack(AlignedBuffer buffer) { SparesFor(buffer.bytes()).push_back(std::move(buffer)); }

 private:
  std::vector<AlignedBuffer>& SparesFor(u64 bytes) {
    return spares_[std::bit_width(std::max<u64>(bytes, 4096) - 1)];
  }

  std::array<std::vector<AlignedBuffer>, 65> spares_;  // By the power of two that holds them.
};

}  // namespace jaxcoll::net
