#include "cpu/algorithms/spanning_tree.h"

#include <bit>

#include "cpu/algorithms/empty_messages.h"
#include "cpu/algorithms/relay.h"

namespace jaxcoll {
namespace {

// The racks, a rack's hosts or a host's members, numbered from the one that has the root, if any.
class Turned {
 public:
  Turned(const Topology& topology, Depth depth, int member, int root)
      : units_(topology.Siblings(depth, member)),
        first_(Find(topology.UnitOf(depth, root)) % size()),
        own_((Find(topology.UnitOf(depth, member)) + size() - first_) % size()) {}

  int size() const { return static_cast<int>(units_.size()); }
  int own() const { return own_; }
  int AnyMember(int index) const { return units_[(first_ + index) % size()].front(); }

 private:
  int Find(const Topology::Unit& unit) const {
    return std::ranges::find(units_, &unit, [](auto& each) { return &each; }) - units_.begin();
  }

  std::span<const Topology::Unit> units_;
  int first_, own_;
};

int RackAbove(TreeShape shape, int rack) {
  return shape == TreeShape::kChain ? rack - 1 : (rack - 1) / 2;
}

// The tree enters a rack at its first host. Its last has no child within the rack, and serves the
// next racks. So no host's link carries more copies than an uplink does.
int HostAbove(TreeShape shape, int host, int hosts) {
  return shape == TreeShape::kChain ? host - 1 : host == hosts - 1 ? 0 : host / 2;
}

// One member's place in the tree.
class TreeNode {
 public:
  TreeNode(const Topology& topology, TreeShape shape, const Call& call, int self)
      : topology_(topology), root_(call.sources[0]), self_(self) {
    // In shared memory one write serves all readers, but the work of a sum must be shared.
    const auto above = [&](int member) { return Traits(call.kind).reduces ? member / 2 : 0; };
    const Turned members(topology, kMembers, self, root_);
    for (int member = 1; member < members.size(); ++member) {
      if (above(member) == members.own()) near_children.push_back(members.AnyMember(member));
    }
    if (members.own() > 0) {
      parent = members.AnyMember(above(members.own()));
    } else {
      LinkHosts(shape);
    }
  }

  bool is_root() const { return self_ == root_; }
  bool IsNear(int member) const {
    return &topology_.UnitOf(kHosts, member) == &topology_.UnitOf(kHosts, self_);
  }

  int parent = kNoSource;
  std::vector<int> near_children, far_children;

 private:
  // The member that speaks for the host of `member`.
  int Leader(int member) const { return Turned(topology_, kMembers, member, root_).AnyMember(0); }

  void LinkHosts(TreeShape shape) {
    const Turned racks(topology_, kRacks, self_, root_), hosts(topology_, kHosts, self_, root_);
    const auto hosts_of = [&](int rack) {
      return Turned(topology_, kHosts, racks.AnyMember(rack), root_);
    };
    if (hosts.own() > 0) {
      parent = Leader(hosts.AnyMember(HostAbove(shape, hosts.own(), hosts.size())));
    } else if (racks.own() > 0) {
      const Turned before = hosts_of(RackAbove(shape, racks.own()));
      parent = Leader(before.AnyMember(before.size() - 1));
    }
    for (int host = hosts.size() - 1; host > 0; --host) {
      if (HostAbove(shape, host, hosts.size()) != hosts.own()) continue;
      far_children.push_back(Leader(hosts.AnyMember(host)));
    }
    for (int rack = 1; hosts.own() == hosts.size() - 1 && rack < racks.size(); ++rack) {
      if (RackAbove(shape, rack) != racks.own()) continue;
      far_children.push_back(Leader(hosts_of(rack).AnyMember(0)));
    }
  }

  const Topology& topology_;
  const int root_, self_;
};

// Members that disagree about the root would wait in different trees. See Relay::BeginHandshake.
Status GreetNeighbours(NearAndFar steps, const TreeNode& node) {
  const int self = steps.far.rank(), members = steps.far.size();
  const int next = (self + 1) % members, previous = (self + members - 1) % members;
  JAXCOLL_TRY(SendEmpty(node.IsNear(next) ? steps.near : steps.far, {&next, 1}));
  return ReceiveEmpty(steps.far, {&previous, 1});
}

}  // namespace

int TreeDepth(TreeShape shape, Layout layout) {
  const auto [racks, hosts] = CountUnits(layout);
  if (shape == TreeShape::kChain) return racks * hosts - 1;
  const int within_rack = hosts <= 2 ? hosts - 1 : std::bit_width<u32>(hosts - 2);
  return (std::bit_width<u32>(racks) - 1) * (hosts > 1 ? 2 : 1) + within_rack;
}

// Empty messages go up first, so that the root, and through it everyone, has heard from all.
Status TreeBroadcast(NearAndFar steps, const Topology& topology, TreeShape shape,
                     const Call& call) {
  const TreeNode node(topology, shape, call, steps.far.rank());
  JAXCOLL_TRY(GreetNeighbours(steps, node));
  JAXCOLL_TRY(ReceiveEmpty(steps.near, node.near_children));
  JAXCOLL_TRY(ReceiveEmpty(steps.far, node.far_children));
  if (!node.is_root()) {
    JAXCOLL_TRY(SendEmpty(node.IsNear(node.parent) ? steps.near : steps.far, {&node.parent, 1}));
  }
  Relay near(steps.near, call), far(steps.far, call);
  return Pipeline(Chunks(call.bytes, steps.far.transport().capacity()), [&](Range chunk) {
    if (node.is_root()) {
      steps.far.CopyInputToOutput(call, 0, 0, chunk);
    } else {
      JAXCOLL_TRY(far.ReceiveOutput(node.parent, {}, chunk));
    }
    JAXCOLL_TRY(far.SendOutput(node.far_children, {}, chunk));
    return near.SendOutput(node.near_children, {}, chunk);
  });
}

// The same backwards: sums go up, and then empty messages down.
Status TreeReduce(NearAndFar steps, const Topology& topology, TreeShape shape, const Call& call) {
  const TreeNode node(topology, shape, call, steps.far.rank());
  JAXCOLL_TRY(GreetNeighbours(steps, node));
  std::vector<int> terms = {steps.far.rank()};
  terms.insert(terms.end(), node.near_children.begin(), node.near_children.end());
  terms.insert(terms.end(), node.far_children.begin(), node.far_children.end());
  Relay relay(!node.is_root() && node.IsNear(node.parent) ? steps.near : steps.far, call);
  JAXCOLL_TRY(Pipeline(Chunks(call.bytes, relay.partial_capacity()), [&](Range chunk) {
    if (node.is_root()) return relay.Finish(terms, chunk, {});
    Partial partial;
    JAXCOLL_TRY(relay.Combine(terms, chunk, &partial));
    return relay.SendPartial(node.parent, partial, chunk);
  }));
  if (!node.is_root()) JAXCOLL_TRY(ReceiveEmpty(steps.far, {&node.parent, 1}));
  JAXCOLL_TRY(SendEmpty(steps.far, node.far_children));
  return SendEmpty(steps.near, node.near_children);
}

}  // namespace jaxcoll
