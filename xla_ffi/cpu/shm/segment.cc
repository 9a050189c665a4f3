#include "cpu/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "cpu/algorithms/relay.h"

namespace jaxcoll::shm {
namespace {

constexpr u64 kPage = 4096;

// Small enough that the buffers in use, the input and the output stay in a core's L2 cache, and
// large enough that each member's slice of one is worth a message. The upper limit keeps a
// host's memory linear in its devices.
u64 BufferBytes(int devices) { return std::clamp<u64>(devices * 4 * kPage, kRelayBytes, 1 << 20); }

// A peer that stalls in a call keeps at most a window of buffers. There are spares for so many.
constexpr int kMaxStalledPeers = 8;

}  // namespace

Segment::Segment(int fd, int rank, std::vector<HostProcess> processes)
    : fd_(fd), rank_(rank), processes_(std::move(processes)) {
  for (const HostProcess& process : processes_) {
    for (int device = kWholeProcess; device < process.devices; ++device) {
      participants_.push_back({process.rank, device});
    }
  }
  buffer_bytes_ = BufferBytes(devices());
  spares_ = Transport::kWindow * std::min<int>(processes_.size() - 1, kMaxStalledPeers);
}

Segment::~Segment() {
  if (base_ != nullptr) munmap(base_, bytes_);
  close(fd_);
}

Status Segment::Attach(int fd, int rank, std::vector<HostProcess> processes,
                       std::unique_ptr<Segment>* segment) {
  segment->reset(new Segment(fd, rank, std::move(processes)));
  return (*segment)->Map();
}

Status Segment::Map() {
  const u64 count = endpoints();
  const u64 channels_at = count * sizeof(Endpoint);
  outboxes_at_ = RoundUp(channels_at + count * count * sizeof(Channel), kPage);
  spares_at_ = outboxes_at_ + count * Transport::kWindow * buffer_bytes_;
  bytes_ = spares_at_ + processes_.size() * spares_ * buffer_bytes_;

  void* base = MAP_FAILED;
  if (ReservePages(0, outboxes_at_)) {
    base = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
  }
  if (base == MAP_FAILED) return OutOfMemory(bytes_);
  base_ = static_cast<std::byte*>(base);
  endpoints_ = reinterpret_cast<Endpoint*>(base_);
  channels_ = reinterpret_cast<Channel*>(base_ + channels_at);
  outboxes_ = base_ + outboxes_at_;
  return {};
}

Status Segment::OutOfMemory(u64 bytes) const {
  const std::string reason = std::generic_category().message(errno);
  return Status::Error("rank " + std::to_string(rank_) + " could not map " +
                       std::to_string(bytes >> 10) + " KiB of shared memory: " + reason +
                       ". Free memory on its host, or raise its limits (ulimit -v, ulimit -f).");
}

Status Segment::ReserveOutbox(int endpoint) const {
  const u64 bytes = Transport::kWindow * buffer_bytes_;
  return ReservePages(outboxes_at_ + endpoint * bytes, bytes) ? Status() : OutOfMemory(bytes);
}

// A page that the kernel could not supply at its first use would be a SIGBUS.
bool Segment::ReservePages(u64 offset, u64 bytes) const {
  while (fallocate(fd_, 0, offset, bytes) != 0) {
    if (errno == EOPNOTSUPP || errno == ENOSYS) return ftruncate(fd_, bytes_) == 0;  // A sandbox.
    if (errno != EINTR) return false;
  }
  return true;
}

std::byte* Segment::ReserveSpare(int endpoint, int index) const {
  const auto [rank, device] = participant(endpoint);
  if (device != kWholeProcess || index >= spares_) return nullptr;
  const u64 process = std::ranges::find(processes_, rank, &HostProcess::rank) - processes_.begin();
  const u64 offset = spares_at_ + (process * spares_ + index) * buffer_bytes_;
  return ReservePages(offset, buffer_bytes_) ? base_ + offset : nullptr;
}

int Segment::FindEndpoint(Participant participant) const {
  const auto found = std::ranges::find(participants_, participant);
  return found == participants_.end() ? -1 : found - participants_.begin();
}

}  // namespace jaxcoll::shm
