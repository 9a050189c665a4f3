#include "bindings/xla/decode.h"

#include <cstring>
#include <optional>

#include "bindings/xla/attribute_reader.h"
#include "bindings/xla/decode_encoding.h"
#include "core/ragged.h"
#include "core/source_lines.h"

namespace jaxcoll {
namespace {

std::optional<DType> ToDType(ffi::DataType type) {
  switch (type) {
    case ffi::PRED:
      return DType::kBool;
    case ffi::S8:
      return DType::kI8;
    case ffi::U8:
      return DType::kU8;
    case ffi::S16:
      return DType::kI16;
    case ffi::U16:
      return DType::kU16;
    case ffi::S32:
      return DType::kI32;
    case ffi::U32:
      return DType::kU32;
    case ffi::S64:
      return DType::kI64;
    case ffi::U64:
      return DType::kU64;
    case ffi::F16:
      return DType::kF16;
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F32:
      return DType::kF32;
    case ffi::F64:
      return DType::kF64;
    case ffi::C64:
      return DType::kC64;
    case ffi::C128:
      return DType::kC128;
    default:
      return std::nullopt;
  }
}

bool DecodeSources(ffi::Span<const i32> packed, i64 members, CallBuilder& builder) {
  thread_local std::vector<i32> unpacked;
  if (!Unpack(packed, &unpacked) || std::ssize(unpacked) < members) return false;
  const std::span<const i32> sources = std::span(unpacked).first(members);
  builder.Route(sources);
  return std::ranges::all_of(sources,
                             [&](i32 source) { return source >= kNoSource && source < members; });
}

bool DecodeRows(const Group& group, ffi::RemainingArgs operands, ffi::RemainingRets results,
                Call* call) {
  const size_t members = group.members.size();
  auto lengths = operands.get<ffi::Buffer<ffi::S32>>(call->leaves.size());
  if (!lengths.has_value() ||
      lengths->dimensions().size() != (call->kind == Kind::kAlltoallRagged ? 3 : 1) ||
      lengths->element_count() != CountLengths(call->kind, members)) {
    return false;
  }
  call->lengths = {lengths->typed_data(), lengths->element_count()};
  for (size_t i = 0; i < call->leaves.size(); ++i) {
    const ffi::Span<const i64> from = operands.get<ffi::AnyBuffer>(i)->dimensions();
    const ffi::Span<const i64> to = (*results.get<ffi::AnyBuffer>(i))->dimensions();
    if (from.size() == 0 || from.size() != to.size()) return false;
    if (i == 0) std::tie(call->input_rows, call->output_rows) = std::pair(from[0], to[0]);
    if (from[0] != call->input_rows || to[0] != call->output_rows ||
        !std::equal(from.begin() + 1, from.end(), to.begin() + 1)) {
      return false;
    }
  }
  return true;
}

bool DecodeLabel(const Attributes& attributes, ffi::RemainingArgs operands, CallBuilder& builder,
                 Call* call) {
  struct {
    i64 digest;
    i32 source;
    u32 label_bytes;
  } header = {attributes.digest, attributes.source, 0};
  std::string_view label = attributes.label;
  if (attributes.source == kLabelInOperand) {
    auto operand = operands.get<ffi::Buffer<ffi::S32>>(operands.size() - 2);
    if (!operand.has_value() || operand->size_bytes() < sizeof(header)) return false;
    const std::string_view bytes(static_cast<const char*>(operand->untyped_data()),
                                 operand->size_bytes());
    std::memcpy(&header, bytes.data(), sizeof(header));
    label = bytes.substr(sizeof(header), header.label_bytes);
  }
  builder.Label(label);
  call->digest = header.digest;
  call->source = FindSourceLine(header.source);
  return true;
}

}  // namespace

Status Malformed() {
  return Status::Error(
      "a compiled program holds a call that this version of jaxcoll cannot read. Compile it "
      "again, and clear JAX's compilation cache if it came from there.");
}

std::optional<Attributes> DecodeAttributes(const XLA_FFI_Attrs& raw,
                                           ffi::DiagnosticEngine& diagnostic) {
  AttributeReader reader(raw, diagnostic);
  const auto take = [&](std::string_view name, auto* field)
                        __attribute__((always_inline)) { return reader.Take(name, field); };
  Attributes to;
  if (take("alone", &to.alone) && take("digest", &to.digest) && take("encodings", &to.encodings) &&
      take("group", &to.group) && take("group_key", &to.group_key) && take("kind", &to.kind) &&
      take("label", &to.label) && take("leaves", &to.leaves) && take("op", &to.op) &&
      take("place", &to.place) && take("site", &to.site) && take("source", &to.source) &&
      take("sources", &to.sources) && take("tag", &to.tag) && reader.at_end()) {
    return to;
  }
  diagnostic.Emit(Malformed().message());
  return std::nullopt;
}

Status DecodeCall(const Attributes& attributes, const Group& group, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, CallBuilder& builder, Call** call) {
  if (static_cast<u32>(attributes.kind) >= kKinds ||
      static_cast<u32>(attributes.op) > static_cast<u32>(Op::kXor)) {
    return Malformed();
  }
  const Kind kind = static_cast<Kind>(attributes.kind);
  const u64 members = group.members.size();
  builder.Start(kind, static_cast<Op>(attributes.op), attributes.tag, attributes.place);
  if (Traits(kind).routed && !DecodeSources(attributes.sources, members, builder)) {
    return Malformed();
  }
  const std::span<const i32> sources = builder.Finish().sources;
  const u64 blocks_in = BlocksIn(kind, sources, group.self, members);
  const u64 blocks_out = BlocksOut(kind, sources, group.self, members);
  // A first pass takes the exact leaves, and a second the encoded ones.
  const i32 passes = attributes.encodings.size() > 0 ? 2 : 1;
  for (i32 turn = 0; turn < passes * attributes.leaves; ++turn) {
    const bool encoded = turn >= attributes.leaves;
    const i32 i = encoded ? turn - attributes.leaves : turn;
    if (passes == 2 && IsEncoded(attributes, i) != encoded) continue;
    auto input = operands.get<ffi::AnyBuffer>(i);
    auto output = results.get<ffi::AnyBuffer>(i);
    if (!input.has_value() || !output.has_value()) return Malformed();
    const std::optional<DType> dtype = ToDType(input->element_type());
    const u64 bytes = blocks_in > 0 ? input->size_bytes() / blocks_in : (*output)->size_bytes();
    if (!dtype || (!Traits(kind).ragged && (*output)->size_bytes() != bytes * blocks_out)) {
      return Malformed();
    }
    const auto shape = Traits(kind).only_root_in ? (*output)->dimensions() : input->dimensions();
    Leaf leaf{.dtype = *dtype,
              .shape = {shape.begin(), shape.size()},
              .input = blocks_in ? static_cast<const std::byte*>(input->untyped_data()) : nullptr,
              .output = blocks_out ? static_cast<std::byte*>((*output)->untyped_data()) : nullptr,
              .bytes = bytes,
              .offset = 0};
    if (encoded && !DecodeEncoding(attributes, i, operands, results, &leaf)) return Malformed();
    builder.Add(leaf);
  }
  *call = &builder.Finish();
  (*call)->site = attributes.site;
  (*call)->generation = running_job.generation.load(std::memory_order_relaxed);
  (*call)->layout = group.layout;
  (*call)->mesh_size = group.mesh_size;
  if (!DecodeLabel(attributes, operands, builder, *call)) return Malformed();
  if (Traits(kind).ragged && !DecodeRows(group, operands, results, *call)) return Malformed();
  return {};
}

ffi::Error ToError(const Status& status) {
  return status.ok() ? ffi::Error::Success() : ffi::Error::Internal(status.message());
}

}  // namespace jaxcoll
