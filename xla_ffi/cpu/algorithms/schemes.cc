#include "cpu/algorithms/schemes.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "cpu/algorithms/spanning_tree.h"

namespace jaxcoll {
namespace {

double FloorLog(double n) { return std::bit_width(static_cast<u64>(n)) - 1; }
double CeilLog(double n) { return std::bit_width(static_cast<u64>(std::ceil(n)) - 1); }

// Members beyond a power of two hand their input to a neighbour, and get the result back.
double FoldSteps(double n) { return std::has_single_bit(static_cast<u64>(n)) ? 0 : 2; }

// One pass gathers, and two reduce and then gather.
Counts CountLevels(Layout layout, double passes, double chunk) {
  const auto [racks, hosts] = CountUnits(layout);
  return {passes * ((racks > 1) + (hosts > 1)), passes * (racks + hosts - 2), 1, chunk, true};
}

// The share of all blocks that a unit sends towards their owners. What stands for one member is
// its input, and for several a partial.
double TermsOfLevels(Layout layout, double unit, double partial) {
  const auto term = [&](double members) { return members > 1 ? partial : 1; };
  const double rack = layout.in_a_rack;
  return (1 - rack / layout.members) * term(rack) * unit / rack + (1 - unit / rack) * term(unit);
}

double EachToEach(Layout layout, double unit, double) { return unit * (layout.members - unit); }
double OthersBlocks(Layout layout, double unit, double) { return layout.members - unit; }
double RoundTheRing(Layout layout, double, double partial) {
  return (layout.members - 1) * partial;
}

// What the busiest unit sends if a partial is as long as the bucket, and if it is twice as long.
struct MostSent {
  int members = 0, unit = 0;
  double narrow = 0, wide = 0;
};

MostSent AddUpFlows(void (*flows)(int, const Flow&), int members, int unit) {
  MostSent most{members, unit};
  int sender = 0;
  double narrow = 0, wide = 0;
  const auto add = [&](int from, int to, double partials, double results) {
    if (std::exchange(sender, from / unit) != from / unit) narrow = wide = 0;
    if (to / unit == sender) return;
    most.narrow = std::max(most.narrow, narrow += partials + results);
    most.wide = std::max(most.wide, wide += 2 * partials + results);
  };
  flows(members, std::cref(add));
  return most;
}

// Every call asks, and none may allocate, so the latest answers are kept in an array.
template <void (*Flows)(int, const Flow&)>
double Busiest(Layout layout, double unit, double partial) {
  thread_local std::array<MostSent, 32> known;
  thread_local size_t oldest = 0;
  auto most = std::ranges::find_if(known, [&](const MostSent& each) {
    return each.members == layout.members && each.unit == unit;
  });
  if (most == known.end()) {
    most = known.begin() + oldest++ % known.size();
    *most = AddUpFlows(Flows, layout.members, static_cast<int>(unit));
  }
  return most->narrow + (partial - 1) * (most->wide - most->narrow);
}

// A greeting, and then a wave each way: one of empty messages and one of chunks.
template <TreeShape kShape>
Counts CountTree(Layout layout) {
  const double depth = TreeDepth(kShape, layout) + (layout.on_a_host > 1);
  return {1 + 2 * depth, kShape == TreeShape::kChain ? 1 : 2, 1, 1, true, true, depth - 1};
}

template <TreeShape kShape>
double TreeChildren(Layout layout, double unit, double partial) {
  const auto [racks, hosts] = CountUnits(layout);
  const int others = (unit < layout.in_a_rack ? std::max(racks, hosts) : racks) - 1;
  return partial * std::min(others, kShape == TreeShape::kChain ? 1 : 2);
}

using enum TreeShape;

constexpr Scheme kSchemes[] = {
    {"hierarchical", Kind::kAllreduce, AlgorithmFamily::kAuto, TwoShotAllreduce,
     [](Layout layout) { return CountLevels(layout, 2, 1); },
     [](Layout layout, double unit, double partial) {
       return TermsOfLevels(layout, unit, partial) + 1 - unit / layout.members;
     },
     Routing::kHierarchical},

    {"one shot", Kind::kAllreduce, AlgorithmFamily::kAuto, OneShotAllreduce,
     [](Layout layout) { return Counts{1, layout.members - 1.0, 1, 1, true}; }, EachToEach},

    {"ring", Kind::kAllreduce, AlgorithmFamily::kRing, RingAllreduce,
     [](Layout layout) {
       const double n = layout.members;
       return Counts{2 * (n - 1), 2 * (n - 1), 2 - 2 / n, n, false};
     },
     [](Layout layout, double, double partial) {
       return (partial + 1) * (1 - 1.0 / layout.members);
     }},

    {"tree", Kind::kAllreduce, AlgorithmFamily::kTree, TreeAllreduce,
     [](Layout layout) { return Counts{2 * FloorLog(layout.members), 3, 2, 1, true, false}; },
     Busiest<TreeAllreduceFlows>},

    {"doubling", Kind::kAllreduce, AlgorithmFamily::kRecursiveDoubling, DoublingAllreduce,
     [](Layout layout) {
       const double steps = FloorLog(layout.members) + FoldSteps(layout.members);
       return Counts{steps, steps, steps, 1, false};
     },
     Busiest<DoublingFlows>},

    {"halving, doubling", Kind::kAllreduce, AlgorithmFamily::kRecursiveDoubling,
     HalvingDoublingAllreduce,
     [](Layout layout) {
       const double n = layout.members, steps = 2 * FloorLog(n) + FoldSteps(n);
       return Counts{steps, steps, 2 - 2 / n + FoldSteps(n), 1, false};
     },
     Busiest<HalvingDoublingFlows>},

    {"hierarchical", Kind::kAllgather, AlgorithmFamily::kAuto, DirectAllgather,
     [](Layout layout) { return CountLevels(layout, 1, 1.0 / layout.members); }, OthersBlocks,
     Routing::kHierarchical},

    {"direct", Kind::kAllgather, AlgorithmFamily::kAuto, DirectAllgather,
     [](Layout layout) { return Counts{1, layout.members - 1.0, 1, 1, true}; }, EachToEach},

    {"ring", Kind::kAllgather, AlgorithmFamily::kRing, RingAllgather,
     [](Layout layout) {
       const double steps = layout.members - 1;
       return Counts{steps, steps, steps, 1, false};
     },
     RoundTheRing},

    {"tree", Kind::kAllgather, AlgorithmFamily::kTree, TreeAllgather,
     [](Layout layout) {
       const double n = layout.members;
       return Counts{2 * FloorLog(n), 3, n, 1 / n, true};
     },
     Busiest<TreeAllgatherFlows>},

    {"doubling", Kind::kAllgather, AlgorithmFamily::kRecursiveDoubling, DoublingAllgather,
     [](Layout layout) {
       const double n = layout.members;
       return Counts{CeilLog(n), CeilLog(n), n - 1, 1 / n, false};
     },
     [](Layout layout, double unit, double) {
       const double n = layout.members;
       double blocks = 0;
       for (double held = 1; held < n; held *= 2) {
         const double sent = std::min(held, n - held);
         blocks += sent * std::min({sent, unit, n - unit});
       }
       return blocks;
     }},

    {"hierarchical", Kind::kReduceScatter, AlgorithmFamily::kAuto, DirectReduceScatter,
     [](Layout layout) { return CountLevels(layout, 1, 1.0 / layout.members); },
     [](Layout layout, double unit, double partial) {
       return layout.members * TermsOfLevels(layout, unit, partial);
     },
     Routing::kHierarchical},

    {"ring", Kind::kReduceScatter, AlgorithmFamily::kRing, RingReduceScatter,
     [](Layout layout) {
       const double steps = layout.members - 1;
       return Counts{steps, steps, steps, 1, true};
     },
     RoundTheRing, Routing::kRing},

    {"hierarchical", Kind::kBroadcast, AlgorithmFamily::kAuto, DirectRoute,
     [](Layout layout) { return CountLevels(layout, 1, 1); },
     [](Layout layout, double unit, double) {
       const auto [racks, hosts] = CountUnits(layout);
       return racks - 1.0 + (unit < layout.in_a_rack ? hosts - 1 : 0);
     },
     Routing::kHierarchical},

    {"chain", Kind::kBroadcast, AlgorithmFamily::kRing, nullptr, CountTree<kChain>,
     TreeChildren<kChain>, Routing::kChain},

    {"tree", Kind::kBroadcast, AlgorithmFamily::kTree, nullptr, CountTree<kBinary>,
     TreeChildren<kBinary>, Routing::kBinaryTree},

    {"direct", Kind::kReduce, AlgorithmFamily::kAuto, DirectReduce,
     [](Layout layout) { return Counts{1, layout.members - 1.0, 1, 1, true}; }, OthersBlocks},

    {"two shots", Kind::kReduce, AlgorithmFamily::kAuto, TwoShotReduce,
     [](Layout layout) { return Counts{2, 2 * (layout.members - 1.0), 1, 1, true}; },
     [](Layout layout, double unit, double) { return (unit + 1) * (1 - unit / layout.members); }},

    {"chain", Kind::kReduce, AlgorithmFamily::kRing, nullptr, CountTree<kChain>,
     TreeChildren<kChain>, Routing::kChain},

    {"tree", Kind::kReduce, AlgorithmFamily::kTree, nullptr, CountTree<kBinary>,
     TreeChildren<kBinary>, Routing::kBinaryTree},
};

}  // namespace

std::span<const Scheme> Schemes() { return kSchemes; }

}  // namespace jaxcoll
