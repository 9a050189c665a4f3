#include "bindings/xla/decode_encoding.h"

#include <limits>

#include "codec/describe.h"

namespace jaxcoll {
namespace {

// One leaf's part of Attributes::encodings.
struct Fields {
  i64 format;  // 0 for an exact leaf.
  i64 block;
  i64 row;
  i64 seed;      // -1 to round to nearest.
  i64 residual;  // The index of its result, or -1.
};

const Fields* FindFields(const Attributes& attributes, i32 index) {
  const size_t count = attributes.encodings.size() * sizeof(i64) / sizeof(Fields);
  if (static_cast<size_t>(attributes.leaves) > count) return nullptr;
  return reinterpret_cast<const Fields*>(attributes.encodings.begin()) + index;
}

bool CanCompress(Kind kind, Op op, DType dtype) {
  return (kind == Kind::kAllreduce || kind == Kind::kAllgather || kind == Kind::kReduceScatter ||
          kind == Kind::kAlltoall || kind == Kind::kAlltoallRagged) &&
         (op == Op::kSum || op == Op::kMean) &&
         (dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16);
}

// These two give null unless the array has `count` float32 values.
const float* FindOperand(ffi::RemainingArgs operands, i64 index, u64 count) {
  auto found = operands.get<ffi::Buffer<ffi::F32>>(index);
  return found.has_value() && found->element_count() == count ? found->typed_data() : nullptr;
}

float* FindResult(ffi::RemainingRets results, i64 index, u64 count) {
  auto found = results.get<ffi::Buffer<ffi::F32>>(index);
  return found.has_value() && (*found)->element_count() == count ? (*found)->typed_data() : nullptr;
}

// With error feedback, more numbers follow the leaves' Fields: the index of both the scale among
// the operands and `overflowed` among the results, and for each leaf that of its backup, or -1. A
// carried residual has the same index among the operands as the new one has among the results.
bool DecodeFeedback(const Attributes& attributes, i32 index, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, Leaf* leaf) {
  const auto more = std::span(attributes.encodings.begin(), attributes.encodings.size())
                        .subspan(attributes.leaves * sizeof(Fields) / sizeof(i64));
  if (more.empty()) return true;
  if (std::ssize(more) != 1 + attributes.leaves) return false;

  const u64 count = leaf->bytes / SizeOf(leaf->dtype);
  Feedback& feedback = leaf->feedback;
  feedback.carried = FindOperand(operands, FindFields(attributes, index)->residual, count);
  feedback.scale = FindOperand(operands, more[0], 1);
  feedback.overflowed = FindResult(results, more[0], 1);
  const i64 backup = more[1 + index];
  if (backup >= 0) feedback.backup = FindResult(results, backup, count);
  // A mean of finite gradients never overflows, however large the residuals that were added.
  if (static_cast<Op>(attributes.op) == Op::kMean) {
    leaf->encoding.float16_limit = std::numeric_limits<float>::max();
  }
  return feedback.carried && feedback.scale && feedback.overflowed &&
         (backup < 0 || feedback.backup);
}

}  // namespace

bool IsEncoded(const Attributes& attributes, i32 index) {
  const Fields* fields = FindFields(attributes, index);
  return fields != nullptr && fields->format != 0;
}

bool DecodeEncoding(const Attributes& attributes, i32 index, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, Leaf* leaf) {
  const Fields& fields = *FindFields(attributes, index);
  const Kind kind = static_cast<Kind>(attributes.kind);
  const u64 count = leaf->bytes / SizeOf(leaf->dtype);
  Encoding encoding = codec::EncodingOf(static_cast<u8>(fields.format));
  if (encoding.format != fields.format ||
      !CanCompress(kind, static_cast<Op>(attributes.op), leaf->dtype) ||
      !IsBlockSize(fields.block) || fields.row <= 0 || count % fields.row != 0) {
    return false;
  }
  // A block must not span two of the rows that a ragged call counts.
  if (Traits(kind).ragged &&
      (leaf->shape.empty() || leaf->shape[0] == 0 || count / leaf->shape[0] % fields.row != 0)) {
    return false;
  }
  encoding.stochastic = fields.seed >= 0;
  encoding.seed = encoding.stochastic ? static_cast<u32>(fields.seed) : 0;
  encoding.block = static_cast<u32>(fields.block);
  encoding.row = fields.row;
  leaf->encoding = encoding;
  if (fields.residual < 0) return true;

  // XLA gives an empty array no address.
  leaf->residual = FindResult(results, fields.residual, count);
  return kind == Kind::kAllreduce && (leaf->residual != nullptr || count == 0) &&
         DecodeFeedback(attributes, index, operands, results, leaf);
}

}  // namespace jaxcoll
