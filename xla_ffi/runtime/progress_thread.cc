#include "runtime/progress_thread.h"

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/portable.h"

namespace jaxcoll {

// From Linux 6.12, a thread with a shorter time slice gets the core as soon as it wakes, though no
// larger share of it. Otherwise the link runs dry while XLA's threads finish theirs.
void ProgressThread::RequestShortSlices() {
  struct {  // The kernel's sched_attr, which older C libraries lack.
    u32 size, policy;
    u64 flags;
    i32 nice;
    u32 priority;
    u64 runtime_nanoseconds, deadline, period;
  } attributes = {};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime_nanoseconds = 100'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace jaxcoll
