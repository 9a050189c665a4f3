// Values flow up a binary tree to member 0, and the result flows down again. That takes the fewest
// messages. All chunks go up before any comes down, so each level works on a different chunk.
#include <array>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/relay.h"
#include "cpu/algorithms/schemes.h"

namespace jaxcoll {
namespace {

// A subtree is consecutive members, the first of which is its root.
std::array<Blocks, 2> Branches(Blocks tree) {
  const int left = tree.count / 2;
  return {{{tree.first + 1, left}, {tree.first + 1 + left, tree.count - 1 - left}}};
}

class Node {
 public:
  Node(int self, int members) : subtree_{0, members} {
    while (subtree_.first != self) {
      parent_ = subtree_.first;
      const auto [left, right] = Branches(subtree_);
      subtree_ = self < right.first ? left : right;
    }
    const auto [left, right] = Branches(subtree_);
    family_ = {self, left.first, right.first};
  }

  bool is_root() const { return subtree_.first == 0; }
  int parent() const { return parent_; }
  Blocks subtree() const { return subtree_; }
  // This member, then its children.
  std::span<const int> family() const {
    return std::span(family_).first(std::min(subtree_.count, 3));
  }
  std::span<const int> children() const { return family().subspan(1); }

 private:
  Blocks subtree_;
  int parent_ = 0;
  std::array<int, 3> family_;
};

Status HandDown(Relay& relay, const Node& node, Blocks blocks, const Chunks& chunks) {
  return Pipeline(chunks, [&](Range chunk) {
    if (!node.is_root()) JAXCOLL_TRY(relay.ReceiveOutput(node.parent(), blocks, chunk));
    return relay.SendOutput(node.children(), blocks, chunk);
  });
}

// Calls `up(parent, subtree)` and then `down(member, child)` for each member, in their order.
template <typename Up, typename Down>
void ForEachEdge(int parent, Blocks tree, Up up, Down down) {
  if (tree.first > 0) up(parent, tree);
  for (const Blocks branch : Branches(tree)) {
    if (branch.count > 0) down(tree.first, branch.first);
  }
  for (const Blocks branch : Branches(tree)) {
    if (branch.count > 0) ForEachEdge(tree.first, branch, up, down);
  }
}

}  // namespace

void TreeAllreduceFlows(int members, const Flow& flow) {
  ForEachEdge(
      0, {0, members}, [&](int parent, Blocks tree) { flow(tree.first, parent, 1, 0); },
      [&](int member, int child) { flow(member, child, 0, 1); });
}

void TreeAllgatherFlows(int members, const Flow& flow) {
  ForEachEdge(
      0, {0, members}, [&](int parent, Blocks tree) { flow(tree.first, parent, 0, tree.count); },
      [&](int member, int child) { flow(member, child, 0, members); });
}

Status TreeAllreduce(Steps& steps, const Call& call) {
  Relay relay(steps, call);
  const Node node(steps.rank(), steps.size());
  const Chunks chunks(call.bytes, relay.partial_capacity());
  JAXCOLL_TRY(relay.BeginHandshake());
  JAXCOLL_TRY(Pipeline(chunks, [&](Range chunk) {
    if (node.is_root()) return relay.Finish(node.family(), chunk, {});
    Partial partial;
    JAXCOLL_TRY(relay.Combine(node.family(), chunk, &partial));
    return relay.SendPartial(node.parent(), partial, chunk);
  }));
  return HandDown(relay, node, {}, chunks);
}

Status TreeAllgather(Steps& steps, const Call& call) {
  Relay relay(steps, call);
  const Node node(steps.rank(), steps.size());
  const Chunks chunks(call.bytes, steps.slice_capacity());
  JAXCOLL_TRY(relay.BeginHandshake());
  JAXCOLL_TRY(Pipeline(chunks, [&](Range chunk) {
    relay.PlaceInput(chunk);
    for (const Blocks branch : Branches(node.subtree())) {
      if (branch.count > 0) JAXCOLL_TRY(relay.ReceiveOutput(branch.first, branch, chunk));
    }
    if (node.is_root()) return Status();
    return relay.SendOutput(std::array{node.parent()}, node.subtree(), chunk);
  }));
  return HandDown(relay, node, {0, steps.size()}, chunks);
}

}  // namespace jaxcoll
