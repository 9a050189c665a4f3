#include "support/exercise.h"

#include <cstring>

#include "core/half.h"
#include "support/ragged_lengths.h"

namespace jaxcoll {
namespace {

using enum DType;

struct Number {
  double real, imag;
};

bool IsComplex(DType dtype) { return dtype == kC64 || dtype == kC128; }

Number Input(const CallSpec& spec, int member, size_t leaf, u64 index) {
  const DType dtype = spec.leaves[leaf].dtype;
  u64 random = ((spec.seed * 1009 + member) * 1013 + leaf) * 1000003 + index + 1;
  for (int round = 0; round < 2; ++round) random = (random ^ random >> 31) * 0x9e3779b97f4a7c15;
  random >>= 32;

  // Mostly the value that changes nothing, or every result would be the other one.
  if (dtype == kBool)
    return {(random % 8 == 0) != (spec.op == Op::kMin || spec.op == Op::kAnd) ? 1.0 : 0.0, 0};
  const bool is_unsigned = dtype == kU8 || dtype == kU16 || dtype == kU32 || dtype == kU64;
  const double sign = !is_unsigned && random % 4 == 0 ? -1 : 1;
  const double imag = IsComplex(dtype) ? 1 + random % 5 : 0;
  if (spec.op != Op::kProd) return {sign * (1 + random / 4 % 127), imag};
  return IsComplex(dtype) ? Number{sign, 2 * sign} : Number{sign * (1 + random / 4 % 2), 0};
}

Number Apply(Op op, Number a, Number b) {
  if (op == Op::kMin) return b.real < a.real ? b : a;
  if (op == Op::kMax) return b.real > a.real ? b : a;
  if (IsBitwise(op)) {
    const i64 x = a.real, y = b.real;
    return {static_cast<double>(op == Op::kAnd ? x & y : op == Op::kOr ? x | y : x ^ y), 0};
  }
  if (op != Op::kProd) return {a.real + b.real, a.imag + b.imag};
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

void Store(DType dtype, Number number, std::byte* to) {
  const auto put = [&](auto... parts) {
    const std::common_type_t<decltype(parts)...> values[] = {parts...};
    std::memcpy(to, values, SizeOf(dtype));
  };
  const float single = number.real;
  if (dtype == kF16) return put(FloatToF16(single));
  if (dtype == kBF16) return put(FloatToBF16(single));
  if (dtype == kF32 || dtype == kC64) return put(single, static_cast<float>(number.imag));
  if (dtype == kF64 || dtype == kC128) return put(number.real, number.imag);
  put(static_cast<i64>(number.real));  // Its low bytes come first, so narrower integers wrap.
}

i32 Source(const CallSpec& spec, int member, int members) {
  if (spec.kind == Kind::kScan) {
    return spec.seed % 2 == 0 ? member - 1 : member + 1 < members ? member + 1 : kNoSource;
  }
  if (spec.kind != Kind::kPermute) return (spec.seed + 1) % members;
  return member == 2 ? kNoSource : (member + spec.seed + 1) % members;
}

constexpr int kMaxRowsSent = 2;

i32 RowsSent(const CallSpec& spec, int from, int to) {
  return (spec.seed + 2 + from + (spec.kind == Kind::kAlltoallRagged ? 2 * to : 0)) %
         (kMaxRowsSent + 1);
}

Number ExpectedOfRagged(const CallSpec& spec, int self, int members, size_t leaf, u64 index) {
  const u64 row = spec.leaves[leaf].count;
  for (int from = 0; from < members; index -= RowsSent(spec, from++, self) * row) {
    if (index >= RowsSent(spec, from, self) * row) continue;
    for (int to = 0; spec.kind == Kind::kAlltoallRagged && to < self; ++to) {
      index += RowsSent(spec, from, to) * row;
    }
    return Input(spec, from, leaf, index);
  }
  return {};
}

Number Expected(const CallSpec& spec, int self, int members, size_t leaf, u64 index) {
  const KindTraits& traits = Traits(spec.kind);
  if (traits.ragged) return ExpectedOfRagged(spec, self, members, leaf, index);
  const u64 count = spec.leaves[leaf].count;
  const u64 in_input = (traits.block_per_member_in ? self * count : 0) + index % count;
  if (traits.routed && !traits.only_root_out) {
    const i32 source = Source(spec, self, members);
    if (!traits.reduces)
      return source == kNoSource ? Number{} : Input(spec, source, leaf, in_input);
    const Number own = Input(spec, self, leaf, index);
    if (source == kNoSource) return own;
    return Apply(spec.op, Expected(spec, source, members, leaf, index), own);
  }
  if (!traits.reduces) return Input(spec, index / count, leaf, in_input);

  Number total = Input(spec, 0, leaf, in_input);
  for (int member = 1; member < members; ++member) {
    total = Apply(spec.op, total, Input(spec, member, leaf, in_input));
  }
  return spec.op == Op::kMean ? Number{total.real / members, total.imag / members} : total;
}

// Python turns a scan's mean into a sum, and widens its half-precision leaves.
CallSpec AsSentByPython(CallSpec spec) {
  if (spec.kind != Kind::kScan) return spec;
  if (spec.op == Op::kMean) spec.op = Op::kSum;
  for (LeafSpec& leaf : spec.leaves) {
    if (leaf.dtype == kF16 || leaf.dtype == kBF16) leaf.dtype = kF32;
  }
  return spec;
}

}  // namespace

bool IsValid(DType dtype, Op op) {
  if (IsBitwise(op)) return dtype < kF16;
  if (op == Op::kMin || op == Op::kMax) return !IsComplex(dtype);
  return op == Op::kMean ? dtype >= kF16 : dtype != kBool;
}

std::vector<LeafSpec> MixedLeaves(Op op) {
  if (IsBitwise(op)) return {{kBool, 9}, {kI32, 0}, {kI16, 601}, {kU8, 1}, {kI64, 7}, {kU32, 33}};
  std::vector<LeafSpec> leaves = {{kBF16, 1}, {kF32, 0}, {kF16, 3}};
  for (int each = 0; each <= static_cast<int>(kC128); ++each) {
    const DType dtype = static_cast<DType>(each);
    if (IsValid(dtype, op)) leaves.push_back({dtype, dtype == kBF16 ? 601 : 5 + 2 * each});
  }
  leaves.push_back({kF16, 7});
  return leaves;
}

Exercise::Exercise(CallSpec spec, int self, int members)
    : spec_(AsSentByPython(std::move(spec))), self_(self), members_(members) {
  const KindTraits& traits = Traits(spec_.kind);
  builder_.Start(spec_.kind, spec_.op, 0, "in a test");
  std::vector<i32> sources(members);
  for (int member = 0; member < members; ++member) sources[member] = Source(spec_, member, members);
  if (traits.routed) builder_.Route(sources);
  i64 input_rows = BlocksIn(spec_.kind, sources, self, members);
  i64 output_rows = BlocksOut(spec_.kind, sources, self, members);
  if (traits.ragged) {
    const int targets = spec_.kind == Kind::kAlltoallRagged ? members : 1;
    input_rows = kMaxRowsSent * targets;
    output_rows = kMaxRowsSent * members;
    lengths_ = MakeLengths(spec_.kind, self, members,
                           [&](int from, int to) { return RowsSent(spec_, from, to); });
  }

  for (size_t leaf = 0; leaf < spec_.leaves.size(); ++leaf) {
    const auto [dtype, count] = spec_.leaves[leaf];
    const i64 shape[] = {input_rows, count};
    const u64 size = SizeOf(dtype), row = count * size;
    std::byte* input = inputs_.emplace_back(input_rows * row).data();
    std::byte* output = outputs_.emplace_back(output_rows * row, std::byte{0xee}).data();
    for (i64 i = 0; i < input_rows * count; ++i) {
      Store(dtype, Input(spec_, self, leaf, i), input + i * size);
    }
    if (spec_.in_place && leaf != 2) input = (outputs_.back() = inputs_.back()).data();
    builder_.Add({dtype, std::span(shape).last(input_rows > 1 && !traits.only_root_in ? 2 : 1),
                  input, output, traits.ragged ? input_rows * row : row, 0});
  }
  call_ = &builder_.Finish();
  if (traits.ragged) {
    call_->lengths = lengths_;
    call_->input_rows = input_rows;
    call_->output_rows = output_rows;
  }
}

testing::AssertionResult Exercise::OutputsAreRight() const {
  for (size_t leaf = 0; leaf < spec_.leaves.size(); ++leaf) {
    const DType dtype = spec_.leaves[leaf].dtype;
    const u64 size = SizeOf(dtype);
    for (u64 i = 0; i < outputs_[leaf].size() / size; ++i) {
      const Number expected = Expected(spec_, self_, members_, leaf, i);
      std::byte bits[16];
      Store(dtype, expected, bits);
      if (std::memcmp(bits, &outputs_[leaf][i * size], size) == 0) continue;
      return testing::AssertionFailure()
             << Traits(spec_.kind).name << " with op " << static_cast<int>(spec_.op)
             << " on member " << self_ << " of " << members_ << ": element " << i << " of leaf "
             << leaf << " is not " << expected.real;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace jaxcoll
