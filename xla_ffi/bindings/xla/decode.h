// Turns an XLA custom call into a Group and a Call, the same way on every platform.
//
// A call's first `leaves` operands and results are the leaves. The next operand of a ragged call is
// its lengths, and the next results are any residuals. Error feedback adds to both: see
// decode_encoding.cc. The rest belong to the platform: tokens and
// indices that only order the call, and scratch memory.
#pragma once

#include <optional>

#include "core/call_builder.h"
#include "core/group.h"
#include "core/status.h"
#include "xla/ffi/api/ffi.h"

namespace jaxcoll {

namespace ffi = ::xla::ffi;

// As `source`, it says that the last operand before the token holds the digest, the source and the
// label, so that one program serves many calls. That operand must be in the host's memory.
inline constexpr i32 kLabelInOperand = -1;

// Written by jaxcoll/_src/backends/attributes.py. Fields without a comment are as in Call.
struct Attributes {
  i32 alone;  // Whether every group has one member, so that the call needs no engine.
  i64 digest;
  ffi::Span<const i64> encodings;        // Empty if all leaves are exact. See decode_encoding.cc.
  std::optional<ffi::Dictionary> group;  // See decode_group.cc.
  i64 group_key;                         // A hash of `group`, which is read only for a new key.
  i32 kind;
  std::string_view label;  // For CallBuilder::Label.
  i32 leaves;
  i32 op;
  std::string_view place;
  i32 site;
  i32 source;                    // A key for FindSourceLine, or kLabelInOperand.
  ffi::Span<const i32> sources;  // For the largest group, and packed: see Unpack.
  i32 tag;
};

// Nothing if they have other names or types, as when another version wrote them.
std::optional<Attributes> DecodeAttributes(const XLA_FFI_Attrs& raw,
                                           ffi::DiagnosticEngine& diagnostic);

// The error for attributes or operands that do not fit together.
Status Malformed();

// Finds the group of `self`, which is running the call. In process mode, each process takes part as
// `process_device`. After a thread's first call on a group, this is one look-up, and the members
// last as long as the thread.
Status FindGroup(const Attributes& attributes, Participant self, i32 process_device, Group* group);

// Expands a list that `_pack` in attributes.py wrote. False if it is damaged.
bool Unpack(ffi::Span<const i32> packed, std::vector<i32>* values);

Status DecodeCall(const Attributes& attributes, const Group& group, ffi::RemainingArgs operands,
                  ffi::RemainingRets results, CallBuilder& builder, Call** call);

ffi::Error ToError(const Status& status);

}  // namespace jaxcoll

template <>
struct xla::ffi::AttrDecoding<jaxcoll::Attributes> {
  using Type = jaxcoll::Attributes;
  static std::optional<Type> Decode(XLA_FFI_AttrType, void* raw, DiagnosticEngine& diagnostic) {
    return jaxcoll::DecodeAttributes(*static_cast<const XLA_FFI_Attrs*>(raw), diagnostic);
  }
};
