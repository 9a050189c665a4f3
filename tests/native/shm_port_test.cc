// A port's buffers are shared by all its groups. One thread plays every rank here, so a wait for a
// rank that should not matter would last until the timeout, and fail.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <deque>

#include "cpu/shm/port.h"
#include "support/exercise.h"

namespace jaxcoll::shm {
namespace {

class StalledReaders : public testing::Test {
 protected:
  static constexpr int kRanks = 4;

  StalledReaders() {
    std::vector<HostProcess> processes;
    for (int rank = 0; rank < kRanks; ++rank) processes.push_back({rank, 0});
    EXPECT_TRUE(Segment::Attach(file_, 0, processes, &segment_).ok());
    for (int rank = 0; rank < kRanks; ++rank) {
      EXPECT_TRUE(segment_->ReserveOutbox(rank).ok());
      ports_.emplace_back(*segment_, rank, fault::CallWatch(*monitor_, stopped_));
    }
  }

  // Rank 0 begins a call with `peer`.
  void BeginWith(int peer) {
    members_ = {{0, kWholeProcess}, {peer, kWholeProcess}};
    ASSERT_TRUE(ports_[0].Begin({&exercise_.call(), {members_, 0}}).ok());
  }

  Status Send(int peer, int value) {
    std::byte* buffer;
    JAXCOLL_TRY(ports_[0].Stage(&buffer));
    *buffer = std::byte(value);
    ports_[0].Send(peer, buffer, 1);
    return {};
  }

  void Expect(int peer, int value) {
    const std::byte* data;
    ASSERT_TRUE(ports_[peer].Receive(0, 1, &data).ok());
    EXPECT_EQ(int(*data), value);
    ports_[peer].Release(0);
  }

  void Stall(int peer) {
    BeginWith(peer);
    for (int i = 0; i < Transport::kWindow; ++i) ASSERT_TRUE(Send(peer, 10 * peer + i).ok());
  }

  void Resume(int peer) {
    for (int i = 0; i < Transport::kWindow; ++i) Expect(peer, 10 * peer + i);
  }

  void Converse(int peer) {
    BeginWith(peer);
    for (int i = 100; i < 120; ++i) {
      ASSERT_TRUE(Send(peer, i).ok());
      Expect(peer, i);
    }
  }

  u64 ReservedBlocks() const {
    struct stat status;
    fstat(file_, &status);
    return status.st_blocks;
  }

  const int file_ = memfd_create("test", 0);
  const std::shared_ptr<fault::Monitor> monitor_ = fault::Monitor::Alone({0, {"host"}, 0.5});
  const Exercise exercise_{{Kind::kAllreduce, {}}, 0, 2};
  std::atomic<bool> stopped_ = false;
  std::unique_ptr<Segment> segment_;
  std::deque<Port> ports_;
  std::vector<Participant> members_;
};

TEST_F(StalledReaders, HoldUpNoOtherGroupAndLoseNothing) {
  const u64 at_first = ReservedBlocks();
  Converse(1);
  Converse(2);
  EXPECT_EQ(ReservedBlocks(), at_first);
  for (int round = 0; round < 3; ++round) {  // The later rounds find the same spares free again.
    Stall(1);
    Stall(2);
    Converse(3);
    Resume(2);
    Converse(2);
    Resume(1);
    Converse(1);
    EXPECT_EQ((ReservedBlocks() - at_first) * 512,
              2 * Transport::kWindow * segment_->buffer_bytes());
  }
}

TEST_F(StalledReaders, GetNoMoreMessagesThanTheirChannelHolds) {
  Stall(1);
  Converse(2);
  BeginWith(1);
  stopped_ = true;  // So the wait fails soon.
  EXPECT_FALSE(Send(1, 99).ok());
  Resume(1);
}

TEST(Segment, TakesAtMostFourMiBForEachParticipantInUse) {
  for (const int ranks : {2, 64, 128}) {
    std::vector<HostProcess> processes;
    for (int rank = 0; rank < ranks; ++rank) processes.push_back({rank, 1});
    const int file = memfd_create("jaxcoll-test", MFD_CLOEXEC);
    const auto taken = [&] {
      struct stat facts;
      return fstat(file, &facts) == 0 ? facts.st_blocks * 512 : -1;
    };
    std::unique_ptr<Segment> segment;
    ASSERT_TRUE(Segment::Attach(file, 0, processes, &segment).ok());
    const i64 unused = taken();
    EXPECT_LT(unused, ranks * (192 << 10));
    ASSERT_TRUE(segment->ReserveOutbox(ranks).ok());
    EXPECT_EQ(taken() - unused, ranks == 2 ? 512 << 10 : 4 << 20);
  }
}

}  // namespace
}  // namespace jaxcoll::shm
