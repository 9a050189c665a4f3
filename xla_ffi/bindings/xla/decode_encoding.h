// Reads how a leaf is compressed from a custom call.
#pragma once

#include "bindings/xla/decode.h"

namespace jaxcoll {

// Whether the call's leaf number `index` is compressed.
bool IsEncoded(const Attributes& attributes, i32 index);

// Fills in the encoding, residual and feedback of such a leaf. False if the call makes no sense.
bool DecodeEncoding(const Attributes& attributes, i32 index, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, Leaf* leaf);

}  // namespace jaxcoll
