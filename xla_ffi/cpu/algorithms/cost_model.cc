#include "cpu/algorithms/cost_model.h"

#include <bit>
#include <cmath>

#include "cpu/algorithms/relay.h"

namespace jaxcoll {
namespace {

// Ethernet, IP and TCP take 66 bytes for every 1448.
constexpr double kPayloadShare = 1448.0 / 1514;

}  // namespace

u64 NetworkCapacity(int members) {
  // A member's share must be worth a message, as far as 16 MiB allows.
  const u64 count = members;
  return std::max({u64{256} << 10, std::min(count * (32 << 10), u64{16} << 20), count * 4096});
}

Forecast Predict(const Scheme& scheme, double bytes, Layout layout, const Speeds& speeds,
                 const CodecCost& codec, double partial) {
  const double n = layout.members;
  const auto outflow = [&](double unit) {
    return unit < n ? bytes * scheme.outflow(layout, unit, partial) : 0;
  };
  double host = outflow(layout.on_a_host), rack = outflow(layout.in_a_rack), member = outflow(1);
  const KindTraits& traits = Traits(scheme.kind);
  const double result =
      traits.block_per_member_in || traits.block_per_member_out ? n * bytes : bytes;
  double local_seconds = result / speeds.fresh_memory;
  if (scheme.routing == Routing::kHierarchical && !traits.routed) {
    const double sharers = rack > 0 ? layout.in_a_rack : layout.on_a_host;
    host -= (1 - codec.wire_bytes) * outflow(sharers) * layout.on_a_host / sharers;
    rack *= codec.wire_bytes;
    member = host / layout.on_a_host;
    local_seconds += result / sharers * (codec.encode_seconds + 2 * codec.decode_seconds);
    if (layout.on_a_host > 1) local_seconds += result / speeds.within_host;
  }

  const Counts counts = scheme.count(layout);
  const u64 capacity =
      scheme.routing >= Routing::kRing ? kRelayBytes : NetworkCapacity(layout.members);
  const double chunks = std::max(1.0, std::ceil(bytes / counts.chunk / capacity));
  const double steps = counts.steps * (counts.pipelined ? 1 : chunks);
  const double turns = counts.duplex ? 1 : 2;
  const double on_core = chunks * counts.messages * speeds.message + turns * member / speeds.core +
                         bytes * counts.staged / speeds.staging + local_seconds;
  const double on_link = turns * host / speeds.link / kPayloadShare;
  const double on_uplink = turns * rack / speeds.uplink / kPayloadShare;
  // Work overlaps transfers only from the second chunk on.
  const auto [shorter, longer] = std::minmax({on_core, std::max(on_link, on_uplink)});
  const double waiting = steps * speeds.latency + counts.relays * (shorter + longer) / chunks;
  const char* limit = waiting > longer    ? "latency"
                      : longer == on_core ? "core"
                      : longer == on_link ? "link"
                                          : "uplink";
  return {steps, host, rack, waiting + longer + shorter / chunks, limit};
}

bool HasSchemes(Kind kind) { return std::ranges::count(Schemes(), kind, &Scheme::kind) > 0; }

const Scheme& ChooseScheme(Kind kind, double bytes, Layout layout, AlgorithmFamily family,
                           const Speeds& speeds, double growth) {
  const Scheme* best = nullptr;
  double least = kUnlimited;
  for (const Scheme& scheme : Schemes()) {
    if (scheme.kind != kind) continue;
    if (family != AlgorithmFamily::kAuto && scheme.family != family) continue;
    // The hierarchy packs its partials to about the bucket's length.
    const bool widens = growth > 0 && scheme.routing != Routing::kHierarchical;
    const double partial = widens ? 1 + growth / bytes : 1;
    const double seconds = Predict(scheme, bytes, layout, speeds, {}, partial).seconds;
    if (seconds >= least) continue;  // The first wins a tie.
    best = &scheme;
    least = seconds;
  }
  return best ? *best : ChooseScheme(kind, bytes, layout, AlgorithmFamily::kAuto, speeds, growth);
}

bool BarrierIsCheaper(int members, const Speeds& speeds) {
  const double rounds = std::bit_width<u32>(members - 1);
  return rounds * (speeds.latency + speeds.message) < (members - 1) * speeds.message;
}

}  // namespace jaxcoll
