#include "support/host.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <barrier>
#include <csignal>
#include <thread>

#include "cpu/shm/engine.h"
#include "support/monitors.h"

namespace jaxcoll {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr bool kFindsRaces = true;
#else
constexpr bool kFindsRaces = false;
#endif

pthread_barrier_t* NewSharedBarrier(int processes) {
  auto* barrier = static_cast<pthread_barrier_t*>(mmap(nullptr, sizeof(pthread_barrier_t),
                                                       PROT_READ | PROT_WRITE,
                                                       MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(barrier, &attributes, processes);
  return barrier;
}

int Reap(pid_t child, int options = 0) {
  int status = -1;
  waitpid(child, &status, options);
  return status;
}

int NewFile() { return memfd_create("jaxcoll-test", MFD_CLOEXEC); }

Job JobOf(const HostSpec& spec, int rank = 0) {
  return {rank, {}, spec.timeout_seconds, spec.algorithms};
}

std::shared_ptr<shm::Segment> Attach(const HostSpec& spec, int rank, int fd) {
  std::vector<shm::HostProcess> processes;
  for (int each = 0; each < spec.processes; ++each) processes.push_back({each, spec.devices});
  std::unique_ptr<shm::Segment> segment;
  const Status status = shm::Segment::Attach(fd, rank, processes, &segment);
  EXPECT_TRUE(status.ok()) << status.message();
  return segment;
}

void RunOnThreads(const HostSpec& spec, const std::function<void(Process&)>& body) {
  const std::shared_ptr<shm::Segment> segment = Attach(spec, 0, NewFile());
  Monitors monitors(JobOf(spec), spec.processes);
  monitors.Serve();
  std::barrier attached(spec.processes);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < spec.processes; ++rank) {
    threads.emplace_back([&, rank] {
      Process process(spec, rank, segment, monitors.Connect(rank));
      attached.arrive_and_wait();
      body(process);
    });
  }
}

void RunInForks(const HostSpec& spec, const std::function<void(Process&)>& body, int victim) {
  const int fd = NewFile();
  pthread_barrier_t* attached = NewSharedBarrier(spec.processes);
  Monitors monitors(JobOf(spec), spec.processes);
  std::vector<pid_t> children;
  std::fflush(nullptr);
  for (int rank = 0; rank < spec.processes; ++rank) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);  // CTest's time limit then ends the children too.
      {
        Process process(spec, rank, Attach(spec, rank, fd), monitors.Connect(rank));
        monitors.CloseUnusedSockets();
        pthread_barrier_wait(attached);
        body(process);
      }
      std::fflush(nullptr);
      _exit(testing::Test::HasFailure());
    }
    children.push_back(child);
  }
  close(fd);
  monitors.Serve();
  monitors.CloseUnusedSockets();

  for (int rank = 0; rank < spec.processes; ++rank) {
    if (rank != victim) {
      EXPECT_EQ(Reap(children[rank]), 0) << "rank " << rank;
    }
  }
  if (victim >= 0) {
    int status = Reap(children[victim], WUNTRACED);
    if (WIFSTOPPED(status) && kill(children[victim], SIGKILL) == 0) status = Reap(children[victim]);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  }
  munmap(attached, sizeof(*attached));
}

}  // namespace

Process::Process(const HostSpec& spec, int rank, std::shared_ptr<shm::Segment> segment,
                 std::shared_ptr<fault::Monitor> monitor)
    : monitor_(std::move(monitor)) {
  for (int each = 0; each < spec.processes; ++each) {
    for (int device = 0; device < spec.devices; ++device) all_devices_.push_back({each, device});
  }
  registry_->Start(std::make_shared<ShmEngine>(JobOf(spec, rank), monitor_, std::move(segment)),
                   rank);
}

Process::~Process() {
  Leave();
  monitor_->Finish();
}

void Process::Leave() const {
  registry_->Stop();
  monitor_->Leave();
}

void Process::OnEachDevice(const std::function<void(int)>& body) const {
  std::vector<std::thread> threads;
  for (size_t self = 0; self < all_devices_.size(); ++self) {
    if (all_devices_[self].process == rank()) threads.emplace_back(body, self);
  }
  for (std::thread& thread : threads) thread.join();
}

Status Process::Run(const Group& group, const Call& call) const {
  DeviceContext* context;
  JAXCOLL_TRY(registry_->AcquireContext(group, &context));
  return context->Run(call);
}

void Process::Check(const Group& group, const CallSpec& spec) const {
  const Exercise exercise(spec, group.self, group.members.size());
  const Status status = Run(group, exercise.call());
  ASSERT_TRUE(status.ok()) << status.message();
  EXPECT_TRUE(exercise.OutputsAreRight());
}

void Process::CheckFails(const Group& group, const CallSpec& spec,
                         std::vector<std::string> parts) const {
  const Status status = Run(group, Exercise(spec, group.self, group.members.size()).call());
  ASSERT_FALSE(status.ok());
  for (const std::string& part : parts) {
    EXPECT_NE(status.message().find(part), std::string::npos) << part << " in " << status.message();
  }
}

void RunOnHost(const HostSpec& spec, const std::function<void(Process&)>& body, int victim) {
  if (spec.processes == 1) {
    Process process(spec, 0, Attach(spec, 0, NewFile()), fault::Monitor::Alone(JobOf(spec)));
    return body(process);
  }
  if (kFindsRaces && victim < 0) return RunOnThreads(spec, body);
  RunInForks(spec, body, victim);
}

}  // namespace jaxcoll
