// Each member hears only from the one before it and sends only to the next. That takes the fewest
// bytes and the most steps.
#include <array>

#include "cpu/algorithms/algorithms.h"
#include "cpu/algorithms/relay.h"

namespace jaxcoll {

// Each slice goes round once to be combined, and once more to be handed out.
Status RingAllreduce(Steps& steps, const Call& call) {
  Relay relay(steps, call);
  const int members = steps.size(), previous = relay.Neighbour(-1), next = relay.Neighbour(1);
  const std::array terms = {previous, steps.rank()};
  return Pipeline(Chunks(call.bytes, relay.partial_capacity() * members), [&](Range chunk) {
    const auto slice = [&](int back) { return Slice(chunk, relay.Neighbour(-back), members); };
    JAXCOLL_TRY(relay.SendPartial(next, {}, slice(1)));
    for (int back = 2; back < members; ++back) {
      Partial partial;
      JAXCOLL_TRY(relay.Combine(terms, slice(back), &partial));
      JAXCOLL_TRY(relay.SendPartial(next, partial, slice(back)));
    }
    JAXCOLL_TRY(relay.Finish(terms, slice(0), {}));
    for (int back = 1; back < members; ++back) {
      JAXCOLL_TRY(relay.SendOutput(std::array{next}, {}, slice(back - 1)));
      JAXCOLL_TRY(relay.ReceiveOutput(previous, {}, slice(back)));
    }
    return Status();
  });
}

// Each block goes round once.
Status RingAllgather(Steps& steps, const Call& call) {
  Relay relay(steps, call);
  const int previous = relay.Neighbour(-1), next = relay.Neighbour(1);
  return Pipeline(Chunks(call.bytes, steps.transport().capacity()), [&](Range chunk) {
    relay.PlaceInput(chunk);
    for (int back = 1; back < steps.size(); ++back) {
      JAXCOLL_TRY(relay.SendOutput(std::array{next}, {relay.Neighbour(1 - back)}, chunk));
      JAXCOLL_TRY(relay.ReceiveOutput(previous, {relay.Neighbour(-back)}, chunk));
    }
    return Status();
  });
}

// Each block goes round once to be combined, and ends at the member that it belongs to. Two chunks
// take turns, so that one travels while the other is combined.
Status RingReduceScatterAlong(std::span<const int> order, Steps& steps, const Call& call) {
  Relay relay(steps, call);
  const int members = steps.size(), place = std::ranges::find(order, steps.rank()) - order.begin();
  const auto behind = [&](int back) {
    return order.empty() ? relay.Neighbour(-back) : order[(place + members - back) % members];
  };
  const int next = behind(members - 1);
  const std::array terms = {behind(1), steps.rank()};
  const auto pass_on = [&](int back, Range chunk) {
    relay.UseBlock(behind(back));
    if (back == members) return relay.Finish(terms, chunk, {});
    Partial partial;
    if (back > 1) JAXCOLL_TRY(relay.Combine(terms, chunk, &partial));
    return relay.SendPartial(next, partial, chunk);
  };
  const Chunks chunks(call.bytes, relay.partial_capacity());
  for (u64 first = 0; first < chunks.count(); first += 2) {
    for (int back = 1; back <= members; ++back) {
      JAXCOLL_TRY(pass_on(back, chunks[first]));
      if (first + 1 < chunks.count()) JAXCOLL_TRY(pass_on(back, chunks[first + 1]));
    }
  }
  return {};
}

Status RingReduceScatter(Steps& steps, const Call& call) {
  return RingReduceScatterAlong({}, steps, call);
}

}  // namespace jaxcoll
