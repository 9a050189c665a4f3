#include <gtest/gtest.h>

#include <bit>
#include <numeric>
#include <optional>
#include <random>

#include "cpu/algorithms/algorithms.h"
#include "support/counting_network.h"
#include "support/exercise.h"

namespace jaxcoll {
namespace {

using enum AlgorithmFamily;
using enum DType;
using enum Kind;

struct TextbookCounts {
  u64 steps, messages, bytes;  // The last two of all members together.
};

u64 FloorLog(u64 n) { return std::bit_width(n) - 1; }
u64 CeilLog(u64 n) { return std::bit_width(n - 1); }

// Adds the members beyond a power of two, each of which hands its input over and gets the result.
TextbookCounts Folded(TextbookCounts cube, u64 n, u64 s) {
  const u64 extra = n - std::bit_floor(n);
  return {cube.steps + (extra ? 2 : 0), cube.messages + 2 * extra, cube.bytes + 2 * extra * s};
}

// The sum of the members' depths in a balanced binary tree.
u64 PathLength(u64 n) { return n == 0 ? 0 : FloorLog(n) + PathLength(n - 1); }

struct Case {
  const char* name;
  Algorithm algorithm;
  Kind kind;
  bool relays = false;
  bool slices = false;  // Its counts are exact only where the bucket divides evenly.
  TextbookCounts (*textbook)(u64 n, u64 s) = nullptr;  // For n members with s bytes each.
};

void PrintTo(const Case& each, std::ostream* out) { *out << each.name; }

const Case kCases[] = {
    {"OneShotAllreduce", OneShotAllreduce, kAllreduce, false, false,
     [](u64 n, u64 s) { return TextbookCounts{1, n * (n - 1), n * (n - 1) * s}; }},
    {"TwoShotAllreduce", TwoShotAllreduce, kAllreduce, false, true,
     [](u64 n, u64 s) { return TextbookCounts{2, 2 * n * (n - 1), 2 * (n - 1) * s}; }},
    {"RingAllreduce", RingAllreduce, kAllreduce, true, true,
     [](u64 n, u64 s) { return TextbookCounts{2 * (n - 1), 2 * n * (n - 1), 2 * (n - 1) * s}; }},
    {"TreeAllreduce", TreeAllreduce, kAllreduce, true, false,
     [](u64 n, u64 s) { return TextbookCounts{2 * FloorLog(n), 2 * (n - 1), 2 * (n - 1) * s}; }},
    {"DoublingAllreduce", DoublingAllreduce, kAllreduce, true, false,
     [](u64 n, u64 s) {
       const u64 p = std::bit_floor(n), log = FloorLog(n);
       return Folded({log, p * log, p * log * s}, n, s);
     }},
    {"HalvingDoublingAllreduce", HalvingDoublingAllreduce, kAllreduce, true, true,
     [](u64 n, u64 s) {
       const u64 p = std::bit_floor(n), log = FloorLog(n);
       return Folded({2 * log, 2 * p * log, 2 * (p - 1) * s}, n, s);
     }},
    {"DirectAllgather", DirectAllgather, kAllgather, false, false,
     [](u64 n, u64 s) { return TextbookCounts{1, n * (n - 1), n * (n - 1) * s}; }},
    {"RingAllgather", RingAllgather, kAllgather, true, false,
     [](u64 n, u64 s) { return TextbookCounts{n - 1, n * (n - 1), n * (n - 1) * s}; }},
    {"TreeAllgather", TreeAllgather, kAllgather, true, false,
     [](u64 n, u64 s) {
       return TextbookCounts{2 * FloorLog(n), 2 * (n - 1), (PathLength(n) + n * (n - 1)) * s};
     }},
    {"RingReduceScatter", RingReduceScatter, kReduceScatter, true, false,
     [](u64 n, u64 s) { return TextbookCounts{n - 1, n * (n - 1), n * (n - 1) * s}; }},
    {"DoublingAllgather", DoublingAllgather, kAllgather, true, false,
     [](u64 n, u64 s) { return TextbookCounts{CeilLog(n), n * CeilLog(n), n * (n - 1) * s}; }},
};

// These kinds have no choice by the cost model.
const Case kOnlyCases[] = {
    {"DirectReduceScatter", DirectReduceScatter, kReduceScatter},
    {"DirectAlltoall", DirectAlltoall, kAlltoall},
    {"DirectRoute", DirectRoute, kBroadcast},
    {"DirectRoute", DirectRoute, kPermute},
    {"DirectRagged", DirectRagged, kAllgatherRagged},
    {"DirectRagged", DirectRagged, kAlltoallRagged},
    {"DirectGather", DirectGather, kGather},
    {"DirectScatter", DirectScatter, kScatter},
    {"DirectReduce", DirectReduce, kReduce},
    {"TwoShotReduce", TwoShotReduce, kReduce},
    {"DirectScan", DirectScan, kScan},
    {"ChainScan", ChainScan, kScan},
};

class Members {
 public:
  Members(const CallSpec& spec, int members) : exercises_(members) {
    for (int self = 0; self < members; ++self) exercises_[self].emplace(spec, self, members);
  }

  Exercise& operator[](int member) { return *exercises_[member]; }

  NetworkReport Run(Algorithm algorithm, u64 capacity) {
    const NetworkReport report =
        RunOnNetwork(std::vector<u64>(exercises_.size()), capacity, [&](Transport& transport) {
          Steps steps(transport, BestKernels());
          return algorithm(steps, (*this)[transport.rank()].call());
        });
    for (const std::string& error : report.errors) EXPECT_EQ(error, "");
    return report;
  }

 private:
  std::vector<std::optional<Exercise>> exercises_;
};

NetworkReport RunAndCheck(Algorithm algorithm, const CallSpec& spec, int members, u64 capacity) {
  Members job(spec, members);
  const NetworkReport report = job.Run(algorithm, capacity);
  for (int member = 0; member < members; ++member) {
    if (spec.kind == kAllreduce && member > 0) {
      EXPECT_TRUE(job[member].outputs() == job[0].outputs()) << member << " of " << members;
    } else {
      EXPECT_TRUE(job[member].OutputsAreRight());
    }
  }
  return report;
}

class EachAlgorithm : public testing::TestWithParam<Case> {
 protected:
  // A group of one never relays.
  Algorithm For(int members) const {
    if (members > 1 || !GetParam().relays) return GetParam().algorithm;
    return ChooseAlgorithm(Exercise({GetParam().kind, {}}, 0, 1).call(), 1, kRing);
  }

  void ExpectTextbookCounts(u64 n) const {
    const Case& each = GetParam();
    const u64 s = kCacheLine * (each.slices ? std::lcm(n, std::bit_floor(n)) : 1);
    const NetworkReport report = RunAndCheck(For(n), {each.kind, {{kF32, static_cast<i64>(s / 4)}}},
                                             n, std::max(s, kCacheLine * n));
    const TextbookCounts textbook = n == 1 ? TextbookCounts{} : each.textbook(n, s);
    EXPECT_EQ(report.steps, textbook.steps) << n << " members";
    EXPECT_EQ(report.messages, textbook.messages) << n << " members";
    EXPECT_EQ(report.bytes, textbook.bytes) << n << " members";
    if (std::has_single_bit(n) && !std::string_view(each.name).starts_with("Tree")) {
      EXPECT_EQ(report.max_bytes_of_one_member, textbook.bytes / n) << n << " members";
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, EachAlgorithm, testing::ValuesIn(kCases));

TEST_P(EachAlgorithm, TakesTheTextbookStepsAndBytes) {
  for (int members = 1; members <= 17; ++members) ExpectTextbookCounts(members);
}

#ifndef __SANITIZE_THREAD__  // It would take a minute, and find no race that 17 members do not
                             // have.
TEST_P(EachAlgorithm, TakesTheTextbookStepsAndBytesWith256) { ExpectTextbookCounts(256); }
#endif

// In the smallest buffers that Transport allows, so that leaves are cut and the window fills.
TEST_P(EachAlgorithm, IsExactForEveryDTypeAndOp) {
  for (int members = 1; members <= 17; ++members) {
    const Op op = kOps[members % std::size(kOps)];
    RunAndCheck(For(members), {GetParam().kind, MixedLeaves(op), op}, members,
                kCacheLine * members);
  }
}

TEST_P(EachAlgorithm, RoundsALongHalfPrecisionMeanOnce) {
  RunAndCheck(For(7), {GetParam().kind, {{kBF16, 2500}, {kF16, 1100}}, Op::kMean}, 7, 16 << 10);
}

TEST_P(EachAlgorithm, HearsFromEveryoneHoweverLittleThereIs) {
  for (const int members : {2, 3, 6, 8, 13}) {
    for (const std::vector<LeafSpec>& leaves :
         {std::vector<LeafSpec>{}, {{kF32, 0}}, {{kF16, 1}}}) {
      RunAndCheck(For(members), {GetParam().kind, leaves}, members, 4096);
    }
  }
}

TEST(OtherKinds, AreExactAndHearFromEveryone) {
  for (const Case& each : kOnlyCases) {
    for (const int members : {1, 2, 3, 4, 9}) {
      for (const std::vector<LeafSpec>& leaves : {MixedLeaves(Op::kSum), {}}) {
        RunAndCheck(each.algorithm, {each.kind, leaves}, members, kCacheLine * members);
      }
    }
  }
}

// A block leaves each member once, or for a scatter the root once for each. Odd seeds scan
// backwards.
TEST(RootedCallsAndScan, SendTheLeastThatTheyCan) {
  for (const u64 n : {2, 3, 8}) {
    const u64 s = 20 * kCacheLine * n;
    const auto run = [&](Algorithm algorithm, Kind kind, u64 seed = 0) {
      return RunAndCheck(algorithm, {kind, {{kF32, i64(s / 4)}}, Op::kSum, seed}, n,
                         kCacheLine * n);
    };
    for (const NetworkReport& report : {run(DirectGather, kGather), run(DirectReduce, kReduce),
                                        run(ChainScan, kScan), run(ChainScan, kScan, 1)}) {
      EXPECT_EQ(report.bytes, (n - 1) * s);
      EXPECT_EQ(report.max_bytes_of_one_member, s);
    }
    EXPECT_EQ(run(DirectScatter, kScatter).bytes, (n - 1) * s);
    EXPECT_EQ(run(DirectScan, kScan, 1).bytes, n * (n - 1) / 2 * s);

    const NetworkReport shared = run(TwoShotReduce, kReduce);
    EXPECT_EQ(shared.max_bytes_of_one_member, s);
    EXPECT_EQ(shared.bytes_by_pair[0][1], 2 * s / n);  // The root is 1.
  }
}

TEST(Ragged, SendsEachPeerAsManyMessagesAsItsRowsTake) {
  constexpr int kMembers = 5;
  const NetworkReport report =
      RunAndCheck(DirectRagged, {kAlltoallRagged, {{kF32, 160}}}, kMembers, kCacheLine * kMembers);
  for (int from = 0; from < kMembers; ++from) {
    u64 messages = 0;
    for (int to = 0; to < kMembers; ++to) {
      if (to != from) messages += std::max<u64>(1, report.bytes_by_pair[from][to] / kCacheLine);
    }
    EXPECT_EQ(report.members[from].messages_sent, messages);
  }
}

// Random bits: sums that depend on their order, and NaNs of many payloads.
TEST(Allreduce, GivesEveryMemberTheSameBits) {
  std::mt19937 random(1);
  for (const Case& each : kCases) {
    if (each.kind != kAllreduce) continue;
    for (const auto& [members, op] : {std::pair(6, Op::kMean), {8, Op::kSum}, {7, Op::kMin}}) {
      Members job({kAllreduce, {{kF32, 333}, {kF16, 777}}, op}, members);
      for (int member = 0; member < members; ++member) {
        for (const int leaf : {0, 1}) {
          for (std::byte& byte : job[member].input(leaf)) byte = std::byte(random() | 0x38);
        }
      }
      job.Run(each.algorithm, 1024);
      for (int member = 1; member < members; ++member) {
        EXPECT_TRUE(job[member].outputs() == job[0].outputs()) << each.name;
      }
    }
  }
}

TEST(Allreduce, WidensOnlyThePartialSumsOfHalfPrecisionLeaves) {
  const CallSpec spec = {kAllreduce, {{kF32, 256}, {kBF16, 128}}};
  EXPECT_EQ(RunAndCheck(TreeAllreduce, spec, 2, 4096).bytes, (1024 + 512) + (1024 + 256));
}

TEST(Tree, PipelinesItsChunks) {
  constexpr u64 kLevels = 3, kChunks = 10;
  const CallSpec spec = {kAllreduce, {{kF32, 256 * kChunks}}};
  EXPECT_EQ(RunAndCheck(TreeAllreduce, spec, 15, 1024).steps, 2 * (kLevels + kChunks - 1));
}

// One member, or a random half, makes another call with another algorithm.
TEST_P(EachAlgorithm, TurnsAMismatchWithAnyOtherIntoAnError) {
  std::mt19937 random(2);
  std::vector<Case> others(std::begin(kOnlyCases), std::end(kOnlyCases));
  others.insert(others.end(), std::begin(kCases), std::end(kCases));
  for (const Case& other : others) {
    for (int trial = 0; trial < 6; ++trial) {
      const int members = 2 + random() % 8;
      std::vector<u64> sides(members);
      for (u64& side : sides) side = trial % 2 ? random() % 2 : 0;
      const int odd = random() % members;
      sides[odd] = !sides[(odd + 1) % members];
      const i64 counts[] = {trial < 4 ? 1500 : 0, trial % 3 ? 1400 : 0};  // Many windows, or none.

      const NetworkReport report =
          RunOnNetwork(sides, kCacheLine * members, [&](Transport& transport) {
            const u64 side = sides[transport.rank()];
            const Case& own = side ? other : GetParam();
            const Exercise exercise({own.kind, {{kU8, counts[side]}}}, transport.rank(), members);
            Steps steps(transport, BestKernels());
            return own.algorithm(steps, exercise.call());
          });
      ASSERT_EQ(report.errors, std::vector<std::string>(members, kMismatch))
          << other.name << " on " << testing::PrintToString(sides);
    }
  }
}

TEST(CountingNetwork, SeesADeadlock) {
  const NetworkReport report = RunOnNetwork({0, 0}, 128, [](Transport& transport) {
    const std::byte* data;
    return transport.Receive(1 - transport.rank(), 0, &data);
  });
  EXPECT_EQ(report.errors, std::vector<std::string>(2, kDeadlock));
}

Algorithm Choice(Kind kind, u64 bytes, int members, AlgorithmFamily family = kAuto) {
  CallBuilder builder;
  builder.Start(kind, Op::kSum, 0, "");
  builder.Add({kF32, {}, nullptr, nullptr, bytes, 0});
  return ChooseAlgorithm(builder.Finish(), members, family);
}

TEST(Choose, KeepsTheDirectAlgorithmsForUpTo64Members) {
  for (int members = 1; members <= 64; ++members) {
    for (u64 bytes = 4; bytes <= u64{1} << 34; bytes *= 2) {
      const Algorithm allreduce = Choice(kAllreduce, bytes, members);
      ASSERT_TRUE(allreduce == OneShotAllreduce || allreduce == TwoShotAllreduce)
          << members << " members, " << bytes << " bytes";
      ASSERT_EQ(Choice(kAllgather, bytes, members), DirectAllgather);
    }
  }
  EXPECT_EQ(Choice(kAllreduce, 1 << 10, 8), OneShotAllreduce);
  EXPECT_EQ(Choice(kAllreduce, 1 << 20, 8), TwoShotAllreduce);
}

TEST(Choose, SavesMessagesInLargeGroups) {
  EXPECT_EQ(Choice(kAllreduce, 1 << 10, 512), DoublingAllreduce);
  EXPECT_EQ(Choice(kAllreduce, 64 << 10, 512), HalvingDoublingAllreduce);
  EXPECT_EQ(Choice(kAllreduce, 16 << 20, 512), TwoShotAllreduce);
  EXPECT_EQ(Choice(kAllgather, 16, 512), DoublingAllgather);
  EXPECT_EQ(Choice(kAllgather, 1 << 20, 512), DirectAllgather);
}

TEST(Choose, ObeysTheSetting) {
  for (const int members : {2, 6, 256}) {
    EXPECT_EQ(Choice(kAllreduce, 4, members, ParseAlgorithmFamily("ring")), RingAllreduce);
    EXPECT_EQ(Choice(kAllgather, 4, members, kRing), RingAllgather);
    EXPECT_EQ(Choice(kAllreduce, 4, members, ParseAlgorithmFamily("tree")), TreeAllreduce);
    EXPECT_EQ(Choice(kAllgather, 4, members, kTree), TreeAllgather);
    EXPECT_EQ(Choice(kAllreduce, 4, members, ParseAlgorithmFamily("recursive_doubling")),
              DoublingAllreduce);
    EXPECT_EQ(Choice(kAllgather, 4, members, kRecursiveDoubling), DoublingAllgather);
    EXPECT_EQ(Choice(kReduceScatter, 4, members, kRing), RingReduceScatter);
    EXPECT_EQ(Choice(kReduceScatter, 4, members, kTree), DirectReduceScatter);
  }
  EXPECT_EQ(Choice(kAllreduce, 1 << 20, 6, kRecursiveDoubling), HalvingDoublingAllreduce);
}

}  // namespace
}  // namespace jaxcoll
