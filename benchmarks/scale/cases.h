// Each algorithm, with how its costs may grow and a call to run it on.
#pragma once

#include <string>
#include <vector>

#include "core/call_builder.h"
#include "cpu/algorithms/schemes.h"

namespace jaxcoll {

// With the number of participants.
enum class Growth { kConstant, kLogarithmic, kLinear };

struct Case {
  Kind kind;
  const char* name;  // Of its scheme, if the kind has several.
  u64 block_bytes;   // The same for any number of participants.
  // Of the busiest participant. A call's buffers are bytes in flight, so they may grow as those do.
  Growth bytes, messages;
  bool compressed = false;

  const Scheme* scheme() const;
};

// `most` is the largest number of participants, which the blocks of a sum must divide among.
std::vector<Case> ListCases(int most);

// One participant's side of a case. Its inputs let it work out its result alone, in linear time.
class Side {
 public:
  Side(const Case& each, int self, int members);

  const Call& call() const { return *call_; }
  bool IsRight() const;

 private:
  // Whether it is a ragged call that sends a row to the opposite member only.
  bool IsSparse() const { return std::string_view(case_.name) == "to one"; }
  float Expected(int block, int index) const;

  const Case& case_;
  const int self_, members_, count_;
  std::vector<float> input_, output_;
  std::vector<i32> lengths_;
  CallBuilder builder_;
  Call* call_;
};

// The bytes on the wire for a byte of a compressed case.
double WireShare();

}  // namespace jaxcoll
