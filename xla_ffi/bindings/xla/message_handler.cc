#include "bindings/xla/message_handler.h"

#include "bindings/xla/current_engine.h"
#include "bindings/xla/decode_message.h"
#include "bindings/xla/outcome.h"
#include "bindings/xla/warm_up.h"
#include "cpu/messages/engine.h"
#include "runtime/registry.h"
#include "runtime/spare_threads.h"

namespace jaxcoll {
namespace {

// Going to another thread costs a wake-up, a few percent of a call this long.
constexpr u64 kLongMessageBytes = 8 << 20;

struct PendingMessage {
  MessageDecoder decoder;
  MessageEngine::Operation operation;

  Status Begin(MessageEngine& engine) {
    return engine.Begin(decoder.call(), decoder.group(), operation);
  }
};

// XLA computes meanwhile, and then goes on with its loop on the thread that has waited.
ffi::Future FinishInBackground(std::shared_ptr<MessageEngine> engine,
                               std::shared_ptr<PendingMessage> pending, bool has_begun) {
  static SpareThreads& threads = *new SpareThreads;
  ffi::Promise promise;
  ffi::Future future(promise);
  threads.Submit([=, engine = std::move(engine)]() mutable {
    Status status = has_begun ? Status() : pending->Begin(*engine);
    if (status.ok()) status = engine->Finish(pending->operation);
    engine.reset();
    status.ok() ? promise.SetAvailable() : promise.SetError(ToError(status));
  });
  return future;
}

Outcome HandleMessage(ffi::RemainingArgs operands, ffi::RemainingRets results,
                      MessageAttributes attributes) {
  if (warming_up.load(std::memory_order_relaxed)) return RepeatInputs(operands, results, 0);
  JAXCOLL_TRY(CpuRegistry().EnsureStarted());
  std::shared_ptr<MessageEngine> engine = GetMessageEngine();
  if (engine == nullptr) [[unlikely]] {
    return Status::Error(
        "a send or recv ran before jaxcoll.init() or after jaxcoll.shutdown(). Call init() first, "
        "and wait for all results before shutdown().");
  }
  thread_local std::unique_ptr<PendingMessage> pending;
  if (pending == nullptr) pending = std::make_unique<PendingMessage>();
  JAXCOLL_TRY(
      pending->decoder.Decode(attributes, {engine->rank(), kWholeProcess}, operands, results));

  const MessageCall& call = pending->decoder.call();
  const bool is_short = std::max(call.sent.bytes, call.received.bytes) < kLongMessageBytes;
  if (is_short) {
    JAXCOLL_TRY(pending->Begin(*engine));
    if (engine->Spin(pending->operation)) return engine->Finish(pending->operation);
  }
  return FinishInBackground(std::move(engine), std::move(pending), is_short);
}

XLA_FFI_DEFINE_HANDLER(kMessageHandler, HandleMessage,
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<MessageAttributes>());

}  // namespace

void* MessageHandler() { return reinterpret_cast<void*>(kMessageHandler); }

void SetMessageEngine(std::shared_ptr<MessageEngine> engine) {
  CurrentEngine<MessageEngine>::Set(std::move(engine));
}

std::shared_ptr<MessageEngine> GetMessageEngine() { return CurrentEngine<MessageEngine>::Get(); }

}  // namespace jaxcoll
