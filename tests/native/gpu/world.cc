#include "world.h"

#include <gtest/gtest.h>

#include <thread>

#include "doubles.h"
#include "gpu/nccl/execute.h"
#include "support/ragged_lengths.h"

namespace jaxcoll::testing {

Side::Side(const CallSpec& spec, int members, int self) {
  const bool is_ragged = Traits(spec.kind).ragged;
  const i64 rows = is_ragged ? std::max(1, std::ranges::max(spec.rows_sent)) * members : 0;
  const u64 blocks_in = is_ragged ? rows : BlocksIn(spec.kind, spec.sources, self, members);
  const u64 blocks_out = is_ragged ? rows : BlocksOut(spec.kind, spec.sources, self, members);
  builder_.Start(spec.kind, spec.op, 0, "on axis 'data'");
  builder_.Route(spec.sources);
  for (const LeafSpec& leaf : spec.leaves) {
    const u64 bytes = leaf.count * SizeOf(leaf.dtype);
    // A complex number is aligned only as its parts are.
    const u64 unit = SizeOf(leaf.dtype) / (leaf.dtype >= DType::kC64 ? 2 : 1);
    inputs.emplace_back(bytes * blocks_in, leaf.misalignment * unit);
    outputs.emplace_back(bytes * blocks_out,
                         leaf.misalignment ? (leaf.misalignment + 1) * unit : 0);
    residuals.emplace_back(leaf.residual ? leaf.count * 4 : 0, leaf.misalignment * 4);
    const i64 shape[] = {rows, leaf.count};
    builder_.Add({.dtype = leaf.dtype,
                  .shape = std::span(shape).last(is_ragged ? 2 : 1),
                  .input = blocks_in ? inputs.back().bytes().data() : nullptr,
                  .output = blocks_out ? outputs.back().bytes().data() : nullptr,
                  .bytes = is_ragged ? rows * bytes : bytes,
                  .offset = 0,
                  .encoding = leaf.encoding,
                  .residual = leaf.residual
                                  ? reinterpret_cast<float*>(residuals.back().bytes().data())
                                  : nullptr});
  }
  call_ = &builder_.Finish();
  // As in lowering, which knows only whether this member is the root.
  const bool is_rooted = Traits(spec.kind).only_root_in || Traits(spec.kind).only_root_out;
  scratch_.assign(nccl::ScratchBytes(*call_, members, is_rooted ? self : 0), std::byte{0xee});
  call_->scratch = scratch_;
  if (is_ragged) {
    const auto sent = [&](int from, int to) { return spec.rows_sent[from * members + to]; };
    call_->lengths = lengths_ = MakeLengths(spec.kind, self, members, sent);
    call_->input_rows = call_->output_rows = rows;
  }
  nccl::Schedule own{static_cast<u32>(members), static_cast<u32>(self)};
  own.Plan(*call_);
  EXPECT_LE(own.scratch_bytes, scratch_.size()) << "Any member's size must do.";
}

void InParallel(int count, const std::function<void(int)>& function) {
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(function, index);
}

World::World(int ranks, int gpus_each, double timeout, bool one_host) {
  std::vector<std::string> hosts;
  std::vector<Location> locations;
  for (int rank = 0; rank < ranks; ++rank) {
    locations.push_back({0, one_host ? 0 : rank});
    hosts.push_back("node-" + std::to_string(locations.back().host));
  }
  monitors_.emplace(Job{0, hosts, timeout}, ranks).Serve();
  for (int rank = 0; rank < ranks; ++rank) {
    std::vector<int> ordinals;
    for (int device = 0; device < gpus_each; ++device) {
      ordinals.push_back(size());
      streams_.push_back(doubles::NewStream(size()));
      everyone.push_back({rank, device});
    }
    NcclEngine::Options options{{rank, hosts, timeout}, locations, {}, monitors_->Connect(rank)};
    EXPECT_TRUE(cuda::Gpu::Open(ordinals, &options.gpus).ok());
    Rank& each = ranks_.emplace_back(Rank{std::make_unique<Registry>(), nullptr});
    EXPECT_TRUE(NcclEngine::Start(std::move(options), &each.engine).ok());
    each.registry->Start(each.engine, rank);
  }
}

World::~World() {
  InParallel(ranks_.size(), [&](int rank) { registry(rank).Stop(); });
  InParallel(ranks_.size(), [&](int rank) { engine(rank).Close(); });
  for (const cuda::Stream stream : streams_) gpus(0)[0]->driver().cuStreamDestroy_v2(stream);
}

Status World::Enqueue(int member, Side& side, const std::vector<int>& members) {
  const Participant self = everyone[member];
  if (side.call().stream == nullptr) side.call().stream = streams_[member];
  std::vector<Participant> group = members.empty() ? everyone : std::vector<Participant>();
  for (const int each : members) group.push_back(everyone[each]);
  if (group.size() == 1) return nccl::ExecuteAlone(*gpus(self.process)[self.device], side.call());
  DeviceContext* context;
  const int index = std::ranges::find(group, self) - group.begin();
  JAXCOLL_TRY(registry(self.process).AcquireContext({group, index}, &context));
  return context->Run(side.call());
}

Status World::Run(int member, Side& side, const std::vector<int>& members) {
  const auto [rank, device] = everyone[member];
  Status status = Enqueue(member, side, members);
  if (status.ok()) status = engine(rank).AwaitCalls(device, streams_[member]);
  doubles::Synchronize(streams_[member]);
  return status;
}

void World::Leave(int rank) {
  registry(rank).Stop();
  engine(rank).options().monitor->Leave();
}

void World::Kill(int rank) {
  monitors_->Kill(rank);
  engine(rank).watchdog().AbortAll();
}

}  // namespace jaxcoll::testing
