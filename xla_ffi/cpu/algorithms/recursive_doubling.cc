// In each step, a member trades with one twice as far away, so log2(N) steps reach everyone.
#include <array>
#include <bit>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/relay.h"
#include "cpu/algorithms/schemes.h"

namespace jaxcoll {
namespace {

// An allreduce runs on the corners of a hypercube. Where the members are more than a power of two,
// the first corners each take two: the even one sends its input to the odd one, which acts for
// both.
class Cube {
 public:
  Cube(int self, int members)
      : self_(self), corners_(std::bit_floor<u32>(members)), extra_(members - corners_) {}

  int corners() const { return corners_; }
  int corner() const { return shares_corner() ? self_ / 2 : self_ - extra_; }
  bool shares_corner() const { return self_ < 2 * extra_; }

  // The member at the corner whose number differs in `bit`.
  int Partner(int bit) const {
    const int other = corner() ^ bit;
    return other < extra_ ? 2 * other + 1 : other + extra_;
  }

  // Both ends combine in the same order, so that they get the same bits. The last edge finishes.
  Status CombineAlong(int bit, bool last, Relay& relay, Range range, Partial* own) const {
    const std::array pair = {std::min(self_, Partner(bit)), std::max(self_, Partner(bit))};
    return last ? relay.Finish(pair, range, *own) : relay.Combine(pair, range, own);
  }

 private:
  int self_, corners_, extra_;
};

using CubeAllreduce = Status (*)(Relay&, const Cube&, Range chunk, Partial own);

Status RunOnCube(Steps& steps, const Call& call, CubeAllreduce allreduce) {
  Relay relay(steps, call);
  const int self = steps.rank();
  const Cube cube(self, steps.size());
  JAXCOLL_TRY(relay.BeginHandshake());
  return Pipeline(Chunks(call.bytes, relay.partial_capacity()), [&](Range chunk) {
    Partial own;
    if (!cube.shares_corner()) return allreduce(relay, cube, chunk, own);
    if (self % 2 == 0) {
      JAXCOLL_TRY(relay.SendPartial(self + 1, own, chunk));
      return relay.ReceiveOutput(self + 1, {}, chunk);
    }
    JAXCOLL_TRY(relay.Combine(std::array{self - 1, self}, chunk, &own));
    JAXCOLL_TRY(allreduce(relay, cube, chunk, own));
    return relay.SendOutput(std::array{self - 1}, {}, chunk);
  });
}

Status Double(Relay& relay, const Cube& cube, Range chunk, Partial own) {
  for (int bit = 1; bit < cube.corners(); bit *= 2) {
    JAXCOLL_TRY(relay.SendPartial(cube.Partner(bit), own, chunk));
    JAXCOLL_TRY(cube.CombineAlong(bit, 2 * bit == cube.corners(), relay, chunk, &own));
  }
  return {};
}

Status HalveThenDouble(Relay& relay, const Cube& cube, Range chunk, Partial own) {
  // The slices of the corners that differ from `corner` only below `bit`.
  const auto share = [&](int corner, int bit) {
    return Range{Slice(chunk, corner & -bit, cube.corners()).begin,
                 Slice(chunk, corner | (bit - 1), cube.corners()).end};
  };
  const int corner = cube.corner();
  for (int bit = cube.corners() / 2; bit > 0; bit /= 2) {
    JAXCOLL_TRY(relay.SendPartial(cube.Partner(bit), own, share(corner ^ bit, bit)));
    JAXCOLL_TRY(cube.CombineAlong(bit, bit == 1, relay, share(corner, bit), &own));
  }
  for (int bit = 1; bit < cube.corners(); bit *= 2) {
    JAXCOLL_TRY(relay.SendOutput(std::array{cube.Partner(bit)}, {}, share(corner, bit)));
    JAXCOLL_TRY(relay.ReceiveOutput(cube.Partner(bit), {}, share(corner ^ bit, bit)));
  }
  return {};
}

void CubeFlows(int members, bool halves, const Flow& flow) {
  for (int member = 0; member < members; ++member) {
    const Cube cube(member, members);
    if (cube.shares_corner() && member % 2 == 0) {
      flow(member, member + 1, 1, 0);
      continue;
    }
    if (cube.shares_corner()) flow(member, member - 1, 0, 1);
    for (int bit = 1; bit < cube.corners(); bit *= 2) {
      const double share = 1.0 * bit / cube.corners();
      flow(member, cube.Partner(bit), halves ? share : 1, halves ? share : 0);
    }
  }
}

}  // namespace

void DoublingFlows(int members, const Flow& flow) { CubeFlows(members, false, flow); }
void HalvingDoublingFlows(int members, const Flow& flow) { CubeFlows(members, true, flow); }

// Partners trade the whole bucket in every step.
Status DoublingAllreduce(Steps& steps, const Call& call) { return RunOnCube(steps, call, Double); }

// Rabenseifner's: partners trade half of what they have until each has one finished slice, and then
// retrace their steps. Twice the steps, but less than twice the bucket.
Status HalvingDoublingAllreduce(Steps& steps, const Call& call) {
  return RunOnCube(steps, call, HalveThenDouble);
}

// In Bruck's form, which needs no power of two: each member sends all the blocks that it has to the
// member that many places on.
Status DoublingAllgather(Steps& steps, const Call& call) {
  Relay relay(steps, call);
  return Pipeline(Chunks(call.bytes, steps.slice_capacity()), [&](Range chunk) {
    relay.PlaceInput(chunk);
    for (int held = 1; held < steps.size(); held *= 2) {
      const int count = std::min(held, steps.size() - held);
      const Blocks given = {relay.Neighbour(1 - count), count};
      const Blocks taken = {relay.Neighbour(1 - count - held), count};
      JAXCOLL_TRY(relay.SendOutput(std::array{relay.Neighbour(held)}, given, chunk));
      JAXCOLL_TRY(relay.ReceiveOutput(relay.Neighbour(-held), taken, chunk));
    }
    return Status();
  });
}

}  // namespace jaxcoll
