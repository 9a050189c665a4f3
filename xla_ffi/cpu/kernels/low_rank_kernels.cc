// PowerSGD's loops. Each reads the gradient once, by rows, while the factors stay in the cache.
#include "cpu/kernels/low_rank.h"

namespace jaxcoll::JAXCOLL_ISA {
namespace {

// Compilers will not vectorise a sum of floats, so these loops name the registers themselves.
#if defined(__AVX512F__)
constexpr u64 kLanes = 16;
#elif defined(__AVX2__)
constexpr u64 kLanes = 8;
#else
constexpr u64 kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));

// `Value` is Floats or float.
template <typename Value>
JAXCOLL_INLINE Value Load(const float* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof(value));
  return value;
}

template <typename Value>
JAXCOLL_INLINE void Store(float* to, Value value) {
  __builtin_memcpy(to, &value, sizeof(value));
}

// A dot product keeps this many partial sums, so that every instruction set adds in one order.
constexpr u64 kPartialSums = 16;
constexpr u64 kRowsAtOnce = 4;

template <bool kAddsResidual>
JAXCOLL_INLINE void MultiplyRow(u64 columns, float* row, const float* residual, float scale,
                                const float* right, float (&products)[kRanksAtOnce]) {
  const auto read = [&]<typename Value>(u64 j) {
    Value x = Load<Value>(row + j);
    if constexpr (kAddsResidual) Store(row + j, x += Load<Value>(residual + j) * scale);
    return x;
  };
  Floats sums[kRanksAtOnce][kPartialSums / kLanes] = {};
  u64 j = 0;
  for (; j + kPartialSums <= columns; j += kPartialSums) {
    for (u64 v = 0; v < kPartialSums / kLanes; ++v) {
      const Floats x = read.template operator()<Floats>(j + v * kLanes);
      for (u64 k = 0; k < kRanksAtOnce; ++k) {
        sums[k][v] += x * Load<Floats>(right + k * columns + j + v * kLanes);
      }
    }
  }
  for (u64 k = 0; k < kRanksAtOnce; ++k) {
    float part[kPartialSums];
    for (u64 v = 0; v < kPartialSums / kLanes; ++v) Store(part + v * kLanes, sums[k][v]);
    for (u64 i = 0; i < 4; ++i) part[i] = (part[i] + part[i + 4]) + (part[i + 8] + part[i + 12]);
    products[k] = (part[0] + part[1]) + (part[2] + part[3]);
  }
  for (; j < columns; ++j) {
    const float x = read.template operator()<float>(j);
    for (u64 k = 0; k < kRanksAtOnce; ++k) products[k] += x * right[k * columns + j];
  }
}

void MultiplyByRight(LowRankShape shape, float* values, const float* residual, float scale,
                     const float* right, float* left) {
  const auto [rows, columns, rank] = shape;
  for (u64 i = 0; i < rows; ++i, values += columns, residual += columns, left += rank) {
    for (u64 first = 0; first < rank; first += kRanksAtOnce) {
      float products[kRanksAtOnce];
      if (first == 0) {
        MultiplyRow<true>(columns, values, residual, scale, right, products);
      } else {
        MultiplyRow<false>(columns, values, residual, scale, right + first * columns, products);
      }
      for (u64 k = 0; k < kRanksAtOnce && first + k < rank; ++k) left[first + k] = products[k];
    }
  }
}

// Adds kRows rows, weighted by the left factor, to the right one. It prefetches as many at `next`,
// since the processor is slow to follow several short streams.
template <u64 kRows>
JAXCOLL_INLINE void AddRows(LowRankShape shape, const float* values, const float* next,
                            const float* left, float* right) {
  const u64 columns = shape.columns, rank = shape.rank;
  for (u64 first = 0; first < rank; first += kRanksAtOnce, right += kRanksAtOnce * columns) {
    float weights[kRanksAtOnce][kRows] = {};
    for (u64 k = 0; k < kRanksAtOnce && first + k < rank; ++k) {
      for (u64 i = 0; i < kRows; ++i) weights[k][i] = left[i * rank + first + k];
    }
    const auto add = [&]<typename Value>(u64 j) {
      Value x[kRows];
      for (u64 i = 0; i < kRows; ++i) {
        __builtin_prefetch(next + i * columns + j);
        x[i] = Load<Value>(values + i * columns + j);
      }
      for (u64 k = 0; k < kRanksAtOnce; ++k) {
        Value sum = x[0] * weights[k][0];
        for (u64 i = 1; i < kRows; ++i) sum += x[i] * weights[k][i];
        Store(right + k * columns + j, Load<Value>(right + k * columns + j) + sum);
      }
    };
    u64 j = 0;
    for (; j + kLanes <= columns; j += kLanes) add.template operator()<Floats>(j);
    for (; j < columns; ++j) add.template operator()<float>(j);
  }
}

void MultiplyByLeft(LowRankShape shape, const float* values, const float* left, float* right) {
  u64 i = 0;
  for (; i + kRowsAtOnce <= shape.rows; i += kRowsAtOnce) {
    const float* rows = values + i * shape.columns;
    const u64 ahead = i + 2 * kRowsAtOnce <= shape.rows ? kRowsAtOnce * shape.columns : 0;
    AddRows<kRowsAtOnce>(shape, rows, rows + ahead, left + i * shape.rank, right);
  }
  for (; i < shape.rows; ++i) {
    const float* row = values + i * shape.columns;
    AddRows<1>(shape, row, row, left + i * shape.rank, right);
  }
}

// Takes kCount of `Value` from row `i` and column `j` on.
template <typename Value, u64 kCount>
JAXCOLL_INLINE void ExpandAt(LowRankShape shape, const Expansion& e, u64 i, u64 j) {
  constexpr u64 kStep = sizeof(Value) / sizeof(float);
  Value high[kCount] = {}, low[kCount] = {}, own[kCount] = {};
  for (u64 k = 0; k < shape.rank; ++k) {
    const u64 l = i * shape.rank + k;
    for (u64 v = 0, r = k * shape.columns + j; v < kCount; ++v, r += kStep) {
      const Value right_high = Load<Value>(e.split_right.high + r);
      high[v] += right_high * e.split_left.high[l];
      low[v] += right_high * e.split_left.low[l] +
                Load<Value>(e.split_right.low + r) * e.split_left.high[l];
      own[v] += Load<Value>(e.own_right + r) * e.left[l];
    }
  }
  for (u64 v = 0; v < kCount; ++v, j += kStep) {
    const u64 at = i * shape.columns + j;
    if (e.residual) Store(e.residual + at, (Load<Value>(e.values + at) - own[v]) / e.scale);
    Store(e.values + at, (high[v] + low[v] * e.low_unit) * e.split_left.unit[i] *
                             Load<Value>(e.split_right.unit + j));
  }
}

void Expand(LowRankShape shape, const Expansion& given) {
  const Expansion expansion = given;  // A copy, which no store can change.
  for (u64 i = 0; i < shape.rows; ++i) {
    u64 j = 0;
    for (; j + 2 * kLanes <= shape.columns; j += 2 * kLanes) {
      ExpandAt<Floats, 2>(shape, expansion, i, j);
    }
    for (; j < shape.columns; ++j) ExpandAt<float, 1>(shape, expansion, i, j);
  }
}

}  // namespace

extern const LowRankKernels kLowRankKernels;
const LowRankKernels kLowRankKernels = {MultiplyByRight, MultiplyByLeft, Expand};

}  // namespace jaxcoll::JAXCOLL_ISA
