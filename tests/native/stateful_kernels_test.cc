// tests/compression/test_kernels.py compares one instruction set with jax.numpy.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cpu/kernels/low_rank.h"
#include "cpu/kernels/top_k.h"

namespace jaxcoll {
namespace {

std::vector<float> NormalFloats(u64 count, u32 seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

TEST(LowRankKernels, GiveTheSameBitsOnEveryInstructionSet) {
  for (const LowRankShape shape : {LowRankShape{1, 1, 1}, {13, 77, 4}, {8, 64, 3}, {22, 35, 9}}) {
    const auto step = [&](const Kernels& kernels) {
      std::vector<float> values = NormalFloats(shape.rows * shape.columns, 1);
      std::vector<float> residual = NormalFloats(values.size(), 2), left(shape.rows * shape.rank);
      std::vector<float> right = NormalFloats(shape.columns * shape.rank, 3), own(right.size());
      LeftFactor(kernels, shape, values.data(), residual.data(), 3, right.data(), left.data());
      RightFactor(kernels, shape, values.data(), left.data(), own.data());
      ExpandFactors(kernels, shape, values.data(), residual.data(), 3, left.data(), own.data(),
                    right.data());
      return std::vector{values, residual, left, own};
    };
    for (const Kernels* kernels : SupportedKernels()) {
      EXPECT_TRUE(step(*kernels) == step(BestKernels())) << kernels->instruction_set;
    }
  }
}

TEST(TopKKernels, MoveTheLargestToTheResultAndTheRestToTheResidual) {
  for (const auto& [size, kept] : {std::pair(1, 1), {63, 5}, {4097, 1}, {9000, 90}, {2049, 2049}}) {
    std::vector<float> gradient = NormalFloats(size, 1), sent(size), dropped(size), result(size);
    for (float& value : gradient) value = std::round(8 * value);  // Many are equal.
    std::vector<i32> largest(size);
    std::iota(largest.begin(), largest.end(), 0);
    for (const i32 i : largest) dropped[i] = (sent[i] = gradient[i] + 2) / 2;
    std::ranges::stable_sort(largest, std::greater(), [&](i32 i) { return std::abs(sent[i]); });
    largest.resize(kept);
    for (const i32 i : largest) result[i] = sent[i], dropped[i] = 0;

    for (const Kernels* kernels : SupportedKernels()) {
      std::vector<float> values = gradient, residual(size, 1), terms(kept);
      std::vector<i32> indices(kept);
      SelectLargest(*kernels, values, residual.data(), 2, terms.data(), indices);
      indices.insert(indices.end(), {-1, size});  // As a faulty peer might send.
      terms.resize(indices.size(), 1);
      SumSelections(*kernels, values, residual.data(), 2, indices, 0, terms.data(), indices);
      EXPECT_TRUE(values == result && residual == dropped) << kernels->instruction_set << size;
    }
  }
}

}  // namespace
}  // namespace jaxcoll
