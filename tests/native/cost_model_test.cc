// The model's bytes, against those that the real algorithms send, and its choices.
#include "cpu/algorithms/cost_model.h"

#include <gtest/gtest.h>

#include <bit>
#include <numeric>

#include "support/counted_cluster.h"
#include "support/exercise.h"

namespace jaxcoll {
namespace {

NetworkReport RunScheme(const Scheme& scheme, Layout layout, DType dtype, u64 bytes) {
  CountedCluster cluster(CountedCluster::Locate(layout), 2 * layout.members * bytes);
  // With this seed the root is member 0.
  const CallSpec spec = {
      scheme.kind, {{dtype, i64(bytes / SizeOf(dtype))}}, Op::kSum, u64(layout.members - 1)};
  return cluster.Run([&](int member, net::Dispatcher& dispatcher) {
    return dispatcher.Run(Exercise(spec, member, layout.members).call(), scheme);
  });
}

// This network does not pack partials, so those of half precision take twice the bytes.
TEST(CostModel, PredictsTheCountedStepsAndBytes) {
  for (const Layout layout : {Layout{2, 1, 2},
                              {4, 1, 2},
                              {5, 1, 5},
                              {6, 2, 2},
                              {8, 2, 4},
                              {12, 3, 6},
                              {18, 2, 6},
                              {20, 1, 5}}) {
    const u64 n = layout.members;
    for (const Scheme& scheme : Schemes()) {
      const KindTraits& traits = Traits(scheme.kind);
      const bool slices = scheme.kind == Kind::kAllreduce || scheme.kind == Kind::kReduce;
      const u64 bytes = kCacheLine * (slices ? std::lcm(n, std::bit_floor(n)) : 1);
      for (const int partial : {1, 2}) {
        if (partial == 2 && !traits.reduces) continue;
        SCOPED_TRACE(testing::Message()
                     << scheme.name << " " << traits.name << " " << n << " " << partial);
        const NetworkReport report =
            RunScheme(scheme, layout, partial == 1 ? DType::kF32 : DType::kBF16, bytes);
        ASSERT_EQ(report.errors[0], "");
        const Forecast forecast = Predict(scheme, bytes, layout, {}, {}, partial);
        const bool is_flat = scheme.routing == Routing::kFlat || layout.in_a_rack == layout.members;
        if (is_flat && !traits.routed) {
          EXPECT_EQ(forecast.steps, report.steps);
        }
        const bool inwards = scheme.kind == Kind::kReduce;
        EXPECT_NEAR(forecast.host_bytes, report.Outflow(layout.on_a_host, inwards), 1e-6);
        EXPECT_NEAR(forecast.rack_bytes, report.Outflow(layout.in_a_rack, inwards), 1e-6);
      }
    }
  }
}

std::string Chosen(Kind kind, double bytes, Layout layout,
                   AlgorithmFamily family = AlgorithmFamily::kAuto) {
  return ChooseScheme(kind, bytes, layout, family).name;
}

TEST(CostModel, RelaysABroadcastOrAReduceUnlessThereIsLittleToShareOut) {
  EXPECT_EQ(Chosen(Kind::kBroadcast, 1 << 10, {4, 1, 4}), "hierarchical");
  EXPECT_EQ(Chosen(Kind::kReduce, 1 << 10, {4, 1, 4}), "direct");
  EXPECT_EQ(Chosen(Kind::kBroadcast, 16 << 20, {3, 1, 3}), "chain");
  for (const Kind kind : {Kind::kBroadcast, Kind::kReduce}) {
    EXPECT_EQ(Chosen(kind, 16 << 20, {32, 8, 32}), "chain");
    EXPECT_EQ(Chosen(kind, 1 << 10, {1024, 1, 1024}), "tree");
    EXPECT_EQ(Chosen(kind, 1 << 20, {1024, 8, 128}), "tree");
    EXPECT_EQ(Chosen(kind, 1 << 30, {1024, 8, 128}), "chain");
    EXPECT_EQ(Chosen(kind, 4, {4, 1, 4}, AlgorithmFamily::kRing), "chain");
  }
}

TEST(CostModel, TakesTheRingForAReduceScatterWhoseMessagesWouldBeShort) {
  EXPECT_EQ(Chosen(Kind::kReduceScatter, 1 << 20, {1024, 1, 1024}), "ring");
  EXPECT_EQ(Chosen(Kind::kReduceScatter, 1 << 20, {2, 1, 2}), "hierarchical");
  EXPECT_EQ(Chosen(Kind::kReduceScatter, 1 << 20, {64, 8, 32}), "hierarchical");
  EXPECT_EQ(Chosen(Kind::kReduceScatter, 4, {4, 1, 4}, AlgorithmFamily::kTree), "hierarchical");
}

}  // namespace
}  // namespace jaxcoll
