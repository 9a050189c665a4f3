// The nccl engine, with its kernels run on the host, must give the bits that the shm engine gives.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <list>
#include <random>
#include <thread>

#include "codec/describe.h"
#include "core/half.h"
#include "core/traffic.h"
#include "cpu/algorithms/alone.h"
#include "cpu/shm/engine.h"
#include "doubles.h"
#include "gpu/nccl/execute.h"
#include "world.h"

namespace jaxcoll::testing {
namespace {

constexpr DType kHalves[] = {DType::kF16, DType::kBF16};

DType PartOf(DType dtype) {
  return dtype == DType::kC64 ? DType::kF32 : dtype == DType::kC128 ? DType::kF64 : dtype;
}

bool IsFloat(DType dtype) { return dtype >= DType::kF16; }

void Put(DType dtype, double value, std::byte* to) {
  const auto put = [&](auto stored) { std::memcpy(to, &stored, sizeof(stored)); };
  if (dtype == DType::kF16) put(FloatToF16(value));
  if (dtype == DType::kBF16) put(FloatToBF16(value));
  if (dtype == DType::kF32) put(static_cast<float>(value));
  if (dtype == DType::kF64) put(value);
}

bool IsNan(DType dtype, const std::byte* from) {
  const auto get = [&](auto stored) {
    std::memcpy(&stored, from, sizeof(stored));
    return stored;
  };
  if (dtype == DType::kF16) return std::isnan(F16ToFloat(get(u16())));
  if (dtype == DType::kBF16) return std::isnan(BF16ToFloat(get(u16())));
  return (dtype == DType::kF32 && std::isnan(get(0.0f))) ||
         (dtype == DType::kF64 && std::isnan(get(0.0)));
}

// NCCL chooses the order of its own sums and products, so those get numbers that leave no rounding.
bool NcclRounds(const CallSpec& spec, const LeafSpec& leaf, bool one_host) {
  if (!Traits(spec.kind).reduces || leaf.encoding.format != 0) return false;
  if (spec.kind == Kind::kScan) return false;
  if (one_host && std::ranges::count(kHalves, leaf.dtype) > 0) return spec.op == Op::kSum;
  if (leaf.dtype >= DType::kC64) return spec.op != Op::kProd;
  return spec.op != Op::kMin && spec.op != Op::kMax;
}

void FillAtRandom(const CallSpec& spec, const LeafSpec& leaf, std::span<std::byte> bytes,
                  bool one_host, std::mt19937& random) {
  const DType part = PartOf(leaf.dtype);
  if (!IsFloat(part) || (!Traits(spec.kind).reduces && leaf.encoding.format == 0)) {
    for (std::byte& byte : bytes) byte = std::byte(random() & (part == DType::kBool ? 1 : 255));
    return;
  }
  constexpr double kScales[] = {1, 1, 1e-3, 3e4, 0, 1e-38, 1e37};
  constexpr double kRare[] = {NAN, INFINITY, -INFINITY, -0.0};
  std::normal_distribution<double> normal;
  double scale = 1;
  for (size_t i = 0; i < bytes.size(); i += SizeOf(part)) {
    if (random() % 200 == 0) scale = kScales[random() % std::size(kScales)];
    double value = random() % 3000 == 0 ? kRare[random() % 4] : scale * normal(random);
    if (NcclRounds(spec, leaf, one_host)) value = static_cast<int>(random() % 15) - 7;
    // Of two zeros, the CPU's min and max keep the first, and NCCL's go by the sign.
    const bool orders = spec.op == Op::kMin || spec.op == Op::kMax;
    if (!one_host && orders && std::abs(value) < 1e-7) value = std::abs(value);
    Put(part, value, &bytes[i]);
  }
}

// Any NaN equals any other: a GPU makes its own.
void ExpectSameBits(DType dtype, Buffer& gpu, Buffer& cpu, const std::string& what) {
  const DType part = PartOf(dtype);
  if (std::ranges::equal(gpu.bytes(), cpu.bytes())) return;
  for (size_t i = 0; i < cpu.bytes().size(); i += SizeOf(part)) {
    const std::byte *ours = &gpu.bytes()[i], *theirs = &cpu.bytes()[i];
    if (std::memcmp(ours, theirs, SizeOf(part)) == 0) continue;
    ASSERT_TRUE(IsNan(part, ours) && IsNan(part, theirs)) << what << " at " << i / SizeOf(part);
  }
}

class AgainstCpu : public ::testing::TestWithParam<int> {
 protected:
  explicit AgainstCpu(bool one_host = true)
      : members_(GetParam()),
        one_host_(one_host),
        world_(members_, 1, 60, one_host),
        on_cpu_(members_) {
    for (int device = 0; device < members_; ++device) cpus_.push_back({0, device});
    EXPECT_TRUE(ShmEngine::Start({}, fault::Monitor::Alone({0, {"host"}, 60}),
                                 memfd_create("test", 0), {{0, members_}}, &cpu_)
                    .ok());
    for (int member = 0; member < members_; ++member) {
      EXPECT_TRUE(cpu_->Connect({cpus_, member}, &on_cpu_[member]).ok());
    }
  }

  // With `round_bytes`, the call is planned with that in place of the engine's own.
  void Compare(const CallSpec& spec, u64 round_bytes = 0) {
    const u32 seed = random_();
    nccl::UniqueId id;
    ASSERT_TRUE(nccl::LoadApi(&api_).ok() && api_->Check(api_->ncclGetUniqueId(&id)).ok());
    InParallel(members_, [&](int member) {
      std::mt19937 random(seed + member);
      Side gpu(spec, members_, member), cpu(spec, members_, member);
      for (size_t i = 0; i < spec.leaves.size(); ++i) {
        FillAtRandom(spec, spec.leaves[i], cpu.inputs[i].bytes(), one_host_, random);
        std::ranges::copy(cpu.inputs[i].bytes(), gpu.inputs[i].bytes().begin());
      }
      ASSERT_TRUE((members_ > 1 ? on_cpu_[member]->Run(cpu.call()) : RunAlone(cpu.call())).ok());
      const Status status = round_bytes == 0 ? world_.Run(member, gpu)
                                             : RunInRounds(member, gpu.call(), id, round_bytes);
      ASSERT_TRUE(status.ok()) << status.message();
      for (size_t i = 0; i < spec.leaves.size(); ++i) {
        const LeafSpec& leaf = spec.leaves[i];
        const std::string what =
            (std::ostringstream() << Traits(spec.kind).name << " op " << int(spec.op) << " member "
                                  << member << " leaf " << i << " dtype " << int(leaf.dtype)
                                  << " format " << int(leaf.encoding.format) << " block "
                                  << leaf.encoding.block)
                .str();
        ExpectSameBits(leaf.dtype, gpu.outputs[i], cpu.outputs[i], what + ": output");
        ExpectSameBits(DType::kF32, gpu.residuals[i], cpu.residuals[i], what + ": residual");
        ExpectSameBits(DType::kU8, gpu.inputs[i], cpu.inputs[i], what + ": input");
      }
    });
  }

  Status RunInRounds(u32 member, Call& call, const nccl::UniqueId& id, u64 round_bytes) {
    const cuda::Gpu& gpu = *world_.gpus(member)[0];
    const cuda::Gpu::Scope scope(gpu);
    nccl::Comm comm(*api_, members_, member);
    const auto await = [&] {
      for (bool ready = false; !ready; std::this_thread::yield()) JAXCOLL_TRY(comm.Poll(&ready));
      return Status();
    };
    JAXCOLL_TRY(comm.Connect(id));
    JAXCOLL_TRY(await());
    const u32 members = members_;
    nccl::Schedule schedule{members, member, !one_host_, round_bytes};
    call.stream = world_.stream(member);
    const Status status =
        nccl::Execute(gpu, call, {members, member, call.op}, schedule, [&](auto transfers) {
          JAXCOLL_TRY(comm.Enqueue(call, transfers));
          return await();
        });
    doubles::Synchronize(call.stream);
    EXPECT_GT(schedule.rounds.size(), 3);
    return status;
  }

  void CompareInRounds() {
    const std::vector leaves{Exact(DType::kBF16, 3),   Exact(DType::kF16, 5001),
                             Exact(DType::kF32, 700),  Exact(DType::kBF16, 2048),
                             Exact(DType::kF64, 1111), Exact(DType::kBF16, 9)};
    for (const Op op : {Op::kMean, Op::kMax}) {
      Compare({Kind::kAllreduce, op, leaves}, 4096);
      Compare({Kind::kReduceScatter, op, leaves}, 4096 * members_);
      Compare({Kind::kReduce, op, leaves, LastIsRoot()}, 4096);
    }
    Compare({Kind::kScan, Op::kSum, {leaves[2], leaves[4], leaves[4]}, Chain(1)}, 4096);
  }

  std::vector<i32> LastIsRoot() const { return std::vector<i32>(members_, members_ - 1); }

  std::vector<i32> Chain(int direction) const {
    std::vector<i32> sources(members_);
    for (int member = 0; member < members_; ++member) {
      sources[member] = member - direction == members_ ? kNoSource : member - direction;
    }
    return sources;
  }

  LeafSpec Exact(DType dtype, i64 count) { return {dtype, count, {}, false, random_() % 4}; }

  // Some of each dtype that the op takes, of odd lengths and at odd places.
  std::vector<LeafSpec> EveryDType(Op op) {
    std::vector<LeafSpec> leaves;
    for (int number = 0; number <= int(DType::kC128); ++number) {
      const DType dtype = DType(number);
      const bool orders = op == Op::kMin || op == Op::kMax;
      if (IsBitwise(op) && IsFloat(dtype)) continue;
      if (op == Op::kMean ? !IsFloat(dtype) : orders && dtype >= DType::kC64) continue;
      for (const u64 most : {1, 40, 6000}) leaves.push_back(Exact(dtype, random_() % most));
    }
    return leaves;
  }

  LeafSpec Encoded(u8 format, u32 block, i64 row, i64 rows, bool residual) {
    constexpr DType kDTypes[] = {DType::kF32, DType::kF32, DType::kF16, DType::kBF16};
    LeafSpec leaf = Exact(kDTypes[random_() % 4], row * rows);
    leaf.encoding = codec::EncodingOf(format);
    leaf.encoding.block = block;
    leaf.encoding.row = row;
    leaf.encoding.stochastic = random_() % 2;
    leaf.encoding.seed = random_();
    leaf.residual = residual;
    return leaf;
  }

  std::vector<i32> Rotation() const {
    std::vector<i32> sources(members_);
    for (int member = 0; member < members_; ++member) sources[member] = (member + 1) % members_;
    return sources;
  }

  const int members_;
  const bool one_host_;
  World world_;
  const nccl::Api* api_;
  std::vector<Participant> cpus_;
  std::shared_ptr<ShmEngine> cpu_;
  std::vector<std::unique_ptr<Communicator>> on_cpu_;
  std::mt19937 random_{static_cast<u32>(GetParam())};
};

TEST_P(AgainstCpu, ReductionsOfEveryDType) {
  for (const Op op : {Op::kSum, Op::kMean, Op::kMin, Op::kMax, Op::kProd}) {
    Compare({Kind::kAllreduce, op, EveryDType(op)});
    Compare({Kind::kReduceScatter, op, EveryDType(op)});
  }
}

TEST_P(AgainstCpu, BitwiseReductionsReduceAndScan) {
  for (const Op op : {Op::kAnd, Op::kOr, Op::kXor}) Compare({Kind::kAllreduce, op, EveryDType(op)});
  Compare({Kind::kReduceScatter, Op::kXor, EveryDType(Op::kXor)});
  for (const Op op : {Op::kSum, Op::kMean, Op::kMax, Op::kXor}) {
    Compare({Kind::kReduce, op, EveryDType(op), LastIsRoot()});
    if (op == Op::kMean) continue;
    std::vector<LeafSpec> leaves = EveryDType(op);
    std::erase_if(leaves, [&](const LeafSpec& leaf) {  // Python widens these.
      return op == Op::kSum && std::ranges::count(kHalves, leaf.dtype) > 0;
    });
    Compare({Kind::kScan, op, leaves, Chain(op == Op::kSum ? -1 : 1)});
  }
}

TEST_P(AgainstCpu, Movements) {
  std::vector<i32> with_gaps(members_, kNoSource);
  if (members_ > 1) with_gaps[0] = members_ - 1;
  if (members_ > 2) with_gaps[1] = 1;
  for (const bool lone : {false, true}) {
    const auto leaves = lone ? std::vector{Exact(DType::kU8, 1001)} : EveryDType(Op::kSum);
    Compare({Kind::kAllgather, Op::kSum, leaves});
    Compare({Kind::kAlltoall, Op::kSum, leaves});
    Compare({Kind::kBroadcast, Op::kSum, leaves, LastIsRoot()});
    Compare({Kind::kGather, Op::kSum, leaves, LastIsRoot()});
    Compare({Kind::kScatter, Op::kSum, leaves, LastIsRoot()});
    Compare({Kind::kPermute, Op::kSum, leaves, Rotation()});
    Compare({Kind::kPermute, Op::kSum, leaves, with_gaps});
  }
}

TEST_P(AgainstCpu, LargeLeavesAmongSmallOnes) {
  // The second divides evenly among the members, and the third does not.
  const std::vector leaves{Exact(DType::kF64, (1 << 17) + 1),
                           Exact(DType::kBF16, 3 << 18),
                           Exact(DType::kF16, (1 << 19) + 3),
                           Exact(DType::kF64, 5),
                           Exact(DType::kF64, 7),
                           Exact(DType::kBF16, 9)};
  Compare({Kind::kAllreduce, Op::kMean, leaves});
  Compare({Kind::kAllgather, Op::kSum, {leaves[0], leaves[3], leaves[5]}});
  if (members_ == 3) Compare({Kind::kReduce, Op::kMean, leaves, LastIsRoot()});
  if (members_ == 2) Compare({Kind::kReduceScatter, Op::kMean, leaves});
}

// Too large for one shot, and fused, so that the cuts between the members' shares fall in leaves.
TEST_P(AgainstCpu, ManyMediumLeaves) {
  std::vector<LeafSpec> leaves;
  for (int i = 0; i < 6; ++i)
    leaves.push_back(Exact(i % 2 ? DType::kF64 : DType::kF32, 40'000 + i));
  Compare({Kind::kAllreduce, Op::kMax, leaves});
  if (members_ == 4) Compare({Kind::kReduce, Op::kMax, leaves, LastIsRoot()});
}

TEST_P(AgainstCpu, MoreLeavesThanAKernelsParameterHolds) {
  std::vector<LeafSpec> leaves;
  for (int i = 0; i < 1300; ++i) leaves.push_back(Exact(i % 9 ? DType::kF32 : DType::kF16, i % 11));
  for (int i = 0; i < 70; ++i) leaves.push_back(Encoded(1 + i % 6, 32, 1 + i, 1, true));
  Compare({Kind::kAllreduce, Op::kMean, leaves});
}

TEST_P(AgainstCpu, NothingToSend) {
  Compare({Kind::kAllreduce, Op::kSum, {Exact(DType::kF32, 0), Exact(DType::kI16, 0)}});
}

// Who sums a block, and so whose residual takes the second rounding, is as on the CPU as long as
// the call fits one of the CPU's messages.
TEST_P(AgainstCpu, EveryCodec) {
  for (u8 format = 1; codec::EncodingOf(format).format != 0; ++format) {
    for (const Kind kind :
         {Kind::kAllreduce, Kind::kAllgather, Kind::kReduceScatter, Kind::kAlltoall}) {
      const bool residual = kind == Kind::kAllreduce;
      std::vector leaves{Exact(DType::kF32, 3), Exact(DType::kF64, 10)};
      for (const u32 block : {32, 64, 128, 256, 512}) {
        leaves.push_back(Encoded(format, block, 1 + random_() % 1500, 1, residual));
      }
      leaves.push_back(Encoded(format, 4096, 4096 + random_() % 600, 1, residual));
      leaves.push_back(Encoded(format, 32, 1 + random_() % 70, 9, residual));  // As under vmap.
      leaves.push_back(Encoded(format, 64, 3, 0, residual));
      if (residual) leaves.push_back(Encoded(format, 32, 9001, 1, false));  // Of several tiles.
      Compare({kind, Traits(kind).reduces && random_() % 2 ? Op::kMean : Op::kSum, leaves});
    }
  }
}

TEST_P(AgainstCpu, RaggedCallsOfWhichOnlyTheRowsInUseTravel) {
  for (const u32 most : {0, 1, 5}) {
    std::vector<i32> rows(members_ * members_);
    for (i32& each : rows) each = random_() % (most + 1);
    std::vector leaves{Exact(DType::kU8, 3), Exact(DType::kF64, 0), Exact(DType::kF32, 1001)};
    Compare({Kind::kAllgatherRagged, Op::kSum, leaves, {}, rows});

    // The shm engine counts too, and the signatures take 16 bytes for each other member.
    u64 crossing = 0;
    for (int i = 0; i < members_ * members_; ++i) crossing += i % (members_ + 1) ? rows[i] : 0;
    const u64 before = bytes_sent;
    Compare({Kind::kAlltoallRagged, Op::kSum, leaves, {}, rows});
    EXPECT_NEAR(bytes_sent - before, 2 * crossing * (3 + 4004), 16 * (members_ - 1));

    leaves.push_back(Encoded(codec::Int8::kNumber, 32, 75, 1, false));
    leaves.push_back(Encoded(codec::Sign::kNumber, 64, 5, 3, false));
    Compare({Kind::kAlltoallRagged, Op::kSum, leaves, {}, rows});
  }
}

TEST_P(AgainstCpu, InSeveralRounds) { CompareInRounds(); }

class AgainstCpuBetweenHosts : public AgainstCpu {
 protected:
  AgainstCpuBetweenHosts() : AgainstCpu(/*one_host=*/false) {}
};

TEST_P(AgainstCpuBetweenHosts, ReductionsOfEveryDTypeWithNoSend) {
  const long sends = DoublesGet("nccl sends");
  for (const Op op : {Op::kSum, Op::kMean, Op::kMin, Op::kMax, Op::kProd}) {
    Compare({Kind::kAllreduce, op, EveryDType(op)});
    if (op != Op::kProd) Compare({Kind::kReduceScatter, op, EveryDType(op)});
    if (op == Op::kMin) Compare({Kind::kReduce, op, EveryDType(op), LastIsRoot()});
  }
  EXPECT_EQ(DoublesGet("nccl sends"), sends);
  Compare({Kind::kReduceScatter, Op::kProd, EveryDType(Op::kProd)});  // Complex ones are sent.
}

TEST_P(AgainstCpuBetweenHosts, InSeveralRounds) { CompareInRounds(); }

INSTANTIATE_TEST_SUITE_P(Ranks, AgainstCpuBetweenHosts, ::testing::Values(2, 3),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Ranks, AgainstCpu, ::testing::Values(1, 2, 3, 4),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace jaxcoll::testing
