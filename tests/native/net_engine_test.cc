// The real net engine over TCP on loopback.
#include <filesystem>
#include <random>

#include "codec/formats.h"
#include "support/cluster.h"

namespace jaxcoll {
namespace {

const std::vector<HostPlan> kUnequalRacks = {{0, 2}, {1, 1}, {0, 1}};

TEST(NetEngine, EveryCollectiveIsRightOnRandomClustersAndGroups) {
  for (u64 seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    std::vector<HostPlan> hosts(2 + random() % 3);
    for (HostPlan& host : hosts) host = {int(random() % (1 + seed % 3)), int(1 + random() % 3)};
    Cluster cluster(hosts);
    std::vector<Participant> members = cluster.devices();
    std::ranges::shuffle(members, random);
    if (members.size() > 3 && seed % 2) members.pop_back();
    OnEach(members, [&](Group group) {
      for (u32 kind = 0; kind < kKinds; ++kind) {
        const Op op = kKindTraits[kind].reduces ? kOps[(seed + kind) % std::size(kOps)] : Op::kSum;
        cluster.Check(group, {Kind(kind), MixedLeaves(op), op, seed});
      }
    });
  }
}

TEST(NetEngine, CallsOfManyChunksAreRight) {
  Cluster cluster(kUnequalRacks);
  OnEach(cluster.devices(), [&](Group group) {
    cluster.Check(group,
                  {Kind::kAllreduce, {{DType::kF32, 600'001}, {DType::kBF16, 100'003}}, Op::kMean});
    cluster.Check(group, {Kind::kReduceScatter, {{DType::kF64, 70'001}, {DType::kF16, 9'001}}});
    cluster.Check(group, {Kind::kAllgather, {{DType::kF64, 80'001}}});
    cluster.Check(group, {Kind::kBroadcast, {{DType::kC128, 170'001}}, Op::kSum, 3});
  });
}

TEST(NetEngine, RunsAProgramThatWasCompiledForOneHost) {
  Cluster cluster({{0, 2}, {0, 1}});
  OnEach(cluster.devices(), [&](Group group) {
    for (const Kind kind : {Kind::kAllreduce, Kind::kAlltoall, Kind::kBroadcast, Kind::kPermute}) {
      cluster.Check(group, {kind, {{DType::kC128, 20'001}}, Op::kSum, 0, /*in_place=*/true});
    }
  });
}

// A new connection takes little at once, so the sender's algorithm ends before its sends do.
TEST(NetEngine, CopiesOfInputsOutliveTheirSends) {
  const i32 sources[] = {0, 0};
  for (const i64 bytes : {256 << 10, 512 << 10, 1 << 20, 8 << 20}) {
    Cluster cluster({{0, 1}, {0, 1}});
    OnEach(cluster.devices(), [&](Group group) {
      std::vector<std::byte> data(bytes, std::byte(7 + group.self));
      CallBuilder builder;
      builder.Start(Kind::kPermute, Op::kSum, 0, {});
      builder.Route(sources);
      builder.Add({DType::kU8, {&bytes, 1}, data.data(), data.data(), data.size(), 0});
      ASSERT_TRUE(cluster.Run(group, builder.Finish()).ok());
      EXPECT_EQ(std::ranges::count(data, std::byte{7}), bytes);
    });
  }
}

TEST(NetEngine, SumsInPlaceOverManyChunks) {
  const CallSpec sum = {Kind::kAllreduce,
                        {{DType::kF32, 400'001}, {DType::kBF16, 70'003}},
                        Op::kMean,
                        0,
                        /*in_place=*/true};
  for (const std::vector<HostPlan>& hosts : {{{0, 1}, {0, 1}}, std::vector(kUnequalRacks)}) {
    Cluster cluster(hosts);
    OnEach(cluster.devices(), [&](Group group) { cluster.Check(group, sum); });
  }
}

TEST(NetEngine, EveryFamilyOfAlgorithmsIsRight) {
  using enum AlgorithmFamily;
  for (const AlgorithmFamily family : {kRing, kTree, kRecursiveDoubling}) {
    Cluster cluster({{0, 2}, {0, 1}}, 60, family);
    OnEach(cluster.devices(), [&](Group group) {
      cluster.Check(group, kLargeSum);
      cluster.Check(group,
                    {Kind::kAllreduce, {{DType::kF64, 70'001}}, Op::kSum, 0, /*in_place=*/true});
      cluster.Check(group, {Kind::kAllgather, MixedLeaves(Op::kSum)});
      for (const Kind kind : {Kind::kBroadcast, Kind::kReduce, Kind::kReduceScatter}) {
        cluster.Check(group, {kind, {{DType::kC128, 41'001}, {DType::kBF16, 999}}});
      }
      // In a ring, messages go one way only, so a sender must get on with no reply.
      for (u64 call = 0; call < 2 * net::kCredits; ++call) cluster.Check(group, kSmallSum);
    });
  }
}

// Rows shorter than a block, and the largest block, move the cuts between parts the most.
TEST(NetEngine, CompressedSumsLoseNothingButTheirResiduals) {
  Cluster cluster(kUnequalRacks);
  const int members = cluster.devices().size();
  for (const auto& [rows, row, block] :
       {std::tuple(1, 400'003, 4096), {50'000, 3, 32}, {7, 1'001, 128}}) {
    const i64 shape[] = {rows * row};
    using Arrays = std::vector<std::vector<float>>;
    Arrays inputs(members, std::vector<float>(shape[0])), outputs = inputs, residuals = inputs;
    std::mt19937 random(row);
    for (auto& input : inputs) std::ranges::generate(input, [&] { return random() % 2001 / 1e3f; });
    OnEach(cluster.devices(), [&, row = row, block = block](Group group) {
      CallBuilder builder;
      builder.Start(Kind::kAllreduce, Op::kSum, 0, "");
      builder.Add({.dtype = DType::kF32,
                   .shape = shape,
                   .input = reinterpret_cast<std::byte*>(inputs[group.self].data()),
                   .output = reinterpret_cast<std::byte*>(outputs[group.self].data()),
                   .bytes = shape[0] * sizeof(float),
                   .offset = 0,
                   .encoding = {codec::Int8::kNumber, 8, 2, false, 0, u32(block), 0, u64(row)},
                   .residual = residuals[group.self].data()});
      EXPECT_TRUE(cluster.Run(group, builder.Finish()).ok());
    });
    for (int member = 1; member < members; ++member) EXPECT_TRUE(outputs[member] == outputs[0]);
    double worst_loss = 0, worst_error = 0;
    for (i64 i = 0; i < shape[0]; ++i) {
      double error = -outputs[0][i], kept = 0;
      for (int member = 0; member < members; ++member) {
        error += inputs[member][i];
        kept += residuals[member][i];
      }
      worst_error = std::max(worst_error, std::abs(error));
      worst_loss = std::max(worst_loss, std::abs(error - kept));
    }
    EXPECT_LT(worst_loss, 1e-5);
    EXPECT_LT(worst_error, 0.1);
    EXPECT_GT(worst_error, 1e-3);
  }
}

TEST(NetEngine, CallsThatDifferAreShownEvenIfTheyTakeDifferentRoutes) {
  for (const CallSpec& odd : {kSmallSum, CallSpec{Kind::kAlltoall, {{DType::kF32, 100}}}}) {
    Cluster cluster(kUnequalRacks);
    OnEach(cluster.devices(), [&](Group group) {
      const std::string error = cluster.ErrorOf(group, group.self == 2 ? odd : kLargeSum);
      EXPECT_TRUE(Has(error, "differs between ranks") && Has(error, "float32[300001]")) << error;
      EXPECT_TRUE(Has(error, std::string("rank 1 (node1) device 0: ") + Traits(odd.kind).name))
          << error;
    });
  }
}

TEST(NetEngine, AllNameTheRankThatIsLateHasLeftOrIsGone) {
  for (const std::string cause : {"which is stopped, stuck", "left the job", "died"}) {
    Cluster cluster({{0, 1}, {0, 2}, {0, 1}}, cause[0] == 'w' ? 3 : 60, AlgorithmFamily::kRing);
    OnEach(cluster.devices(), [&](Group group) { cluster.Check(group, kSmallSum); });
    if (cause == "left the job") cluster.Stop(2);
    if (cause == "died") cluster.Destroy(2);
    OnEach(cluster.devices(), [&](Group group) {
      if (group.self == 3) return;
      const std::string error = cluster.ErrorOf(group, kSmallSum);
      EXPECT_TRUE(Has(error, "rank 2 (node2)") && Has(error, cause)) << error;
      EXPECT_FALSE(Has(error, "rank 0") || Has(error, "rank 1")) << error;
    });
  }
}

TEST(NetEngine, ATreeShowsRootsThatDifferAndNamesTheRankThatIsGone) {
  for (const bool dies : {false, true}) {
    Cluster cluster({{0, 2}, {0, 1}, {1, 1}, {1, 1}}, 60, AlgorithmFamily::kTree);
    OnEach(cluster.devices(), [&](Group group) { cluster.Check(group, kSmallSum); });
    if (dies) cluster.Destroy(3);
    OnEach(cluster.devices(), [&](Group group) {
      if (dies && group.self == 4) return;
      const std::string error =
          cluster.ErrorOf(group, {Kind::kBroadcast, {{DType::kF32, 9}}, Op::kSum, group.self == 4});
      EXPECT_TRUE(Has(error, "rank 3 (node3)") && Has(error, dies ? "died" : "differs")) << error;
    });
  }
}

TEST(NetEngine, CallsAreRightOverTheSeveralConnectionsOfALongPath) {
  Cluster cluster(kUnequalRacks, 60, AlgorithmFamily::kAuto, OverTcp(/*has_long_paths=*/true));
  OnEach(cluster.devices(), [&](Group group) {
    for (const CallSpec& spec :
         {kSmallSum, kLargeSum, {Kind::kAlltoall, {{DType::kF32, 100'003}}}}) {
      cluster.Check(group, spec);
    }
  });
}

TEST(NetEngine, ItLeavesNoDescriptorOrThreadEvenAfterAFault) {
  const auto count = [](const char* directory) {
    return std::distance(std::filesystem::directory_iterator(directory), {});
  };
  const auto run = [](bool fails) {
    Cluster cluster(kUnequalRacks);
    OnEach(cluster.devices(), [&](Group group) {
      cluster.Check(group, kSmallSum);
      if (fails) {
        EXPECT_NE(cluster.ErrorOf(group, group.self == 2 ? kSmallSum : kLargeSum), "");
      }
    });
  };
  run(false);  // ThreadSanitizer starts a thread of its own.
  const auto descriptors = count("/proc/self/fd"), threads = count("/proc/self/task");
  for (const bool fails : {false, true}) run(fails);
  EXPECT_EQ(count("/proc/self/fd"), descriptors);
  // A thread that has been joined is listed for a moment more.
  for (const Stopwatch watch; count("/proc/self/task") > threads; sched_yield()) {
    ASSERT_LT(watch.seconds(), 10);
  }
}

}  // namespace
}  // namespace jaxcoll
