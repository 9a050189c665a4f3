#include "bindings/xla/current_engine.h"
#include "bindings/xla/decode_message.h"
#include "bindings/xla/handlers.h"
#include "gpu/nccl/engine.h"
#include "gpu/nccl/execute.h"
#include "gpu/nccl/lengths.h"

namespace jaxcoll {
namespace {

// By the stream's context, which holds however XLA numbers the devices that it has been given.
Status FindDevice(const NcclEngine* engine, cuda::Stream stream, int* device) {
  if (engine == nullptr) {
    return Status::Error(
        "a compiled program made a collective call while the nccl engine was not running. Call "
        "jaxcoll.init() first, and wait for all results before shutdown().");
  }
  const std::vector<cuda::Gpu*>& gpus = engine->options().gpus;
  for (*device = 0; *device < std::ssize(gpus); ++*device) {
    if (gpus[*device]->Owns(stream)) return {};
  }
  return Status::Error(
      "XLA ran a collective call outside the primary context of this process's GPUs. Set "
      "JAXCOLL_ENGINE=xla to use JAX's own collectives.");
}

using nccl::kProcessGpu;

Status CheckProcessGpu(int device) {
  if (device == kProcessGpu) return {};
  return Status::Error("a call with no axis_name ran on GPU " + std::to_string(device) +
                       " of rank " + std::to_string(CudaRegistry().rank()) +
                       ". Put its arguments on jax.local_devices()[0], or pass axis_name "
                       "inside jax.shard_map.");
}

// A call's last result.
std::span<std::byte> FindScratch(ffi::RemainingRets results) {
  auto scratch = results.get<ffi::Buffer<ffi::U8>>(results.size() - 1);
  if (!scratch.has_value()) return {};
  return {static_cast<std::byte*>((*scratch)->untyped_data()), (*scratch)->size_bytes()};
}

Status Serve(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
             const Attributes& attributes) {
  Registry& registry = CudaRegistry();
  JAXCOLL_TRY(registry.EnsureStarted());
  const std::shared_ptr<NcclEngine> engine = GetNcclEngine();
  int device = 0;
  JAXCOLL_TRY(FindDevice(engine.get(), stream, &device));
  Group group;
  JAXCOLL_TRY(FindGroup(attributes, {registry.rank(), device}, kProcessGpu, &group));

  thread_local CallBuilder builder;  // The call is on the stream by the time that we return.
  Call* call;
  JAXCOLL_TRY(DecodeCall(attributes, group, operands, results, builder, &call));
  call->stream = stream;
  call->scratch = FindScratch(results);
  thread_local std::vector<i32> lengths;
  if (Traits(call->kind).ragged) {
    JAXCOLL_TRY(nccl::FetchLengths(*engine, device, group, *call, &lengths));
  }
  if (group.members.size() == 1) return nccl::ExecuteAlone(*engine->options().gpus[device], *call);

  if (group.mesh_size == 0) JAXCOLL_TRY(CheckProcessGpu(device));
  DeviceContext* context;
  JAXCOLL_TRY(registry.AcquireContext(group, &context));
  return context->Run(*call);
}

ffi::Error HandleOnStream(cuda::Stream stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results, Attributes attributes) {
  return ToError(Serve(stream, operands, results, attributes));
}

// It does not claim kCmdBufferCompatible: a replayed CUDA graph would repeat one sequence number.
XLA_FFI_DEFINE_HANDLER(kCudaHandler, HandleOnStream,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cuda::Stream>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs<Attributes>());

// The envelope is both an attribute, for its peers, and an operand, for its tags.
Status ServeMessage(cuda::Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    const MessageAttributes& attributes) {
  Registry& registry = CudaRegistry();
  JAXCOLL_TRY(registry.EnsureStarted());
  const std::shared_ptr<NcclEngine> engine = GetNcclEngine();
  int device = 0;
  JAXCOLL_TRY(FindDevice(engine.get(), stream, &device));
  JAXCOLL_TRY(CheckProcessGpu(device));
  if (attributes.envelope.size() == 0) return Malformed();

  thread_local MessageDecoder decoder;
  JAXCOLL_TRY(decoder.Decode(attributes, {registry.rank(), device}, operands, results));
  const MessageCall& call = decoder.call();
  auto envelope = operands.get<ffi::Buffer<ffi::S32>>(call.sent.leaves.size());
  if (!envelope.has_value() || envelope->element_count() != attributes.envelope.size() ||
      (call.dest == kNoPeer && call.source == kNoPeer)) {
    return Malformed();
  }
  const nccl::MessageMemory memory{nccl::AddressOf(envelope->typed_data() + 2),
                                   FindScratch(results)};
  return engine->messenger().Run(decoder.group(), call, memory, stream);
}

ffi::Error HandleMessageOnStream(cuda::Stream stream, ffi::RemainingArgs operands,
                                 ffi::RemainingRets results, MessageAttributes attributes) {
  return ToError(ServeMessage(stream, operands, results, attributes));
}

XLA_FFI_DEFINE_HANDLER(kCudaMessageHandler, HandleMessageOnStream,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cuda::Stream>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs<MessageAttributes>());

ffi::Error Wait(cuda::Stream stream, ffi::RemainingArgs, ffi::RemainingRets) {
  const std::shared_ptr<NcclEngine> engine = GetNcclEngine();
  int device = 0;
  const Status found = FindDevice(engine.get(), stream, &device);
  return ToError(found.ok() ? engine->AwaitCalls(device, stream) : found);
}

XLA_FFI_DEFINE_HANDLER(
    kWaitHandler, Wait,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>().RemainingArgs().RemainingRets());

ffi::Error Idle(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER(kIdleHandler, Idle, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace

void* IdleHandler() { return reinterpret_cast<void*>(kIdleHandler); }

void* CudaHandler() { return reinterpret_cast<void*>(kCudaHandler); }

void* CudaMessageHandler() { return reinterpret_cast<void*>(kCudaMessageHandler); }

void* WaitHandler() { return reinterpret_cast<void*>(kWaitHandler); }

void SetNcclEngine(std::shared_ptr<NcclEngine> engine) {
  CurrentEngine<NcclEngine>::Set(std::move(engine));
}

std::shared_ptr<NcclEngine> GetNcclEngine() { return CurrentEngine<NcclEngine>::Get(); }

}  // namespace jaxcoll
