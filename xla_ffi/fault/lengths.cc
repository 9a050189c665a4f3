#include "fault/lengths.h"

#include "core/ragged.h"
#include "fault/blame.h"

namespace jaxcoll {

Status CheckLengths(const Call& call, std::span<const Participant> members) {
  if (!Traits(call.kind).ragged) return {};
  const int count = static_cast<int>(members.size());
  const bool gathers = call.kind == Kind::kAllgatherRagged;
  const auto fault = [&](int member, const std::string& text) {
    return Status::Error(Traits(call.kind).name + (" " + std::string(call.place)) +
                         (call.source.empty() ? "" : " at " + std::string(call.source)) +
                         ": participant " + std::to_string(member) + " (rank " +
                         std::to_string(members[member].process) + ") " + text +
                         Tag(Fault::kUsage, {members[member].process}));
  };

  const auto show = [](i32 rows) {
    return std::to_string(rows) + (rows == kTooManyRows ? " or more" : "");
  };
  for (int from = 0; from < count; ++from) {
    const i32 rows = (gathers ? call.lengths : Lengths(call, kTotalSent))[from];
    if (rows < 0) return fault(from, "gave the length " + show(rows) + ". Pass 0 or more.");
    if (rows > call.input_rows || rows == kTooManyRows) {
      return fault(from, "gave " + std::string(gathers ? "the length " : "lengths that sum to ") +
                             show(rows) + ", but x has " + std::to_string(call.input_rows) +
                             " rows. Count only the rows of x that are in use.");
    }
  }
  for (int to = 0; !gathers && to < count; ++to) {
    const i32 rows = Lengths(call, kTotalReceived)[to];
    if (rows > call.output_rows || rows == kTooManyRows) {
      return fault(to, "is sent " + show(rows) + " rows, but the capacity is " +
                           std::to_string(call.output_rows) + ". Pass a larger capacity.");
    }
  }
  return {};
}

}  // namespace jaxcoll
