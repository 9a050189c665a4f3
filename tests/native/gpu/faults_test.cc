// Every fault ends each rank's wait, poisons the call's outputs, and gives all ranks one text that
// names the rank at fault.
#include <gtest/gtest.h>

#include <latch>
#include <list>
#include <map>
#include <thread>

#include "doubles.h"
#include "gpu/nccl/poll.h"
#include "world.h"

namespace jaxcoll::testing {
namespace {

using Texts = std::initializer_list<std::string>;

// With less, a rank that a busy machine holds up would be blamed too.
constexpr double kShortTimeout = 3;

CallSpec Sum(i64 count, DType dtype = DType::kF32) {
  return {Kind::kAllreduce, Op::kSum, {{dtype, count}, {DType::kI16, 3}}};
}

bool IsPoisoned(Side& side) {
  return std::ranges::all_of(side.outputs, [](Buffer& output) {
    return std::ranges::count(output.bytes(), std::byte{0xff}) == std::ssize(output.bytes());
  });
}

bool AwaitFailure(World& world, int rank) {
  bool failed = false;
  nccl::PollUntil([&](double waited) {
    return (failed = world.engine(rank).watchdog().failed()) || waited > 30;
  });
  return failed;
}

std::string TextOf(const Status& status) { return status.ok() ? "no error" : status.message(); }

struct Layout {
  int ranks, culprit;

  friend void PrintTo(Layout layout, std::ostream* out) { *out << layout.ranks; }
};

class Faults : public ::testing::TestWithParam<Layout> {
 protected:
  ~Faults() override {
    world_.reset();
    for (const char* name : {"nccl fails on gpu", "nccl misses deaths", "launches fail on gpu"}) {
      DoublesSet(name, 0);
    }
  }

  World& Start(double timeout = 60, int good_calls = 2) {
    world_.emplace(ranks_, 1, timeout);
    InParallel(ranks_, [&](int rank) {
      for (int call = 0; call < good_calls; ++call) {
        Side side(Sum(5), ranks_, rank);
        EXPECT_TRUE(world_->Run(rank, side).ok());
        EXPECT_FALSE(IsPoisoned(side));
      }
    });
    return *world_;
  }

  std::string ExpectCallToSay(int rank, const CallSpec& spec, Texts texts) {
    Side side(spec, ranks_, rank);
    Status status = world_->Enqueue(rank, side);
    const bool is_queued = status.ok();  // If not, its program fails before anything reads it.
    if (is_queued) status = world_->engine(rank).AwaitCalls(0, world_->stream(rank));
    doubles::Synchronize(world_->stream(rank));
    EXPECT_TRUE(!is_queued || IsPoisoned(side)) << "on rank " << rank;
    const std::string message = TextOf(status);
    EXPECT_TRUE(message.starts_with("jaxcoll: ")) << message;
    for (const std::string& text : texts) EXPECT_NE(message.find(text), message.npos) << message;
    return message;
  }

  std::string ExpectNextCallToSay(int rank, Texts texts) {
    EXPECT_TRUE(AwaitFailure(*world_, rank));
    return ExpectCallToSay(rank, Sum(5), texts);
  }

  void ExpectOthersToFail(Texts texts) {
    InParallel(ranks_, [&](int rank) {
      if (rank != culprit_) ExpectCallToSay(rank, Sum(5), texts);
    });
  }

  const int ranks_ = GetParam().ranks, culprit_ = GetParam().culprit;
  const std::string name_ =
      "rank " + std::to_string(culprit_) + " (node-" + std::to_string(culprit_) + ")";
  std::optional<World> world_;
};

TEST_P(Faults, AnotherLength) {
  Start();
  std::vector<std::string> messages(ranks_);
  InParallel(ranks_, [&](int rank) {
    messages[rank] =
        ExpectCallToSay(rank, Sum(rank == culprit_ ? 1023 : 1024),
                        {"allreduce #3 on axis 'data' differs between ranks", "float32[1024]",
                         name_ + ": allreduce #3: float32[1023] int16[3] sum"});
  });
  EXPECT_EQ(std::ranges::count(messages, messages[0]), ranks_);
}

// NCCL finishes such a call, and the host has queued many more by then.
TEST_P(Faults, AnotherDTypeOfTheSameSizeIsFoundAmongLaterCalls) {
  World& world = Start();
  InParallel(ranks_, [&](int rank) {
    std::latch release(1);
    doubles::Submit(world.stream(rank), [&] { release.wait(); });
    std::map<int, Side> sides;
    for (int call = 3; call < 40; ++call) {
      const CallSpec spec = Sum(8, call == 17 && rank == culprit_ ? DType::kI32 : DType::kF32);
      EXPECT_TRUE(
          world.Enqueue(rank, sides.try_emplace(call, spec, ranks_, rank).first->second).ok());
    }
    release.count_down();
    ExpectNextCallToSay(rank, {name_ + ": allreduce #17: int32[8]", "#17: float32[8]"});
    doubles::Synchronize(world.stream(rank));
    for (auto& [call, side] : sides) {
      if (call >= 17) {
        EXPECT_TRUE(IsPoisoned(side)) << call;
      }
    }
  });
}

// Some of these pairs finish, some hang on one side and some on both.
TEST_P(Faults, CallsThatDifferInAnyWay) {
  const auto one = [](Kind kind, Op op, DType dtype, i64 count, std::vector<i32> sources = {}) {
    return CallSpec{kind, op, {{dtype, count}}, sources};
  };
  const auto from = [&](int root) {
    return one(Kind::kBroadcast, Op::kSum, DType::kF32, 8, std::vector<i32>(ranks_, root));
  };
  const CallSpec sum = one(Kind::kAllreduce, Op::kSum, DType::kF32, 8);
  const std::pair<CallSpec, CallSpec> pairs[] = {
      {sum, one(Kind::kAllreduce, Op::kMax, DType::kF32, 8)},
      {sum, one(Kind::kAllreduce, Op::kSum, DType::kF32, 0)},
      {sum, one(Kind::kAllgather, Op::kSum, DType::kF32, 8)},
      {from(culprit_), from((culprit_ + 1) % ranks_)},
      {one(Kind::kAlltoall, Op::kSum, DType::kI32, 8),
       one(Kind::kAlltoall, Op::kSum, DType::kU32, 8)},
  };
  for (const auto& [usual, odd] : pairs) {
    Start();
    InParallel(ranks_, [&](int rank) {
      ExpectCallToSay(rank, rank == culprit_ ? odd : usual,
                      {"differs between ranks", name_, "[kind=mismatch"});
    });
  }
}

TEST_P(Faults, AMismatchInTheLastCallIsFoundOnLeaving) {
  World& world = Start();
  InParallel(ranks_, [&](int rank) {
    Side side(Sum(8, rank == culprit_ ? DType::kI32 : DType::kF32), ranks_, rank);
    EXPECT_TRUE(world.Enqueue(rank, side).ok());
    doubles::Synchronize(world.stream(rank));
    world.Leave(rank);
    EXPECT_NE(TextOf(world.engine(rank).Check()).find("differs between ranks"), std::string::npos);
  });
}

TEST_P(Faults, ASkippedCall) {
  Start(kShortTimeout);
  const long aborts = DoublesGet("nccl aborts");
  ExpectOthersToFail({"allreduce #3 on axis 'data' has waited 3 s for " + name_ + ", which"});
  ExpectNextCallToSay(culprit_, {"has waited 3 s for " + name_});
  world_.reset();
  EXPECT_EQ(DoublesGet("nccl aborts") - aborts, ranks_);
}

TEST_P(Faults, ARankThatNeverConnects) {
  Start(kShortTimeout, 0);
  ExpectOthersToFail({"allreduce #1 on axis 'data' has waited 3 s for " + name_ + ", which"});
}

TEST_P(Faults, ADeathThatNcclSees) {
  Start().Kill(culprit_);
  ExpectOthersToFail({name_ + " died before allreduce #3", "Connection closed by remote peer"});
}

TEST_P(Faults, ADeathThatNcclMisses) {
  DoublesSet("nccl misses deaths", 1);
  Start().Kill(culprit_);
  ExpectOthersToFail({name_ + " died before allreduce #3", "[kind=died ranks="});
}

TEST_P(Faults, AnEarlyExit) {
  Start().Leave(culprit_);
  ExpectOthersToFail({name_ + " left the job before allreduce #3"});
}

TEST_P(Faults, ANetworkErrorComesWithNcclsReason) {
  Start();
  DoublesSet("nccl fails on gpu", 1 + culprit_);
  InParallel(ranks_, [&](int rank) {
    ExpectCallToSay(rank, Sum(5),
                    {"allreduce #3 on axis 'data' failed on " + name_,
                     "unhandled system error (NET/IB: got completion with error 12)"});
  });
}

TEST_P(Faults, ACudaError) {
  Start();
  DoublesSet("launches fail on gpu", 1 + culprit_);
  InParallel(ranks_, [&](int rank) {
    ExpectCallToSay(rank, Sum(5), {"failed on " + name_, "unspecified launch failure"});
  });
}

// An aborted NCCL kernel lets its peers finish with garbage.
TEST_P(Faults, NobodyAbortsBeforeAllPoisonTheirResults) {
  World& world = Start();
  const long aborts = DoublesGet("nccl aborts");
  Side side(Sum(5), ranks_, culprit_);
  ASSERT_TRUE(world.Enqueue(culprit_, side).ok());
  nccl::Watchdog& finder = world.engine(culprit_).watchdog();
  finder.Raise(*finder.groups()[0], fault::Symptom::kError, "something broke.");
  nccl::PollUntil([&](double) { return DoublesGet("nccl aborts") > aborts; });
  for (int rank = 0; rank < ranks_; ++rank) EXPECT_TRUE(world.engine(rank).watchdog().failed());
  doubles::Synchronize(world.stream(culprit_));
}

TEST_P(Faults, ALateRankAndLongWorkBeforeACallAreNone) {
  World& world = Start(kShortTimeout);
  InParallel(ranks_, [&](int rank) {
    const auto work = std::chrono::milliseconds(rank == culprit_ ? 3400 : 3200);
    doubles::Submit(world.stream(rank), [=] { std::this_thread::sleep_for(work); });
    Side side(Sum(5), ranks_, rank);
    EXPECT_TRUE(world.Run(rank, side).ok());
    EXPECT_FALSE(world.engine(rank).watchdog().failed());
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, Faults, ::testing::Values(Layout{2, 1}, Layout{3, 0}, Layout{4, 3}),
                         ::testing::PrintToStringParamName());

TEST(Poison, FillsEveryCallThatWasOnTheStreamInEveryGroup) {
  World world(3, 1, kShortTimeout);
  const std::vector<int> groups[] = {{0, 1, 2}, {1, 0}};
  InParallel(3, [&](int rank) {
    for (const auto& group : std::span(groups, rank < 2 ? 2 : 1)) {
      Side side(Sum(5), group.size(), 0);
      EXPECT_TRUE(world.Run(rank, side, group).ok());
    }
    if (rank == 2) return;
    std::list<Side> sides;
    for (const auto& group : {groups[0], groups[1], groups[0]}) {
      sides.emplace_back(Sum(70'001), group.size(), 0);
      EXPECT_TRUE(world.Enqueue(rank, sides.back(), group).ok());
    }
    doubles::Synchronize(world.stream(rank));
    for (Side& side : sides) EXPECT_TRUE(IsPoisoned(side));
    EXPECT_NE(TextOf(world.engine(rank).Check()).find("for rank 2 (node-2), which"),
              std::string::npos);
  });
}

TEST(Leaving, AbortsACallThatWaits) {
  World world(2);
  InParallel(2, [&](int rank) {
    Side side(Sum(5), 2, rank);
    EXPECT_TRUE(world.Run(rank, side).ok());
  });
  Side side(Sum(5), 2, 0);
  ASSERT_TRUE(world.Enqueue(0, side).ok());
  world.registry(0).Stop();
  doubles::Synchronize(world.stream(0));
  EXPECT_TRUE(IsPoisoned(side));
  ASSERT_TRUE(AwaitFailure(world, 1));
  Side next(Sum(5), 2, 1);
  EXPECT_NE(TextOf(world.Run(1, next)).find("rank 0 (node-0) left"), std::string::npos);
}

}  // namespace
}  // namespace jaxcoll::testing
