#include <nanobind/stl/string.h>

#include "bindings/python/bindings.h"
#include "bindings/xla/copy_handler.h"
#include "bindings/xla/fail_handler.h"
#include "bindings/xla/handlers.h"
#include "bindings/xla/kernel_handlers.h"
#include "core/call.h"
#include "core/group.h"
#include "core/source_lines.h"
#include "core/traffic.h"
#include "cpu/kernels/kernels.h"
#include "runtime/sigterm.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  using namespace jaxcoll;
  nb::set_leak_warnings(false);  // Python frees nothing that a daemon thread can still reach.
  module.attr("version") = JAXCOLL_VERSION;
  module.attr("ffi_minor_version") = FfiMinorVersion();
  module.attr("instruction_set") = BestKernels().instruction_set;

  nb::dict kinds;
  for (u32 kind = 0; kind < kKinds; ++kind) kinds[kKindTraits[kind].name] = kind;
  module.attr("kinds") = kinds;

  module.def("fail_handler", [] { return nb::capsule(FailHandler()); });
  module.def("bytes_sent", [] { return bytes_sent.load(); });
  module.def("copy_handler", [] { return nb::capsule(CopyHandler()); });
  module.def("kernel_handlers", [] {
    nb::dict handlers;
    for (const auto& [name, handler] : KernelHandlers()) {
      handlers[name.c_str()] = nb::capsule(handler);
    }
    return handlers;
  });
  module.def("catch_sigterm", CatchSigterm);
  module.def("set_running_job", [](u32 generation, int size) {
    running_job.generation.store(generation);
    running_job.size.store(size);
  });
  module.def("set_warming_up", SetWarmingUp);
  module.def("register_source_line", RegisterSourceLine);
  BindCodecs(module);
  BindEngines(module);
  BindInterrupts(module);
  BindFaults(module);
  BindNccl(module);
  BindCosts(module);
  BindCpu(module);
  BindMessages(module);
  BindTrace(module);
}
