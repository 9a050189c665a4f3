#include <gtest/gtest.h>

#include <csignal>
#include <future>
#include <list>
#include <random>
#include <thread>

#include "core/traffic.h"
#include "cpu/algorithms/alone.h"
#include "support/host.h"
#include "support/ragged_lengths.h"

// Both sanitizers have it, but GCC has no header for it.
extern "C" [[gnu::weak, gnu::visibility("default")]] int __sanitizer_install_malloc_and_free_hooks(
    void (*on_malloc)(const volatile void*, size_t), void (*on_free)(const volatile void*));

namespace jaxcoll {
namespace {

using enum AlgorithmFamily;
using enum DType;
using enum Kind;
using namespace std::chrono_literals;

constexpr AlgorithmFamily kFamilies[] = {kAuto, kRing, kTree, kRecursiveDoubling};
const CallSpec kTiny = {kAllreduce, {{kF32, 100}}};

// Empty, small, and then with a leaf of `large_bytes`.
std::vector<CallSpec> EveryKind(i64 large_bytes) {
  std::vector<CallSpec> specs;
  for (u32 each = 0; each < kKinds; ++each) {
    const Kind kind = static_cast<Kind>(each);
    specs.push_back({kind, {}});
    for (const Op op : kOps) {
      if (kind >= kReduce && op > Op::kMean && op != Op::kXor) continue;  // To save time.
      if (op == Op::kSum || Traits(kind).reduces) specs.push_back({kind, MixedLeaves(op), op});
    }
    specs.push_back(
        {kind, {{kU8, 3}, {kC128, large_bytes / (Traits(kind).ragged ? 32 : 16)}, {kBF16, 2001}}});
  }
  return specs;
}

void CheckEveryKind(const HostSpec& host, i64 large_bytes) {
  RunOnHost(host, [&](Process& process) {
    process.OnEachDevice([&](int self) {
      for (const CallSpec& spec : EveryKind(large_bytes)) {
        process.Check({process.all_devices(), self}, spec);
      }
    });
  });
}

TEST(Shm, RunsEveryKindBetweenDevices) {
  for (const AlgorithmFamily family : kFamilies) CheckEveryKind({1, 3, family}, 140'000);
  CheckEveryKind({1, 8}, 5'000);
}

TEST(Shm, RunsEveryKindBetweenProcesses) {
  CheckEveryKind({2, 1}, 700'000);  // More than all the staging buffers.
  for (const AlgorithmFamily family : kFamilies) CheckEveryKind({3, 2, family}, 20'000);
}

// With these seeds, either member sends more than the other, or sends nothing.
TEST(Shm, RunsLongRaggedCallsBetweenTwo) {
  RunOnHost({1, 2}, [](Process& process) {
    process.OnEachDevice([&](int self) {
      for (const Kind kind : {kAllgatherRagged, kAlltoallRagged}) {
        for (u64 seed = 0; seed < 3; ++seed) {
          process.Check({process.all_devices(), self},
                        {kind, {{kU8, 3}, {kC128, 3'001}, {kF32, 0}}, Op::kSum, seed});
        }
      }
    });
  });
}

// The kinds that IsInPlace names. In a ppermute of four, one member gets zeros.
TEST(Shm, WritesResultsOverTheirInputs) {
  std::vector<HostSpec> hosts = {{2, 1}, {1, 2}, {4, 1}};
  for (const AlgorithmFamily family : kFamilies) hosts.push_back({1, 3, family});
  for (const HostSpec& host : hosts) {
    RunOnHost(host, [](Process& process) {
      process.OnEachDevice([&](int self) {
        for (const Kind kind : {kAllreduce, kAlltoall, kBroadcast, kPermute}) {
          const bool in_place = process.rank() != 1;  // Processes need not agree on it.
          const std::vector<LeafSpec> leaves = {{kU8, 3}, {kC128, 10'001}, {kBF16, 301}};
          process.Check({process.all_devices(), self}, {kind, leaves, Op::kSum, 0, in_place});
        }
      });
    });
  }
}

TEST(Alone, RunsEveryKind) {
  for (const CallSpec& spec : EveryKind(700'000)) {
    const Exercise exercise(spec, 0, 1);
    ASSERT_TRUE(RunAlone(exercise.call()).ok());
    EXPECT_TRUE(exercise.OutputsAreRight());
  }
}

TEST(Shm, WritesResultsThatOutgrowTheCache) {
  for (const HostSpec& host : {HostSpec{1, 3}, {2, 1}}) {
    RunOnHost(host, [](Process& process) {
      const i64 members = process.all_devices().size(), count = (1 << 20) / members + 1;
      process.OnEachDevice([&](int self) {
        process.Check({process.all_devices(), self}, {kAllreduce, {{kC128, count}}});
        process.Check({process.all_devices(), self}, {kAllgather, {{kC128, count / members + 1}}});
        process.Check({process.all_devices(), self}, {kReduceScatter, {{kC128, count / members}}});
        process.Check({process.all_devices(), self},
                      {kBroadcast, {{kC128, count}}, Op::kSum, 0, /*in_place=*/members == 2});
      });
    });
  }
}

// The groups of a 2 x 2 mesh share each device's buffers. Pauses send the others to sleep.
TEST(Shm, KeepsOverlappingGroupsApart) {
  for (const HostSpec& host : {HostSpec{1, 4}, {1, 4, kTree}, {2, 2}}) {
    RunOnHost(host, [](Process& process) {
      const std::vector<Participant>& all = process.all_devices();
      process.OnEachDevice([&](int self) {
        const Participant row[] = {all[self & 2], all[self | 1]};
        const Participant column[] = {all[self & 1], all[self | 2]};
        const Participant reversed[] = {all[3], all[2], all[1], all[0]};
        const Group groups[] = {
            {row, self % 2}, {column, self / 2}, {all, self}, {reversed, 3 - self}};
        std::mt19937 shared(1), own(self);
        for (u64 seed = 0; seed < 150; ++seed) {
          const Group& group = groups[shared() % 4];
          const Kind kind = static_cast<Kind>(shared() % kKinds);
          const i64 count = shared() % 4 ? shared() % 50 : 1100;
          if (own() % 16 == 0) std::this_thread::sleep_for(1ms);
          process.Check(group, {kind, {{kC128, count}}, Op::kSum, seed});
        }
      });
    });
  }
}

// From its third chunk on, a call's buffers go to and fro. A member that starts its next call
// early, with someone else, must not write into one that its last peer still reads. With an
// algorithm set, the devices of one process stage too.
TEST(Shm, KeepsABufferThatWasSentBackUntilItsLastReaderIsDone) {
  for (const HostSpec& host : {HostSpec{1, 4, kRing}, {4, 1}}) {
    RunOnHost(host, [](Process& process) {
      const std::vector<Participant>& all = process.all_devices();
      process.OnEachDevice([&](int self) {
        const Participant row[] = {all[self & 2], all[self | 1]};
        const Participant column[] = {all[self & 1], all[self | 2]};
        const Group groups[] = {{row, self % 2}, {column, self / 2}, {all, self}};
        constexpr Kind kinds[] = {kAllreduce, kAllgather, kReduceScatter, kAlltoall};
        // Made beforehand, so that nothing lies between two calls.
        std::list<Exercise> exercises;
        for (int i = 0; i < 12; ++i) {
          const Group& group = groups[i % 3];
          const Kind kind = kinds[i % 4];
          const i64 members = group.members.size();
          const i64 per_chunk = 8192 / (kind == kAllreduce || kind == kAllgather ? 1 : members);
          const CallSpec spec = {
              kind, {{kC128, per_chunk * (2 + i % 5) + i % 2}}, Op::kSum, u64(i)};
          exercises.emplace_back(spec, group.self, members);
        }
        for (int round = 0; round < 5; ++round) {
          for (int i = 0; const Exercise& exercise : exercises) {
            ASSERT_TRUE(process.Run(groups[i++ % 3], exercise.call()).ok());
          }
          for (const Exercise& exercise : exercises) EXPECT_TRUE(exercise.OutputsAreRight());
        }
      });
    });
  }
}

TEST(Shm, RunsTheAlgorithmThatIsSetEvenWithinOneProcess) {
  constexpr u64 kBytes = 64 << 10;
  const u64 before = bytes_sent;
  RunOnHost({1, 4, kTree}, [](Process& process) {
    process.OnEachDevice([&](int self) {
      process.Check({process.all_devices(), self}, {kAllgather, {{kC128, kBytes / 16}}});
    });
  });
  EXPECT_EQ(bytes_sent - before, (4 + 3 * 4) * kBytes);  // Four blocks go up, and all come down.
}

TEST(Shm, RunsCallsOnTheProgressThread) {
  RunOnHost({1, 2}, [](Process& process) {
    process.OnEachDevice([&](int self) {
      const Group group = {process.all_devices(), self};
      for (u64 seed = 0; seed < 100; ++seed) {
        const Exercise exercise({kAllreduce, {{kC128, seed % 2 ? 1100 : 3}}, Op::kSum, seed}, self,
                                2);
        DeviceContext* context;
        ASSERT_TRUE(process.registry().AcquireContext(group, &context).ok());
        const auto finished = std::make_shared<std::promise<Status>>();
        std::future<Status> status = finished->get_future();
        context->RunInBackground(exercise.call(), [finished](Status s) { finished->set_value(s); });
        ASSERT_TRUE(status.get().ok());
        EXPECT_TRUE(exercise.OutputsAreRight());
        if (seed % 3 == 0) process.Check(group, kTiny);
      }
    });
  });
}

thread_local u64 allocations = 0;

TEST(Shm, AllocatesNothingAfterAGroupsFirstCall) {
  if (__sanitizer_install_malloc_and_free_hooks == nullptr) {
    ASSERT_STRNE(std::getenv("CI"), "true");
    GTEST_SKIP() << "only a build with a sanitizer can count allocations";
  }
  __sanitizer_install_malloc_and_free_hooks([](const volatile void*, size_t) { ++allocations; },
                                            [](const volatile void*) {});
  for (const HostSpec& host :
       {HostSpec{3, 1}, {1, 3}, {1, 3, kRing}, {1, 3, kTree}, {1, 3, kRecursiveDoubling}}) {
    RunOnHost(host, [](Process& process) {
      process.OnEachDevice([&](int self) {
        const Group group = {process.all_devices(), self};
        process.Check(group, kTiny);
        for (const CallSpec& spec : EveryKind(140'000)) {
          const u64 at_first = allocations;
          const Exercise exercise(spec, self, 3);
          const u64 before = allocations;
          const Status status = process.Run(group, exercise.call());
          EXPECT_EQ(allocations, before) << Traits(spec.kind).name;
          EXPECT_TRUE(status.ok());
          EXPECT_TRUE(spec.leaves.empty() || before > at_first) << "the hook does not count";
        }
      });
    });
  }
}

// A member that is slow to finish this call meets the fault of the next one already.
void MakeFirstCall(const Process& process, const Group& group) {
  const Exercise exercise(kTiny, group.self, group.members.size());
  const Status status = process.Run(group, exercise.call());
  if (status.ok()) {
    EXPECT_TRUE(exercise.OutputsAreRight());
  } else {
    EXPECT_EQ(status.message().find("#1"), std::string::npos) << status.message();
  }
}

// With auto, the sizes fall to one shot, and to two shots or to peer access.
TEST(ShmFault, AMismatchFailsThatCallAndAllLaterOnesEverywhere) {
  for (const AlgorithmFamily family : kFamilies) {
    for (const HostSpec& host : {HostSpec{1, 5, family}, {5, 1, family}}) {
      for (const CallSpec& odd : {CallSpec{kAllreduce, {{kC128, 40'000}}}, {kReduceScatter, {}}}) {
        RunOnHost(host, [&](Process& process) {
          process.OnEachDevice([&](int self) {
            const Group group = {process.all_devices(), self};
            MakeFirstCall(process, group);
            const std::string culprit =
                host.processes > 1 ? "\n  rank 3: " : "\n  rank 0 device 3: ";
            const std::vector<std::string> parts = {"jaxcoll:", "#2 in a test differs",
                                                    "float32[100]",
                                                    culprit + Traits(odd.kind).name};
            process.CheckFails(group, self == 3 ? odd : kTiny, parts);
            process.CheckFails(group, kTiny, parts);
          });
        });
      }
    }
  }
}

// The others of `host` make a second call, which rank 2 meets with `fault` instead.
void CheckSecondCallFails(HostSpec host, std::function<void(Process&)> fault, int victim,
                          const std::string& error) {
  for (const AlgorithmFamily family : {kAuto, kRing, kTree}) {
    host.algorithms = family;
    RunOnHost(
        host,
        [&](Process& process) {
          const Group group = {process.all_devices(), process.rank()};
          MakeFirstCall(process, group);
          if (process.rank() == 2) return fault(process);
          process.CheckFails(group, {kAllreduce, {{kC128, 50'000}}}, {error});
        },
        victim);
  }
}

TEST(ShmFault, NamesAKilledProcess) {
  CheckSecondCallFails({4}, [](Process&) { raise(SIGKILL); }, 2, "rank 2 died before allreduce #2");
}

TEST(ShmFault, NamesAProcessThatLeft) {
  CheckSecondCallFails(
      {4}, [](Process& process) { process.Leave(); }, -1,
      "rank 2 left the job before allreduce #2");
}

TEST(ShmFault, NamesAStoppedProcessAndNotThoseThatWaitForIt) {
  CheckSecondCallFails(
      {.processes = 4, .timeout_seconds = 4}, [](Process&) { raise(SIGSTOP); }, 2,
      "has waited 4 s for rank 2,");
}

TEST(ShmFault, BadLengthsFailOnlyTheirOwnCall) {
  RunOnHost({1, 2}, [](Process& process) {
    process.OnEachDevice([&](int self) {
      const Group group = {process.all_devices(), self};
      const Exercise exercise({kAlltoallRagged, {{kF32, 5}}}, self, 2);
      for (const std::vector<i32>& table : {std::vector{0, 0, 4, 1}, {0, 3, 0, 2}, {0, 0, 2, -1}}) {
        Call call = exercise.call();
        std::vector<i32> lengths = MakeLengths(
            kAlltoallRagged, self, 2, [&](int from, int to) { return table[2 * from + to]; });
        if (table[3] < 0) lengths[2 * kTotalSent + 1] = table[3];
        call.lengths = lengths;
        const Status status = process.Run(group, call);
        ASSERT_FALSE(status.ok());
        EXPECT_NE(status.message().find("participant 1"), std::string::npos) << status.message();
      }
      process.Check(group, kTiny);
    });
  });
}

TEST(ShmFault, StopEndsAWaitingCallAndRefusesLaterOnes) {
  RunOnHost({1, 2}, [](Process& process) {
    const Group group = {process.all_devices(), 0};
    process.OnEachDevice([&](int self) { process.Check({process.all_devices(), self}, kTiny); });
    DeviceContext* context;
    ASSERT_TRUE(process.registry().AcquireContext(group, &context).ok());
    const Exercise waiting(kTiny, 0, 2);
    std::future<Status> status =
        std::async(std::launch::async, [&] { return context->Run(waiting.call()); });
    EXPECT_TRUE(process.registry().Busy());
    process.CheckFails(group, kTiny, {"rank 0 made two collective calls at once"});

    process.registry().Stop();
    EXPECT_FALSE(process.registry().Busy());
    EXPECT_TRUE(status.get().message().starts_with("jaxcoll: rank 0 left the job"));
    process.CheckFails(group, kTiny, {"after jaxcoll.shutdown()"});
  });
}

TEST(ShmFault, RefusesAMemberThatIsNotHere) {
  RunOnHost({}, [](Process& process) {
    const Participant no_device[] = {{0, 0}, {0, 1}}, no_process[] = {{0, 0}, {1, 0}};
    process.CheckFails({no_device, 0}, kTiny, {"device 1 of rank 0, which does not exist"});
    process.CheckFails({no_process, 0}, kTiny, {"of rank 1, which does not exist"});
    EXPECT_FALSE(process.registry().Busy());
  });
}

}  // namespace
}  // namespace jaxcoll
