#include "bindings/xla/kernel_handlers.h"

#include "bindings/xla/decode.h"
#include "cpu/kernels/low_rank.h"
#include "cpu/kernels/top_k.h"

namespace jaxcoll {
namespace {

using F32Scalar = ffi::BufferR0<ffi::F32>;
// Gradients and residuals come in any shape, since XLA copies what is reshaped for use in place.
using F32Leaf = ffi::Buffer<ffi::F32>;
using F32Vector = ffi::BufferR1<ffi::F32>;
using F32Matrix = ffi::BufferR2<ffi::F32>;
using IndexVector = ffi::BufferR1<ffi::S32>;
using IndexMatrix = ffi::BufferR2<ffi::S32>;
using Flag = ffi::BufferR0<ffi::PRED>;

template <typename Buffer>
auto ElementsOf(const Buffer& buffer) {
  return std::span(buffer.typed_data(), buffer.element_count());
}

template <typename Buffer>
bool IsInPlace(const Buffer& operand, ffi::Result<Buffer>& result) {
  return operand.typed_data() == result->typed_data() &&
         operand.element_count() == result->element_count();
}

// The shape of `values` and its factors, with a rank of 0 if they do not fit each other.
LowRankShape ShapeOf(const F32Leaf& values, const F32Matrix& left, const F32Matrix& right) {
  const u64 rows = left.dimensions()[0], columns = right.dimensions()[0];
  const u64 rank = left.dimensions()[1];
  const bool fit =
      values.element_count() == rows * columns && right.element_count() == columns * rank;
  return {rows, columns, fit ? rank : 0};
}

ffi::Error PowerSgdLeft(F32Leaf gradient, F32Leaf residual, F32Scalar scale, F32Matrix right,
                        ffi::Result<F32Leaf> sent, ffi::Result<F32Matrix> left) {
  const LowRankShape shape = ShapeOf(gradient, *left, right);
  if (shape.rank == 0 || !IsInPlace(gradient, sent) ||
      residual.element_count() != gradient.element_count()) {
    return ToError(Malformed());
  }
  const FlushToZero as_xla_does;
  LeftFactor(BestKernels(), shape, sent->typed_data(), residual.typed_data(), *scale.typed_data(),
             right.typed_data(), left->typed_data());
  return ffi::Error::Success();
}

ffi::Error PowerSgdRight(F32Leaf sent, F32Matrix left, ffi::Result<F32Matrix> right) {
  const LowRankShape shape = ShapeOf(sent, left, *right);
  if (shape.rank == 0) return ToError(Malformed());
  const FlushToZero as_xla_does;
  RightFactor(BestKernels(), shape, sent.typed_data(), left.typed_data(), right->typed_data());
  return ffi::Error::Success();
}

ffi::Error PowerSgdFinish(F32Leaf sent, F32Leaf residual, F32Scalar scale, Flag advance,
                          F32Matrix left, F32Matrix own_right, F32Matrix right,
                          ffi::Result<F32Leaf> result, ffi::Result<F32Leaf> next_residual) {
  const LowRankShape shape = ShapeOf(sent, left, right);
  if (shape.rank == 0 || !IsInPlace(sent, result) || !IsInPlace(residual, next_residual) ||
      residual.element_count() != sent.element_count() ||
      own_right.element_count() != right.element_count()) {
    return ToError(Malformed());
  }
  const FlushToZero as_xla_does;
  ExpandFactors(BestKernels(), shape, result->typed_data(),
                *advance.typed_data() ? next_residual->typed_data() : nullptr, *scale.typed_data(),
                left.typed_data(), own_right.typed_data(), right.typed_data());
  return ffi::Error::Success();
}

ffi::Error TopKSelect(F32Leaf gradient, F32Leaf residual, F32Scalar scale,
                      ffi::Result<F32Leaf> sent, ffi::Result<F32Vector> largest,
                      ffi::Result<IndexVector> indices) {
  const u64 size = gradient.element_count(), kept = indices->element_count();
  if (!IsInPlace(gradient, sent) || residual.element_count() != size || size > u64{1} << 31 ||
      largest->element_count() != kept || kept == 0 || kept > size) {
    return ToError(Malformed());
  }
  const FlushToZero as_xla_does;
  SelectLargest(BestKernels(), ElementsOf(*sent), residual.typed_data(), *scale.typed_data(),
                largest->typed_data(), ElementsOf(*indices));
  return ffi::Error::Success();
}

ffi::Error TopKFinish(F32Leaf sent, F32Leaf residual, F32Scalar scale, Flag advance,
                      IndexVector own, F32Scalar start, F32Matrix terms, IndexMatrix indices,
                      ffi::Result<F32Leaf> result, ffi::Result<F32Leaf> next_residual) {
  if (!IsInPlace(sent, result) || !IsInPlace(residual, next_residual) ||
      residual.element_count() != sent.element_count() ||
      terms.element_count() != indices.element_count()) {
    return ToError(Malformed());
  }
  const FlushToZero as_xla_does;
  SumSelections(BestKernels(), ElementsOf(*result),
                *advance.typed_data() ? next_residual->typed_data() : nullptr, *scale.typed_data(),
                ElementsOf(own), *start.typed_data(), terms.typed_data(), ElementsOf(indices));
  return ffi::Error::Success();
}

}  // namespace

std::map<std::string, void*> KernelHandlers() {
  // XLA derives each binding from the function's parameters.
  XLA_FFI_DEFINE_HANDLER(kPowerSgdLeft, PowerSgdLeft);
  XLA_FFI_DEFINE_HANDLER(kPowerSgdRight, PowerSgdRight);
  XLA_FFI_DEFINE_HANDLER(kPowerSgdFinish, PowerSgdFinish);
  XLA_FFI_DEFINE_HANDLER(kTopKSelect, TopKSelect);
  XLA_FFI_DEFINE_HANDLER(kTopKFinish, TopKFinish);
  return {{"powersgd_left", reinterpret_cast<void*>(kPowerSgdLeft)},
          {"powersgd_right", reinterpret_cast<void*>(kPowerSgdRight)},
          {"powersgd_finish", reinterpret_cast<void*>(kPowerSgdFinish)},
          {"topk_select", reinterpret_cast<void*>(kTopKSelect)},
          {"topk_finish", reinterpret_cast<void*>(kTopKFinish)}};
}

}  // namespace jaxcoll
