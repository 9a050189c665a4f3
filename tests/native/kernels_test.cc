#include "cpu/kernels/kernels.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <random>

#include "core/half.h"
#include "cpu/kernels/outputs.h"
#include "support/exercise.h"

namespace jaxcoll {
namespace {

using enum DType;

constexpr std::byte kUntouched{0xee};

// Starts `offset` bytes into a cache line, and has untouched bytes on both sides.
class Buffer {
 public:
  Buffer(u64 bytes, u64 offset) : memory_(bytes + 4 * kCacheLine, kUntouched), bytes_(bytes) {
    const u64 address = reinterpret_cast<u64>(memory_.data());
    begin_ = RoundUp(address, kCacheLine) - address + kCacheLine + offset;
  }

  std::byte* data() { return memory_.data() + begin_; }

  bool KeptItsMargins() const {
    const auto untouched = [](std::byte each) { return each == kUntouched; };
    return std::all_of(memory_.begin(), memory_.begin() + begin_, untouched) &&
           std::all_of(memory_.begin() + begin_ + bytes_, memory_.end(), untouched);
  }

 private:
  std::vector<std::byte> memory_;
  u64 bytes_, begin_;
};

template <typename T>
T Load(const std::byte* from, u64 index) {
  T value;
  std::memcpy(&value, from + index * sizeof(T), sizeof(T));
  return value;
}

// Which NaN an operation gives is the processor's choice.
template <typename T>
bool Same(T a, T b) {
  return (a != a && b != b) || std::memcmp(&a, &b, sizeof(T)) == 0;
}

template <typename T>
T Apply(Op op, T a, T b) {
  if (op == Op::kMin) return b != b || b < a ? b : a;
  if (op == Op::kMax) return b != b || b > a ? b : a;
  if constexpr (std::is_integral_v<T>) {
    if (IsBitwise(op)) return op == Op::kAnd ? a & b : op == Op::kOr ? a | b : a ^ b;
    return static_cast<T>(op == Op::kProd ? u64(a) * u64(b) : u64(a) + u64(b));
  } else {
    return op == Op::kProd ? a * b : a + b;
  }
}

template <typename T, typename Read>
T Fold(const Reduction& r, Read read) {
  T total = read(r.sources[0]);
  for (int s = 1; s < r.count; ++s) total = Apply<T>(r.op, total, read(r.sources[s]));
  return r.op == Op::kMean ? total / r.addends : total;
}

template <typename T>
bool IsRightPlain(const Reduction& r, u64 i) {
  return Same(Load<T>(r.output, i), Fold<T>(r, [&](auto* from) { return Load<T>(from, i); }));
}

bool IsRightHalf(const Reduction& r, u64 i, float (*widen)(u16), u16 (*narrow)(float)) {
  const auto read = [&](const std::byte* from) { return widen(Load<u16>(from, i)); };
  return Same(read(r.output), widen(narrow(Fold<float>(r, read))));
}

template <typename T>
bool IsRightComplex(const Reduction& r, u64 i) {
  if (r.op != Op::kProd) return IsRightPlain<T>(r, 2 * i) && IsRightPlain<T>(r, 2 * i + 1);
  T real = Load<T>(r.sources[0], 2 * i), imag = Load<T>(r.sources[0], 2 * i + 1);
  for (int s = 1; s < r.count; ++s) {
    const T c = Load<T>(r.sources[s], 2 * i), d = Load<T>(r.sources[s], 2 * i + 1);
    std::tie(real, imag) = std::pair(real * c - imag * d, real * d + imag * c);
  }
  return Same(Load<T>(r.output, 2 * i), real) && Same(Load<T>(r.output, 2 * i + 1), imag);
}

// By DType.
constexpr bool (*kIsRight[])(const Reduction&, u64 index) = {
    IsRightPlain<u8>,
    IsRightPlain<i8>,
    IsRightPlain<u8>,
    IsRightPlain<i16>,
    IsRightPlain<u16>,
    IsRightPlain<i32>,
    IsRightPlain<u32>,
    IsRightPlain<i64>,
    IsRightPlain<u64>,
    [](const Reduction& r, u64 i) { return IsRightHalf(r, i, F16ToFloat, FloatToF16); },
    [](const Reduction& r, u64 i) { return IsRightHalf(r, i, BF16ToFloat, FloatToBF16); },
    IsRightPlain<float>,
    IsRightPlain<double>,
    IsRightComplex<float>,
    IsRightComplex<double>,
};

// Random bits make numbers too far apart to round each other, and special values too rare. So most
// pairs of bytes are the top of a number near 1, or of a zero, a subnormal, an infinity or a NaN.
void Randomize(std::mt19937& random, std::byte* data, u64 bytes) {
  constexpr u16 kSpecial[] = {0, 0, 0, 0x8000, 1, 0x7c00, 0xfc00, 0x7f80, 0xff80, 0x7ff0, 0x7fff};
  for (u64 i = 0; i < bytes; i += 2) {
    const u32 bits = random(), choice = (bits >> 16) % 32;
    u16 pair = choice < 16 ? bits : (bits & 0x80ff) | 0x3f00;
    if (choice < std::size(kSpecial)) pair = kSpecial[choice];
    std::memcpy(data + i, &pair, std::min<u64>(2, bytes - i));
  }
}

// Every instruction set gives the reference's bits, and so they all agree.
void CheckReduction(std::mt19937& random, DType dtype, Op op, u64 length, int count, bool aligned,
                    bool stream) {
  const u64 size = SizeOf(dtype), bytes = length * size;
  const auto offset = [&] { return aligned ? 0 : (1 + random() % 3) * size; };
  std::vector<Buffer> inputs;
  std::vector<const std::byte*> sources;
  for (int s = 0; s < count; ++s) {
    Randomize(random, inputs.emplace_back(bytes, offset()).data(), bytes);
    sources.push_back(inputs.back().data());
  }
  for (const Kernels* kernels : SupportedKernels()) {
    Buffer output(bytes, offset()), copy(bytes, offset());
    const Reduction reduction = {.dtype = dtype,
                                 .op = op,
                                 .sources = sources.data(),
                                 .count = count,
                                 .addends = count == 2 ? 7 : count,
                                 .bytes = bytes,
                                 .output = output.data(),
                                 .copy = count == 2 ? nullptr : copy.data(),
                                 .stream_output = stream,
                                 .stream_copy = stream && count != 2};
    kernels->reduce(reduction);
    u64 right = 0;
    while (right < length && kIsRight[static_cast<int>(dtype)](reduction, right)) ++right;
    ASSERT_TRUE(right == length && output.KeptItsMargins() && copy.KeptItsMargins() &&
                (!reduction.copy || std::memcmp(copy.data(), output.data(), bytes) == 0))
        << kernels->instruction_set << ", dtype " << static_cast<int>(dtype) << ", op "
        << static_cast<int>(op) << ", " << count << " sources, aligned " << aligned << ", stream "
        << stream << ": " << right << " of " << length << " are right";
  }
}

TEST(Kernels, ReduceAsThePlainReferenceDoes) {
  std::mt19937 random(1);
  for (int each = 0; each <= static_cast<int>(kC128); ++each) {
    const DType dtype = static_cast<DType>(each);
    for (const Op op : kOps) {
      if (!IsValid(dtype, op)) continue;
      for (const u64 length : {0, 1, 15, 64, 257, 601}) {
        for (int way = 0; way < 4; ++way) {
          const int count = 1 + random() % 5;
          ASSERT_NO_FATAL_FAILURE(
              CheckReduction(random, dtype, op, length, count, way & 1, way & 2));
        }
      }
    }
  }
}

TEST(Kernels, CopyAtAnyAlignment) {
  std::mt19937 random(2);
  for (const Kernels* kernels : SupportedKernels()) {
    for (const u64 bytes : {0, 1, 63, 64, 65, 4099}) {
      for (const auto& [from_offset, to_offset] : {std::pair(0, 0), {1, 0}, {0, 16}, {5, 63}}) {
        for (const bool stream : {false, true}) {
          Buffer from(bytes, from_offset), to(bytes, to_offset);
          Randomize(random, from.data(), bytes);
          kernels->copy(to.data(), from.data(), bytes, stream);
          ASSERT_TRUE(std::memcmp(to.data(), from.data(), bytes) == 0 && to.KeptItsMargins())
              << kernels->instruction_set << ", " << bytes << " bytes to " << to_offset;
        }
      }
    }
  }
}

Buffer RandomBuffer(std::mt19937& random, u64 bytes, u64 offset) {
  Buffer buffer(bytes, offset);
  Randomize(random, buffer.data(), bytes);
  return buffer;
}

TEST(Kernels, SwapAMessageForItsReply) {
  std::mt19937 random(3);
  for (const Kernels* kernels : SupportedKernels()) {
    for (const u64 bytes : {1, 64, 4099}) {
      for (int way = 0; way < 16; ++way) {
        const u64 offset = way & 1 ? 16 : 0;
        const bool stream = way & 2, copies_also = way & 4, prefetch = way & 8;
        Buffer message = RandomBuffer(random, bytes, 0), output(bytes, offset), also(bytes, offset);
        Buffer reply = RandomBuffer(random, bytes, 3), other = RandomBuffer(random, bytes, 0);
        const std::vector received(message.data(), message.data() + bytes);
        kernels->swap({message.data(), output.data(), reply.data(), bytes, stream,
                       copies_also ? also.data() : nullptr, other.data(), prefetch});
        const auto holds = [&](Buffer& buffer, const std::byte* expected) {
          return std::memcmp(buffer.data(), expected, bytes) == 0 && buffer.KeptItsMargins();
        };
        ASSERT_TRUE(holds(output, received.data()) && holds(message, reply.data()) &&
                    (!copies_also || holds(also, other.data())))
            << kernels->instruction_set << ", " << bytes << " bytes, way " << way;
      }
    }
  }
}

TEST(Kernels, RefillASourceOnlyOnceItIsRead) {
  std::mt19937 random(4);
  for (const Kernels* kernels : SupportedKernels()) {
    for (const DType dtype : {kU8, kBF16, kI64}) {
      const u64 bytes = 601 * SizeOf(dtype);
      Buffer own = RandomBuffer(random, bytes, 0), message = RandomBuffer(random, bytes, 0);
      Buffer reply = RandomBuffer(random, bytes, 0), expected(bytes, 0);
      const std::byte* sources[] = {own.data(), message.data()};
      Reduction reduction = {dtype, Op::kSum, sources, 2, 2, bytes, expected.data()};
      kernels->reduce(reduction);
      reduction.output = own.data();
      reduction.refill = message.data();
      reduction.refill_from = reply.data();
      reduction.prefetch_sources = reduction.prefetch_refill = true;
      kernels->reduce(reduction);
      ASSERT_TRUE(std::memcmp(own.data(), expected.data(), bytes) == 0 &&
                  std::memcmp(message.data(), reply.data(), bytes) == 0 && message.KeptItsMargins())
          << kernels->instruction_set << ", dtype " << static_cast<int>(dtype);
    }
  }
}

// The output of a call in place is its input, whose other pages may be untouched zeros.
TEST(Outputs, KeepTheirContentsWhenHugePagesAreRequested) {
  constexpr u64 kMiB = 1 << 20;
  void* memory =
      mmap(nullptr, 8 * kMiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  auto* output = reinterpret_cast<std::byte*>(RoundUp(u64(memory), 2 * kMiB) + kMiB);
  output[0] = output[3 * kMiB] = std::byte{7};
  RequestHugePages({output, 4 * kMiB});
  EXPECT_TRUE(output[0] == std::byte{7} && output[3 * kMiB] == std::byte{7});
  munmap(memory, 8 * kMiB);
}

TEST(Kernels, ConvertAsTheScalarFunctionsDo) {
  constexpr u64 kCount = 0xffff;
  std::mt19937 random(3);
  std::vector<u16> halves(kCount), narrowed(kCount);
  std::vector<float> floats(kCount), widened(kCount);
  for (u64 i = 0; i < kCount; ++i) {
    halves[i] = i;
    floats[i] = BitCast<float>(u32(i << 16 | random() >> 16));
  }
  for (const Kernels* kernels : SupportedKernels()) {
    for (const auto& [dtype, widen, narrow] :
         {std::tuple(kF16, &F16ToFloat, &FloatToF16), {kBF16, BF16ToFloat, FloatToBF16}}) {
      kernels->widen(dtype, reinterpret_cast<std::byte*>(halves.data()), kCount, widened.data());
      kernels->narrow(dtype, floats.data(), kCount, reinterpret_cast<std::byte*>(narrowed.data()));
      for (u64 i = 0; i < kCount; ++i) {
        ASSERT_TRUE(Same(widened[i], widen(halves[i])) &&
                    Same(widen(narrowed[i]), widen(narrow(floats[i]))))
            << kernels->instruction_set << " at " << i;
      }
    }
  }
}

#if defined(__x86_64__)
TEST(IeeeArithmetic, KeepsSubnormalsOnAThreadThatFlushesThem) {
  const auto keeps_subnormals = [] {
    volatile float tiny = 1e-40f;
    volatile float sum = tiny + tiny;
    return BitCast<u32>(float{sum}) != 0;
  };
  const u32 before = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(before | 0x8040);
  EXPECT_FALSE(keeps_subnormals());
  {
    const IeeeArithmetic arithmetic;
    EXPECT_TRUE(keeps_subnormals());
  }
  EXPECT_FALSE(keeps_subnormals());
  __builtin_ia32_ldmxcsr(before);
}
#endif

}  // namespace
}  // namespace jaxcoll
