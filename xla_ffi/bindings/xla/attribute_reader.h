// XLA's own decoding of a struct searches for each name, which takes a tenth of a short call.
// Attributes come sorted by name, so this takes them in turn.
#pragma once

#include <cstring>
#include <optional>

#include "xla/ffi/api/ffi.h"

namespace jaxcoll {

class AttributeReader {
 public:
  AttributeReader(const XLA_FFI_Attrs& raw, xla::ffi::DiagnosticEngine& diagnostic)
      : raw_(raw), diagnostic_(diagnostic) {}

  bool at_end() const { return next_ == raw_.size; }

  // False if the next attribute has another name or type. Inlined, it compares with a constant.
  template <typename T>
  [[gnu::always_inline]] bool Take(std::string_view name, T* field) {
    using namespace xla::ffi;
    if (at_end()) return false;
    const int64_t i = next_++;
    const XLA_FFI_ByteSpan& given = *raw_.names[i];
    if (given.len != name.size() || std::memcmp(given.ptr, name.data(), name.size()) != 0)
      return false;
    if constexpr (std::is_same_v<T, std::optional<Dictionary>>) {
      *field = AttrDecoding<Dictionary>::Decode(raw_.types[i], raw_.attrs[i], diagnostic_);
      return field->has_value();
    } else {
      const auto value = AttrDecoding<T>::Decode(raw_.types[i], raw_.attrs[i], diagnostic_);
      if (value.has_value()) *field = *value;
      return value.has_value();
    }
  }

 private:
  const XLA_FFI_Attrs& raw_;
  xla::ffi::DiagnosticEngine& diagnostic_;
  int64_t next_ = 0;
};

}  // namespace jaxcoll
