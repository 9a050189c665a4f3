// A model of the time that a collective takes, within a host or between hosts.
// `auto` chooses by it, and `jaxcoll plan` prints it.
#pragma once

#include <limits>

#include "cpu/algorithms/schemes.h"

namespace jaxcoll {

inline constexpr double kUnlimited = std::numeric_limits<double>::infinity();

// In seconds, and bytes a second each way. The defaults are what `auto` assumes of a network.
struct Speeds {
  double link = 10e9 / 8;       // Of a host.
  double uplink = 10e9 / 8;     // Of a rack.
  double latency = 20e-6;       // One way.
  double message = 10e-6;       // A core's work to send one and to receive one.
  double core = 2e9;            // A core sends this much, while it receives and adds as much.
  double staging = kUnlimited;  // Writing what is sent. Over TCP, `core` includes that.
  double fresh_memory = 15e9;   // The kernel clears the pages of a result.
  double within_host = 4e9;     // An allreduce through shared memory.
};

// What `auto` assumes if a round trip between some of the hosts takes milliseconds.
inline constexpr Speeds kLongPath = {.link = 1e9 / 8, .uplink = 1e9 / 8, .latency = 10e-3};

// The size of a staging buffer on such a path. An algorithm has two of them on their way, so this
// fills 1 Gbit/s up to a round trip of 100 ms.
inline constexpr u64 kLongPathCapacity = 6 << 20;

// A wait costs as much as copying 32 KiB, and a message as much as copying 1 KiB.
inline constexpr Speeds kSharedMemory = {.link = kUnlimited,
                                         .uplink = kUnlimited,
                                         .latency = 32768 / 10e9,
                                         .message = 1024 / 10e9,
                                         .core = 10e9,
                                         .staging = 10e9};

// For a byte of float32.
struct CodecCost {
  double wire_bytes = 1, encode_seconds = 0, decode_seconds = 0;
};

struct Forecast {
  double steps;
  double host_bytes, rack_bytes;  // What the busiest host and rack send over their links.
  double seconds;
  const char* limit;  // What takes the longest.
};

// The size of a staging buffer between hosts.
u64 NetworkCapacity(int members);

// `bytes` is the call's bucket, and a partial of it travels as `partial` times that. Ranks are
// taken to be numbered by rack and host. Only a hierarchical scheme takes a codec.
Forecast Predict(const Scheme& scheme, double bytes, Layout layout, const Speeds& speeds = {},
                 const CodecCost& codec = {}, double partial = 1);

bool HasSchemes(Kind kind);

// The fastest of the family, or of all if that has none. `growth` is the call's PartialGrowth.
const Scheme& ChooseScheme(Kind kind, double bytes, Layout layout, AlgorithmFamily family,
                           const Speeds& speeds = {}, double growth = 0);

// Whether a barrier hears from everyone sooner than a message from each would.
bool BarrierIsCheaper(int members, const Speeds& speeds);

}  // namespace jaxcoll
