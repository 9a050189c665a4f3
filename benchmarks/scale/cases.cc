#include "cases.h"

#include <cmath>

#include "codec/describe.h"
#include "support/ragged_lengths.h"

namespace jaxcoll {
namespace {

// Short enough that a slice of a sum holds whole blocks.
constexpr u32 kCodecBlock = 32;

Encoding Bfloat16(u64 count) {
  Encoding encoding = codec::EncodingOf(codec::Bf16::kNumber);
  encoding.block = kCodecBlock;
  encoding.row = count;
  return encoding;
}

// Whole numbers, whose sums float32 holds exactly.
float Value(int member, int block, int index) { return member + 3 * block + index % 7; }

// Of the members from 0 up to `count`.
float Total(int count, int block, int index) {
  return count * (count - 1) / 2 + count * Value(0, block, index);
}

}  // namespace

double WireShare() { return Bfloat16(kCodecBlock).WireBytes(kCodecBlock) / (4.0 * kCodecBlock); }

const Scheme* Case::scheme() const {
  const auto found = std::ranges::find_if(Schemes(), [&](const Scheme& each) {
    return each.kind == kind && std::string_view(each.name) == name;
  });
  return found == Schemes().end() ? nullptr : &*found;
}

std::vector<Case> ListCases(int most) {
  using enum Kind;
  constexpr Growth k1 = Growth::kConstant, kLog = Growth::kLogarithmic, kN = Growth::kLinear;
  const u64 line = kCacheLine, sliced = most * line;
  return {
      {kAllreduce, "hierarchical", sliced, k1, kN},
      {kAllreduce, "hierarchical", 2 * sliced, k1, kN, /*compressed=*/true},
      {kAllreduce, "one shot", line, kN, kN},
      {kAllreduce, "ring", sliced, k1, kN},
      {kAllreduce, "tree", line, k1, k1},
      {kAllreduce, "doubling", line, kLog, kLog},
      {kAllreduce, "halving, doubling", sliced, k1, kLog},
      {kAllgather, "hierarchical", line, kN, kN},
      {kAllgather, "direct", line, kN, kN},
      {kAllgather, "ring", line, kN, kN},
      {kAllgather, "tree", line, kN, k1},
      {kAllgather, "doubling", line, kN, kLog},
      {kReduceScatter, "hierarchical", line, kN, kN},
      {kReduceScatter, "ring", line, kN, kN},
      {kBroadcast, "hierarchical", line, kN, kN},
      {kBroadcast, "chain", line, k1, k1},
      {kBroadcast, "tree", line, k1, k1},
      {kReduce, "direct", line, kN, kN},
      {kReduce, "two shots", sliced, k1, kN},
      {kReduce, "chain", line, k1, k1},
      {kReduce, "tree", line, k1, k1},
      {kGather, "", line, kN, kN},
      {kScatter, "", line, kN, kN},
      {kScan, "small", line, kN, kN},
      {kScan, "large", 4096, k1, kLog},
      {kAlltoall, "", line, kN, kN},
      {kPermute, "", line, k1, kLog},
      {kAllgatherRagged, "", line, kN, kN},
      {kAlltoallRagged, "to all", line, kN, kN},
      {kAlltoallRagged, "to one", line, k1, kLog},
  };
}

// The root is member 0, and a permutation and a scan go upwards.
Side::Side(const Case& each, int self, int members)
    : case_(each), self_(self), members_(members), count_(each.block_bytes / sizeof(float)) {
  std::vector<i32> sources(members);
  if (each.kind == Kind::kPermute || each.kind == Kind::kScan) {
    for (int member = 0; member < members; ++member) sources[member] = member - 1;
  }
  const bool is_ragged = Traits(each.kind).ragged, exchanges = each.kind == Kind::kAlltoallRagged;
  const i64 blocks_in = exchanges ? members : BlocksIn(each.kind, sources, self, members);
  const i64 blocks_out = is_ragged ? members : BlocksOut(each.kind, sources, self, members);
  input_.resize(blocks_in * count_);
  output_.resize(blocks_out * count_, NAN);
  float* value = input_.data();
  for (int block = 0; block < blocks_in; ++block) {
    for (int index = 0; index < count_; ++index) *value++ = Value(self, block, index);
  }

  builder_.Start(each.kind, Op::kSum, 0, "");
  if (Traits(each.kind).routed) builder_.Route(sources);
  const i64 shape[] = {blocks_in, count_};
  builder_.Add({.dtype = DType::kF32,
                .shape = shape,
                .input = reinterpret_cast<const std::byte*>(input_.data()),
                .output = reinterpret_cast<std::byte*>(output_.data()),
                .bytes = each.block_bytes * (exchanges ? members : 1),
                .offset = 0,
                .encoding = each.compressed ? Bfloat16(count_) : Encoding{}});
  call_ = &builder_.Finish();
  if (!is_ragged) return;
  const auto rows = [&](int from, int to) {
    return !IsSparse() || to == (from + members / 2) % members;
  };
  call_->lengths = lengths_ = MakeLengths(each.kind, self, members, rows, /*total=*/members);
  call_->input_rows = blocks_in;
  call_->output_rows = blocks_out;
}

float Side::Expected(int block, int index) const {
  const KindTraits& traits = Traits(case_.kind);
  const int own = traits.block_per_member_in || case_.kind == Kind::kAlltoallRagged ? self_ : 0;
  if (IsSparse()) return block > 0 ? 0 : Value((self_ + members_ / 2) % members_, 0, index);
  if (traits.reduces) return Total(case_.kind == Kind::kScan ? self_ + 1 : members_, own, index);
  if (case_.kind == Kind::kPermute) return self_ == 0 ? 0 : Value(self_ - 1, 0, index);
  return Value(block, own, index);
}

bool Side::IsRight() const {
  const float tolerance = case_.compressed ? 1.0f / 128 : 0;
  const float* found = output_.data();
  for (int block = 0; found < output_.data() + output_.size(); ++block) {
    for (int index = 0; index < count_; ++index) {
      const float expected = Expected(block, index);
      if (!(std::abs(*found++ - expected) <= tolerance * expected)) return false;
    }
  }
  return true;
}

}  // namespace jaxcoll
