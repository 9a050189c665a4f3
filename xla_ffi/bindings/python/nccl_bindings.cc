#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/bindings.h"
#include "bindings/xla/handlers.h"
#include "codec/describe.h"
#include "gpu/nccl/engine.h"
#include "gpu/nccl/self_test.h"
#include "gpu/runtime/kernel_cache.h"

namespace jaxcoll {
namespace {

namespace nb = nanobind;

void CloseNccl() {
  if (const std::shared_ptr<NcclEngine> engine = GetNcclEngine()) engine->Close();
  SetNcclEngine(nullptr);
}

void StartNccl(int rank, std::vector<std::string> hosts,
               const std::vector<std::pair<int, int>>& racks_and_hosts,
               const std::vector<int>& ordinals, const std::string& cache_directory, double timeout,
               bool programs_wait, std::shared_ptr<fault::Monitor> monitor) {
  CloseNccl();  // The previous world's, if that could not tell when the other ranks had stopped.
  const nccl::Api* api;
  ThrowIfFailed(nccl::LoadApi(&api));  // Before the kernels take seconds to compile.
  NcclEngine::Options options{.job = {rank, std::move(hosts), timeout},
                              .monitor = std::move(monitor),
                              .programs_wait = programs_wait};
  for (const auto& [rack, host] : racks_and_hosts) options.locations.push_back({rack, host});
  ThrowIfFailed(cuda::Gpu::Open(ordinals, &options.gpus, cache_directory));
  std::shared_ptr<NcclEngine> engine;
  ThrowIfFailed(NcclEngine::Start(std::move(options), &engine));
  SetNcclEngine(engine);
  CudaRegistry().Start(std::move(engine), rank);
}

void CheckNccl() {
  if (const std::shared_ptr<NcclEngine> engine = GetNcclEngine()) ThrowIfFailed(engine->Check());
}

void TestNccl(const std::vector<std::pair<int, int>>& members, double start_timeout) {
  std::vector<Participant> everyone;
  for (const auto& [process, device] : members) everyone.push_back({process, device});
  const std::shared_ptr<NcclEngine> engine = GetNcclEngine();
  // The first call also pays for NCCL's start.
  engine->watchdog().timeout_seconds =
      std::max(start_timeout, engine->options().job.timeout_seconds);
  const Status status = RunNcclSelfTest(CudaRegistry(), engine->options().gpus, everyone);
  engine->watchdog().timeout_seconds = 0;
  ThrowIfFailed(engine->Check());  // First: a failed call also gives wrong values.
  ThrowIfFailed(status);
}

void ConnectNccl(const std::vector<int>& ranks, double start_timeout) {
  const std::shared_ptr<NcclEngine> engine = GetNcclEngine();
  engine->watchdog().timeout_seconds = start_timeout;
  const Status status = engine->messenger().Connect(ranks);
  engine->watchdog().timeout_seconds = 0;
  ThrowIfFailed(status);
}

void SplitNccl(const std::vector<int>& parent_ranks, const std::vector<int>& child_ranks) {
  const std::shared_ptr<NcclEngine> engine = GetNcclEngine();
  if (engine == nullptr) return;
  const auto group_of = [&](const std::vector<int>& ranks, std::vector<Participant>& members) {
    for (const int rank : ranks) members.push_back({rank, nccl::kProcessGpu});
    const int self = std::ranges::find(ranks, engine->options().job.rank) - ranks.begin();
    return Group{members, self};
  };
  std::vector<Participant> parent, child;
  ThrowIfFailed(engine->Split(group_of(parent_ranks, parent), group_of(child_ranks, child)));
}

void StopNccl() {
  CudaRegistry().Stop();
  const std::shared_ptr<NcclEngine> engine = GetNcclEngine();
  if (engine && !engine->has_reported()) ThrowIfFailed(engine->Check());
}

// Each leaf is its dtype, the bytes of one block, and its encoding's format, block and row.
u64 ScratchBytes(int kind, int op, int members, bool is_root,
                 const std::vector<std::array<u64, 5>>& leaves) {
  CallBuilder builder;
  builder.Start(static_cast<Kind>(kind), static_cast<Op>(op), 0, "");
  builder.Route(std::vector<i32>(members));
  for (const bool encoded : {false, true}) {
    for (const auto& [dtype, bytes, format, block, row] : leaves) {
      if ((format != 0) != encoded) continue;
      Leaf leaf{static_cast<DType>(dtype), {}, nullptr, nullptr, bytes, 0};
      leaf.encoding = codec::EncodingOf(format);
      leaf.encoding.block = block;
      leaf.encoding.row = row;
      builder.Add(leaf);
    }
  }
  return nccl::ScratchBytes(builder.Finish(), members, is_root ? 0 : 1);
}

// Takes the leaves' sizes.
u64 MessageScratchBytes(const std::vector<u64>& sent, const std::vector<u64>& received) {
  std::vector<Bytes> leaves;
  for (const auto* sizes : {&sent, &received}) {
    for (const u64 bytes : *sizes) leaves.emplace_back(static_cast<std::byte*>(nullptr), bytes);
  }
  MessageCall call;
  call.sent.leaves = std::span(leaves).first(sent.size());
  call.received.leaves = std::span(leaves).subspan(sent.size());
  nccl::MessageSchedule schedule;
  schedule.Plan(call, /*dest=*/0, /*source=*/1, {});
  return schedule.scratch_bytes;
}

std::vector<std::string> IdentifyGpus() {
  std::vector<std::string> identities;
  ThrowIfFailed(cuda::Gpu::Identify(&identities));
  return identities;
}

// Its version and its file.
std::pair<std::string, std::string> FindNvrtc(int architecture) {
  cuda::Compiler compiler(architecture);
  ThrowIfFailed(compiler.Load());
  return {compiler.nvrtc().version(), compiler.nvrtc().path};
}

// Gives each kernel's log, the cache's folder, and why they could not be stored there, if so.
auto CompileKernels(int architecture, const std::string& cache_directory) {
  cuda::Compiler compiler(architecture);
  cuda::Binaries binaries;
  ThrowIfFailed(compiler.Load());
  ThrowIfFailed(compiler.Compile(&binaries));
  cuda::KernelCache cache(cache_directory, compiler);
  cache.Store(binaries);
  std::map<std::string, std::string> logs;
  for (size_t i = 0; i < binaries.size(); ++i) logs[cuda::kKernelNames[i]] = binaries[i].log;
  return std::tuple(logs, cache.folder(), cache.problem());
}

}  // namespace

void BindNccl(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  module.def("cuda_handler", [] { return nb::capsule(CudaHandler()); });
  module.def("cuda_message_handler", [] { return nb::capsule(CudaMessageHandler()); });
  module.def("wait_handler", [] { return nb::capsule(WaitHandler()); });
  module.def("idle_handler", [] { return nb::capsule(IdleHandler()); });
  module.def("nccl_scratch_bytes", ScratchBytes);
  module.def("nccl_message_scratch_bytes", MessageScratchBytes);
  module.def("nccl_groups", [] {
    return std::pair(nccl::groups_launched.load(), nccl::seconds_in_groups.load());
  });
  module.def("identify_gpus", IdentifyGpus, WithoutGil());
  module.def("find_nvrtc", FindNvrtc, WithoutGil());
  module.def("compile_kernels", CompileKernels, WithoutGil());
  module.def("start_nccl", StartNccl, WithoutGil());
  module.def("test_nccl", TestNccl, WithoutGil());
  module.def("connect_nccl", ConnectNccl, WithoutGil());
  module.def("split_nccl", SplitNccl, WithoutGil());
  module.def("check_nccl", CheckNccl, WithoutGil());
  module.def("stop_nccl", StopNccl, WithoutGil());
  module.def("close_nccl", CloseNccl, WithoutGil());
}

}  // namespace jaxcoll
