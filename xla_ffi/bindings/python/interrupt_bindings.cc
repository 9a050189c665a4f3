// The native half of jaxcoll/_src/runtime/faults/interrupts.py.
#include <signal.h>
#include <unistd.h>

#include <cerrno>

#include "bindings/python/bindings.h"
#include "fault/interruption.h"
#include "runtime/sigterm.h"

namespace jaxcoll {
namespace {

std::atomic<bool> sigint_is_pending = false;
std::atomic<int> sigint_pipe = -1;
std::atomic<void (*)(int)> python_handler = nullptr;
PyThreadState* main_thread = nullptr;

void OnSigint(int number) {
  const int saved = errno;
  sigint_is_pending = true;
  python_handler.load()(number);
  [[maybe_unused]] const ssize_t written = write(sigint_pipe, "", 1);
  errno = saved;
}

// Called on the main thread, while Python has a handler.
void WatchSigint(int pipe) {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == OnSigint || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN || (action.sa_flags & SA_SIGINFO)) {
    return;
  }
  main_thread = PyThreadState_Get();
  sigint_pipe = pipe;
  python_handler = std::exchange(action.sa_handler, OnSigint);
  sigaction(SIGINT, &action, nullptr);
}

// The interrupted call fails with JAX's error. Python looks at pending signals only at calls and
// loops, so that error would get past `except KeyboardInterrupt` first. A hook that runs as an
// exception is raised can replace it with its own. From Python 3.12 on, interrupts.py sets one
// through sys.monitoring. Before, it takes a trace function, which removes itself.
#if PY_VERSION_HEX < 0x030c0000
int RaiseSignalInstead(PyObject*, PyFrameObject*, int, PyObject*) {
  PyEval_SetTrace(nullptr, nullptr);
  return PyErr_CheckSignals();
}
#endif

void InterruptCallsIfUnanswered() {
  if (!sigint_is_pending) return;
#if PY_VERSION_HEX < 0x030c0000
  if (main_thread->c_tracefunc == nullptr) {  // A debugger keeps its own.
    _PyEval_SetTrace(main_thread, RaiseSignalInstead, nullptr);
  }
#endif
  interrupted = true;
}

}  // namespace

void BindInterrupts(nanobind::module_& module) {
  module.def("forward_sigterm",
             [](uintptr_t handler) { ForwardSigterm(reinterpret_cast<void (*)(int)>(handler)); });
  module.def("watch_sigint", WatchSigint);
  module.def("interrupt_calls_if_unanswered", InterruptCallsIfUnanswered);
  module.def("is_sigint_pending", [] { return sigint_is_pending.load(); });
  module.def("run_signal_handlers", [](nanobind::args) {
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  });
  module.def("is_interrupted", [] { return interrupted.load(); });
  module.def("note_sigint_answered", [] { interrupted = sigint_is_pending = false; });
}

}  // namespace jaxcoll
