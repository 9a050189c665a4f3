// Calls whose members send each other some of their rows, as many as is decided at run time.
//
// An allgather's lengths are everyone's length. An alltoall's are four rows with a number for each
// member, as jaxcoll/_src/core/lengths.py describes.
#pragma once

#include <limits>
#include <vector>

#include "core/call.h"

namespace jaxcoll {

enum LengthsRow { kSent, kReceived, kTotalSent, kTotalReceived, kLengthsRows };

// A total that int32 cannot hold. One that has a negative length is that length.
inline constexpr i32 kTooManyRows = std::numeric_limits<i32>::max();

inline u64 CountLengths(Kind kind, u64 members) {
  return kind == Kind::kAlltoallRagged ? kLengthsRows * members : members;
}

inline std::span<const i32> Lengths(const Call& call, LengthsRow row) {
  const size_t members = call.lengths.size() / kLengthsRows;
  return call.lengths.subspan(row * members, members);
}

inline u64 RowBytes(const Leaf& leaf) {
  u64 bytes = SizeOf(leaf.dtype);
  for (const i64 extent : leaf.shape.subspan(1)) bytes *= extent;
  return bytes;
}

struct RowRun {
  u64 first = 0, count = 0;
  u64 end() const { return first + count; }
};

// The rows of the input that go to one member, and those of the output that come from it.
struct PeerRows {
  RowRun sent, received;
};

// Fills in `rows`, which is by member.
inline void FindRows(const Call& call, int self, std::span<PeerRows> rows) {
  const bool gathers = call.kind == Kind::kAllgatherRagged;
  PeerRows last;
  for (size_t member = 0; member < rows.size(); ++member) {
    const u64 sent = gathers ? call.lengths[self] : Lengths(call, kSent)[member];
    const u64 received = gathers ? call.lengths[member] : Lengths(call, kReceived)[member];
    rows[member] = last = {{gathers ? 0 : last.sent.end(), sent}, {last.received.end(), received}};
  }
}

// The leaf cut down to a run of its input's rows, and to the same run of its output's.
inline Leaf WithRows(Leaf leaf, RowRun input, RowRun output) {
  const u64 row = RowBytes(leaf);
  leaf.input += input.first * row;
  leaf.output += output.first * row;
  leaf.bytes = std::max(input.count, output.count) * row;
  return leaf;
}

}  // namespace jaxcoll
