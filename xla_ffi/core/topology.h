// How the members of a group lie in racks and hosts. Every engine takes its levels from here.
#pragma once

#include <span>
#include <vector>

namespace jaxcoll {

// Any numbers that are equal where members share a rack or a host.
struct Location {
  int rack, host;
};

// From the outermost. A unit of a level is one rack, one host or one member.
enum Depth { kRacks, kHosts, kMembers };

class Topology {
 public:
  using Unit = std::vector<int>;  // Its members, in order.

  explicit Topology(std::span<const Location> by_member);

  // Those of one rack, and of one host, are adjacent.
  const std::vector<Unit>& units(Depth depth) const { return units_[depth]; }
  const Unit& UnitOf(Depth depth, int member) const { return units_[depth][index_[depth][member]]; }

  // The units that make up the one around the member's own, which is among them.
  std::span<const Unit> Siblings(Depth depth, int member) const;

  // Whether any unit of this level has a sibling.
  bool Divides(Depth depth) const;

  // The first level that divides the group. It has the slowest links, and is the one compressed.
  Depth outermost() const { return Divides(kRacks) ? kRacks : Divides(kHosts) ? kHosts : kMembers; }

 private:
  std::vector<Unit> units_[kMembers + 1];
  std::vector<int> index_[kMembers + 1];  // By member, into `units_`.
};

// The members in all, on the fullest host and in the fullest rack.
struct Layout {
  int members, on_a_host, in_a_rack;
};

Layout Measure(const Topology& topology);

// How many racks such members fill, and how many hosts each rack.
struct UnitCounts {
  int racks, hosts;
};

constexpr UnitCounts CountUnits(Layout layout) {
  return {(layout.members - 1) / layout.in_a_rack + 1,
          (layout.in_a_rack - 1) / layout.on_a_host + 1};
}

}  // namespace jaxcoll
