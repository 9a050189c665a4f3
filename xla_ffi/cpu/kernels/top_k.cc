#include "cpu/kernels/top_k.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace jaxcoll {
namespace {

constexpr i32 kBelowAll = -1;
constexpr u64 kMarkedAtOnce = 2048;
constexpr u64 kValuesPerSample = 256;

i32 NthLargest(std::vector<i32>& magnitudes, u64 n) {
  std::ranges::nth_element(magnitudes, magnitudes.begin() + (n - 1), std::greater());
  return magnitudes[n - 1];
}

// From a sample, a magnitude that a few more than `kept` values almost surely exceed.
i32 GuessThreshold(std::span<const float> values, const float* residual, float scale, u64 kept) {
  std::vector<i32> sample(values.size() / kValuesPerSample);
  const double expected = static_cast<double>(kept) / kValuesPerSample;
  const u64 place = static_cast<u64>(expected + 3 * std::sqrt(expected)) + 2;
  if (place > sample.size()) return kBelowAll;
  for (u32 n = 0; n < sample.size(); ++n) {
    // The golden ratio's steps meet every column of a matrix, which a fixed stride would not.
    const u64 i = n * kValuesPerSample + (n * 0x9e3779b9u >> 24);
    sample[n] = MagnitudeBits(values[i] + residual[i] * scale);
  }
  return NthLargest(sample, place) - 1;
}

// The values that may be among the largest, in the order in which they lie.
struct Candidates {
  // Keeps only the largest, and returns the magnitude that a later value must exceed to join them.
  i32 Prune(u64 kept) {
    std::vector<i32> ranked = magnitudes;
    const i32 least = NthLargest(ranked, kept);
    u64 ties = std::count(ranked.begin(), ranked.begin() + kept, least), size = 0;
    for (u64 n = 0; n < magnitudes.size(); ++n) {
      const bool is_tie = magnitudes[n] == least && ties > 0;
      ties -= is_tie;
      indices[size] = indices[n];
      magnitudes[size] = magnitudes[n];
      size += is_tie | (magnitudes[n] > least);
    }
    indices.resize(size);
    magnitudes.resize(size);
    return least;
  }

  std::vector<i32> indices, magnitudes;
};

// Finds fewer than `kept` if the threshold is too high.
Candidates Scan(const Kernels& kernels, std::span<float> values, const float* residual, float scale,
                u64 kept, i32 threshold) {
  Candidates found;
  const u64 room = std::min(3 * kept + kMarkedAtOnce, values.size());
  found.indices.reserve(room);
  found.magnitudes.reserve(room);
  for (u64 first = 0; first < values.size(); first += kMarkedAtOnce) {
    const u64 count = std::min(kMarkedAtOnce, values.size() - first);
    u32 marks[kMarkedAtOnce / 32] = {};
    kernels.top_k.add_and_mark(&values[first], residual ? residual + first : nullptr, scale, count,
                               threshold, marks);
    for (u64 word = 0; word * 32 < count; word += 2) {
      for (u64 bits = marks[word] | u64{marks[word + 1]} << 32; bits != 0; bits &= bits - 1) {
        const u64 i = first + word * 32 + std::countr_zero(bits);
        found.indices.push_back(static_cast<i32>(i));
        found.magnitudes.push_back(MagnitudeBits(values[i]));
      }
    }
    if (found.indices.size() > 3 * kept) threshold = found.Prune(kept);
  }
  return found;
}

}  // namespace

void SelectLargest(const Kernels& kernels, std::span<float> values, const float* residual,
                   float scale, float* largest, std::span<i32> indices) {
  const u64 kept = indices.size();
  const i32 guess = GuessThreshold(values, residual, scale, kept);
  Candidates found = Scan(kernels, values, residual, scale, kept, guess);
  if (found.indices.size() < kept) found = Scan(kernels, values, nullptr, 0, kept, kBelowAll);
  found.Prune(kept);
  for (u64 n = 0; n < kept; ++n) largest[n] = values[indices[n] = found.indices[n]];
}

void SumSelections(const Kernels& kernels, std::span<float> values, float* residual, float scale,
                   std::span<const i32> own, float start, const float* terms,
                   std::span<const i32> indices) {
  if (residual == nullptr) {
    std::ranges::fill(values, start);
  } else {
    kernels.top_k.move_to_residual(values.data(), residual, scale, values.size(), start);
    for (const u32 i : own) {
      if (i < values.size()) residual[i] = 0;
    }
  }
  for (u64 n = 0; n < indices.size(); ++n) {
    if (const u32 i = indices[n]; i < values.size()) values[i] += terms[n];
  }
}

}  // namespace jaxcoll
