// The formats, their kernels on every instruction set, and the compressed algorithms.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <random>

#include "codec/describe.h"
#include "core/call_builder.h"
#include "cpu/algorithms/algorithms.h"
#include "fault/signature.h"
#include "support/counting_network.h"

namespace jaxcoll {
namespace {

using Floats = std::vector<float>;
using enum Kind;

constexpr u8 kFormats[] = {codec::Bf16::kNumber, codec::Fp16::kNumber, codec::Int8::kNumber,
                           codec::Fp8::kNumber,  codec::Int4::kNumber, codec::Sign::kNumber};

Encoding Make(u8 format, u32 block, u64 row, bool stochastic = false) {
  Encoding encoding = codec::EncodingOf(format);
  encoding.block = block;
  encoding.row = row;
  encoding.stochastic = stochastic;
  return encoding;
}

Floats Gaussian(u64 count, u64 seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

std::byte* AsBytes(Floats& values) { return reinterpret_cast<std::byte*>(values.data()); }

// One block, value by value, as codec/formats.h spells it out.
struct PlainBlock {
  const Encoding& encoding;
  u32 sender;
  RowSpan block;
  float* values;

  template <typename F>
  void Visit() {
    const std::span x(values + block.in_leaf, block.count);
    codec::BlockStats summary{0, 0, static_cast<u32>(x.size())};
    for (float value : x) summary.amax = std::max(summary.amax, codec::Magnitude(value));
    if constexpr (F::kUsesAbsSum) {
      for (float value : x) summary.abs_sum += F::FixedPointAbs(value, summary.amax);
    }
    const float step = F::Step(F::Header(summary));
    u32 index = block.in_row;
    for (float& value : x) {
      const u32 noise = codec::Noise(codec::NoiseKey(encoding.seed, sender), index++, value);
      const u32 code = encoding.stochastic
                           ? F::template Encode<F::kSupportsStochastic>(value, 1 / step, noise)
                           : F::template Encode<false>(value, 1 / step, noise);
      value = F::Decode(code) * step;
    }
  }
};

Floats RoundTrip(const Encoding& encoding, u32 sender, Floats values) {
  for (u64 i = 0; i < values.size() / encoding.row * encoding.BlocksIn(encoding.row); ++i) {
    PlainBlock block{encoding, sender, encoding.Locate(i), values.data()};
    codec::Formats::Visit(encoding.format, block);
  }
  return values;
}

testing::AssertionResult Same(const Floats& found, const Floats& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (found.at(i) == expected[i] || (std::isnan(found[i]) && std::isnan(expected[i]))) continue;
    return testing::AssertionFailure() << found[i] << " at " << i << " is not " << expected[i];
  }
  return testing::AssertionSuccess();
}

TEST(Codec, Fp8HasTheValuesOfE4M3AndRoundsTiesToEven) {
  const auto value = [](u32 code) {
    return std::ldexp(code < 8 ? code : 8 + code % 8, std::max<int>(code / 8, 1) - 10);
  };
  for (u32 code = 0; code < 126; ++code) {
    EXPECT_EQ(codec::Fp8::Decode(code | 0x80), -value(code));
    const float tie = (value(code) + value(code + 1)) / 2;
    EXPECT_EQ(codec::Fp8::Nearest(std::nextafter(tie, 0.0f)), code);
    EXPECT_EQ(codec::Fp8::Nearest(tie), code + code % 2);
    EXPECT_EQ(codec::Fp8::Nearest(-std::nextafter(tie, 999.0f)), (code + 1) | 0x80);
  }
}

// The wire is exactly as long as it should be, so that the sanitizer sees any overrun.
TEST(Codec, EveryInstructionSetGivesTheDefinedValuesForAnyBits) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 360; ++trial) {
    const u64 count = trial % 5 ? 1 + random() % (trial % 2 ? 70 : kLongestRun) : kLongestRun;
    const Encoding encoding = Make(kFormats[trial / 60], 32 << random() % 8, count, random() % 2);
    Floats values = Gaussian(count, trial);
    const int exponent = static_cast<int>(random() % 280) - 152;
    for (float& value : values) {
      value = trial % 7 ? std::ldexp(value, exponent) : BitCast<float>(static_cast<u32>(random()));
    }
    const jaxcoll::Run run{{0, 0, count}, encoding, DType::kF32};
    for (const Kernels* kernels : SupportedKernels()) {
      std::vector<std::byte> wire(encoding.WireBytes(count));
      Floats decoded(count);
      kernels->codec.encode(run, 3, AsBytes(values), wire.data(), nullptr);
      kernels->codec.decode(run, wire.data(), AsBytes(decoded), nullptr);
      ASSERT_TRUE(Same(decoded, RoundTrip(encoding, 3, values)))
          << codec::Describe(encoding, count) << " on " << kernels->instruction_set;
    }
  }
}

// Odd starts keep some stores from bypassing the cache, and every array is exactly long enough.
TEST(Codec, EveryInstructionSetFeedsBackApartAndInPlace) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 48; ++trial) {
    const u64 count = 1 + random() % kLongestRun, start = random() % 16;
    const Encoding encoding = Make(kFormats[trial % 6], 32 << random() % 8, count, false);
    const float scale = 3.0f;
    Floats input = Gaussian(start + count, trial), old = Gaussian(start + count, 99 + trial), sent;
    if (trial % 5 == 0) input.back() = INFINITY;
    for (u64 i = start; i < input.size(); ++i) sent.push_back(input[i] + old[i] * scale);
    const Floats decoded = RoundTrip(encoding, 0, sent);
    Floats kept = old, expected = old;
    for (u64 i = 0; i < count; ++i) {
      kept[start + i] = std::isfinite(decoded[i]) ? (sent[i] - decoded[i]) * (1 / scale) : 0;
      expected[start + i] = decoded[i];
    }

    for (const Kernels* kernels : SupportedKernels()) {
      const bool in_place = random() % 2;
      Floats residual = old, backup(old.size()), output = old;
      std::copy_n(old.begin(), start, backup.begin());
      float overflowed = 0;
      const Feedback feedback{in_place ? residual.data() : old.data(), backup.data(), &scale,
                              &overflowed};
      const jaxcoll::Run run{{start, 0, count}, encoding, DType::kF32, feedback, /*streams=*/true};
      std::vector<std::byte> wire(encoding.WireBytes(count));
      const std::byte* const terms[] = {wire.data(), wire.data()};
      kernels->codec.encode(run, 0, AsBytes(input), wire.data(), residual.data());
      kernels->codec.sum(run, {terms, 0, 2, /*mean=*/true}, AsBytes(output), residual.data());
      kernels->codec.finish_streaming();
      ASSERT_TRUE(Same(output, expected) && Same(residual, kept) && Same(backup, old))
          << codec::Describe(encoding, count) << " on " << kernels->instruction_set;
      ASSERT_EQ(overflowed, trial % 5 == 0);
    }
  }
}

struct LeafPlan {
  i64 count;
  Encoding encoding;
};

// One member's side of a call. The exact leaves hold whole numbers, whose sum has no rounding.
struct Member {
  Member(Kind kind, std::span<const LeafPlan> plans, int self, u64 members) {
    builder.Start(kind, Op::kSum, 0, "");
    for (const LeafPlan& plan : plans) {
      const u64 seed = 100 * inputs.size() + self;
      inputs.push_back(Gaussian(plan.count * (kind == kReduceScatter ? members : 1), seed));
      for (float& x : inputs.back()) x = plan.encoding.format ? x : std::round(9 * x);
      outputs.emplace_back(plan.count * (kind == kAllgather ? members : 1), NAN);
      const bool keeps = kind == kAllreduce && plan.encoding.format != 0;
      residuals.emplace_back(plan.count, keeps ? NAN : 0);
      builder.Add({.dtype = DType::kF32,
                   .shape = {&plan.count, 1},
                   .input = AsBytes(inputs.back()),
                   .output = AsBytes(outputs.back()),
                   .bytes = plan.count * sizeof(float),
                   .offset = 0,
                   .encoding = plan.encoding,
                   .residual = keeps ? residuals.back().data() : nullptr});
    }
    call = &builder.Finish();
  }

  std::deque<Floats> inputs, outputs, residuals;
  CallBuilder builder;
  const Call* call;
};

NetworkReport RunCall(const std::deque<Member>& members, u64 capacity) {
  std::vector<u64> signatures;
  for (const Member& member : members) signatures.push_back(Sign(*member.call, 0, 1));
  return RunOnNetwork(signatures, capacity, [&](Transport& transport) {
    Steps steps(transport, BestKernels());
    return CompressedCollective(steps, *members[transport.rank()].call);
  });
}

std::deque<Member> MakeMembers(Kind kind, std::span<const LeafPlan> plans, int count) {
  std::deque<Member> members;
  for (int self = 0; self < count; ++self) members.emplace_back(kind, plans, self, count);
  return members;
}

Floats Expected(const std::deque<Member>& members, const LeafPlan& plan, size_t leaf, int self) {
  const Kind kind = members[0].call->kind;
  const auto round = [&](u32 sender, Floats values) {
    return plan.encoding.format ? RoundTrip(plan.encoding, sender, values) : values;
  };
  Floats gathered, sum(plan.count);
  for (u32 sender = 0; sender < members.size(); ++sender) {
    auto part = members[sender].inputs[leaf].begin();
    if (kind == kReduceScatter) part += self * plan.count;
    const Floats decoded = round(sender, {part, part + plan.count});
    gathered.insert(gathered.end(), decoded.begin(), decoded.end());
    std::ranges::transform(sum, decoded, sum.begin(), std::plus{});
  }
  if (kind == kAllgather) return gathered;
  return kind == kAllreduce && members.size() > 2 ? round(members.size(), sum) : sum;
}

TEST(CompressedCollective, QuantisesTwiceAtMostWhereverTheWireIsCut) {
  std::mt19937 random(2);
#ifdef __SANITIZE_THREAD__
  constexpr int kTrials = 6;  // Each takes a second there.
#else
  constexpr int kTrials = 60;
#endif
  for (int trial = 0; trial < kTrials; ++trial) {
    const Kind kind = std::array{kAllreduce, kAllgather, kReduceScatter}[trial % 3];
    const int count = std::array{1, 2, 3, 8, 17}[trial % 5];
    std::vector<LeafPlan> plans(random() % 2, {77, {}});
    for (u8 format : kFormats) {
      const i64 row = 1 + random() % (random() % 4 ? 150 : 5000), rows = 1 + random() % 3;
      plans.push_back({rows * row, Make(format, 32 << random() % 2, row, random() % 2)});
    }
    const std::deque<Member> members = MakeMembers(kind, plans, count);
    const NetworkReport report = RunCall(members, count * kCacheLine * (3 + random() % 40));
    ASSERT_EQ(report.errors, std::vector<std::string>(count)) << "trial " << trial;

    for (size_t leaf = 0; leaf < plans.size(); ++leaf) {
      Floats expected;
      for (int self = 0; self < count; ++self) {
        if (self == 0 || kind == kReduceScatter)
          expected = Expected(members, plans[leaf], leaf, self);
        ASSERT_TRUE(Same(members[self].outputs[leaf], expected)) << trial << ", leaf " << leaf;
      }
      for (i64 i = 0; kind == kAllreduce && i < plans[leaf].count; ++i) {
        double lost = -expected[i];
        for (const Member& each : members) lost += each.inputs[leaf][i] - each.residuals[leaf][i];
        ASSERT_NEAR(lost, 0, 1e-5) << trial << ", leaf " << leaf << " at " << i;
      }
    }
  }
}

TEST(CompressedCollective, SendsNothingButTheEncodedBlocks) {
  constexpr u64 kMembers = 5, kWire = 1000 + 8 * 2;
  const LeafPlan plans[] = {{1000, Make(codec::Int8::kNumber, 128, 1000)}};
  const auto sent = [&](Kind kind) {
    return RunCall(MakeMembers(kind, plans, kMembers), 1280).bytes;
  };
  EXPECT_EQ(sent(kAllreduce), 2 * (kMembers - 1) * kWire);
  EXPECT_EQ(sent(kAllgather), kMembers * (kMembers - 1) * kWire);
  EXPECT_EQ(sent(kReduceScatter), kMembers * (kMembers - 1) * kWire);
}

TEST(CompressedCollective, ExplainsABlockThatFitsNoMessage) {
  const LeafPlan plans[] = {{9, Make(codec::Int8::kNumber, 4096, 9)}};
  for (const std::string& error : RunCall(MakeMembers(kReduceScatter, plans, 2), 8192).errors) {
    EXPECT_NE(error.find("smaller block_size"), std::string::npos) << error;
  }
}

TEST(CompressedCollective, EveryDifferenceInEncodingIsAMismatchThatShows) {
  const Encoding usual = Make(codec::Int8::kNumber, 64, 256, true);
  std::vector<Encoding> others = {{}, Make(codec::Fp8::kNumber, 64, 256, true)};
  others.insert(others.end(), 4, usual);
  others[2].block = 128;
  others[3].row = 128;
  others[4].stochastic = false;
  others[5].seed = 1;
  const LeafPlan ours[] = {{256, usual}};
  const Member one(kAllreduce, ours, 0, 2);
  for (const Encoding& other : others) {
    const LeafPlan theirs[] = {{256, other}};
    const Member another(kAllreduce, theirs, 1, 2);
    EXPECT_NE(Sign(*one.call, 0, 1), Sign(*another.call, 0, 1));
    EXPECT_NE(DescribeCall(*one.call, 1), DescribeCall(*another.call, 1));
  }
}

}  // namespace
}  // namespace jaxcoll
