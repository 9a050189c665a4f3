// The algorithms that follow hosts and racks, on clusters of any shape.
#include <gtest/gtest.h>

#include <random>

#include "support/counted_cluster.h"
#include "support/exercise.h"

namespace jaxcoll {
namespace {

// Members lie in any order on unequal hosts, of which there are at least two.
std::vector<Location> RandomCluster(std::mt19937& random, int members) {
  const int hosts = 2 + random() % (members - 1), racks = 1 + random() % hosts;
  std::vector<Location> locations;
  for (int member = 0; member < members; ++member) {
    const int host = member < 2 ? member : random() % hosts;
    locations.push_back({host % racks, host});
  }
  std::ranges::shuffle(locations, random);
  return locations;
}

// With no scheme, the dispatcher chooses.
NetworkReport RunChecked(CountedCluster& cluster, int members, const CallSpec& spec,
                         const Scheme* scheme = nullptr) {
  const NetworkReport report = cluster.Run([&](int member, net::Dispatcher& dispatcher) {
    const Exercise exercise(spec, member, members);
    JAXCOLL_TRY(scheme ? dispatcher.Run(exercise.call(), *scheme)
                       : dispatcher.Run(exercise.call()));
    EXPECT_TRUE(exercise.OutputsAreRight());
    return Status();
  });
  EXPECT_EQ(report.errors, std::vector<std::string>(members))
      << Traits(spec.kind).name << " " << (scheme ? scheme->name : "") << ", seed " << spec.seed;
  return report;
}

bool FollowsHosts(const Scheme& scheme) { return scheme.routing >= Routing::kRing; }

TEST(Dispatcher, RingsAndTreesAreRightOnRandomClusters) {
  for (u64 seed = 0; seed < 16; ++seed) {
    std::mt19937 random(seed);
    const int members = 2 + random() % 12;
    const Op op = kOps[seed % std::size(kOps)];
    CountedCluster cluster(RandomCluster(random, members), std::max(2, members / 3) * kCacheLine);
    for (const Scheme& scheme : Schemes()) {
      if (!FollowsHosts(scheme)) continue;
      const bool is_short = scheme.kind == Kind::kReduceScatter && members > 6;
      if (!is_short)
        RunChecked(cluster, members, {scheme.kind, MixedLeaves(op), op, seed}, &scheme);
      RunChecked(cluster, members, {scheme.kind, {{DType::kI32, i64(seed)}}, Op::kSum, seed},
                 &scheme);
    }
  }
}

TEST(Dispatcher, ATreeEntersEachHostAndRackOnceFromAnyRoot) {
  for (u64 seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    const int members = 2 + random() % 40;
    const std::vector<Location> at = RandomCluster(random, members);
    const Location root = at[(seed + 1) % members];
    CountedCluster cluster(at, 4096);
    for (const Scheme& scheme : Schemes()) {
      if (!FollowsHosts(scheme) || scheme.kind != Kind::kBroadcast) continue;
      const NetworkReport report =
          RunChecked(cluster, members, {scheme.kind, {{DType::kU8, 1}}, Op::kSum, seed}, &scheme);
      for (int Location::* const unit : {&Location::host, &Location::rack}) {
        std::vector<u64> in(members), out(members);
        for (int from = 0; from < members; ++from) {
          for (int to = 0; to < members; ++to) {
            if (at[from].*unit == at[to].*unit) continue;
            out[at[from].*unit] += report.bytes_by_pair[from][to];
            in[at[to].*unit] += report.bytes_by_pair[from][to];
          }
        }
        for (const Location each : at) EXPECT_EQ(in[each.*unit], each.*unit != root.*unit);
        EXPECT_LE(std::ranges::max(out), scheme.routing == Routing::kChain ? 1u : 2u);
      }
    }
  }
}

// From 14 members on, a barrier takes the place of the empty messages.
TEST(Dispatcher, EveryKindIsRightInAGroupThatSkipsEmptyMessages) {
  constexpr int kMembers = 19;
  for (u64 seed = 0; seed < 3; ++seed) {
    std::mt19937 random(seed);
    CountedCluster cluster(RandomCluster(random, kMembers), 4 * kMembers * kCacheLine);
    for (u32 kind = 0; kind < kKinds; ++kind) {
      for (const i64 count : {0, 70}) {
        RunChecked(cluster, kMembers, {Kind(kind), {{DType::kF32, count}}, Op::kSum, seed});
      }
    }
  }
}

// With a host for each member, no monitor is needed to see it.
TEST(Dispatcher, CallsThatDifferAreAnErrorWhateverTheirSchemesAndRoots) {
  std::mt19937 random(3);
  for (const Scheme& scheme : Schemes()) {
    if (!FollowsHosts(scheme) && !Traits(scheme.kind).routed) continue;
    for (const Scheme& other : Schemes()) {
      const int members = 2 + random() % 16;
      std::vector<u64> sides(members);
      for (u64& side : sides) side = random() % 2;
      sides[0] = !sides[1 + random() % (members - 1)];
      CountedCluster cluster(CountedCluster::Locate({members, 1, members}), members * kCacheLine,
                             sides);
      const NetworkReport report = cluster.Run([&](int member, net::Dispatcher& dispatcher) {
        const Scheme& own = sides[member] ? other : scheme;
        const CallSpec spec = {own.kind, {{DType::kF64, 20}}, Op::kSum, sides[member]};
        return dispatcher.Run(Exercise(spec, member, members).call(), own);
      });
      ASSERT_EQ(report.errors, std::vector<std::string>(members, kMismatch))
          << scheme.name << " and " << other.name << " on " << testing::PrintToString(sides);
    }
  }
}

}  // namespace
}  // namespace jaxcoll
