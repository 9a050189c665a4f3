// A rank's record as text, in the format of docs/reference/tracing.md, which
// jaxcoll/_src/cli/trace/records.py reads.
#pragma once

#include <string>

#include "trace/recorder.h"

namespace jaxcoll::trace {

// Every later release must open a record. Raise this for any change but a new field.
inline constexpr int kFormatVersion = 1;

// Who writes the record.
struct Author {
  std::string job;  // Equal on all ranks of one run, and in no other.
  int rank = 0, size = 1;
  std::string host;
  std::string clock;  // Equal where CLOCK_MONOTONIC_RAW is.
};

struct PlatformSnapshot {
  const char* platform;
  Snapshot snapshot;
};

std::string Format(const Author& author, std::string_view cause,
                   std::span<const PlatformSnapshot> platforms);

}  // namespace jaxcoll::trace
