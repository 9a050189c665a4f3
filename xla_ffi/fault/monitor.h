// A process's view of the job's health, shared by all of its engines.
//
// Engines report what they see, and never decide who is at fault. The monitor sends that to the
// Server, keeps the deadlines, and holds the verdict once there is one. Its thread is native, so
// heartbeats go on while Python holds the GIL. A call's fast path only reads failed().
#pragma once

#include <atomic>
#include <condition_variable>
#include <limits>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "core/status.h"
#include "fault/server.h"

namespace jaxcoll::fault {

// A call that has waited this long should hold a Monitor::Wait.
inline constexpr double kReportSeconds = 0.25;

class Monitor {
  struct WaitState;

 public:
  // Takes over `socket`, which leads to the Server at `coordinator`, in a job of `size` ranks.
  static std::shared_ptr<Monitor> Connect(Job job, int size, int socket, std::string coordinator);

  // For a job of one process, which has its own Server.
  static std::shared_ptr<Monitor> Alone(Job job);

  // For engines.

  // Whether every call must now fail with Error. After a rank's death this turns true only when a
  // call waits, or a second later: calls whose part that rank had done can still finish.
  bool failed() const { return failed_.load(); }

  // Tells the monitor that a call waits, for as long as it lives. The monitor then sees to the
  // warning, the timeout and Ctrl-C, and the Arbiter to ranks that are gone or make another call.
  class Wait {
   public:
    Wait(Monitor& monitor, Report report, double seconds_so_far);
    Wait(const Wait&) = delete;
    ~Wait();

   private:
    Monitor& monitor_;
    std::list<WaitState>::iterator state_;
  };

  // Does not wait. A verdict follows every symptom but kRefused.
  void Raise(Symptom symptom, Report report, std::string detail = "");

  // A participant that has raised kRefused begins another call.
  void Retry(Participant participant);

  // After failed() or Raise: waits a few seconds at most for the verdict, and gives it as the error
  // of `call`, which is at `source` in the user's program.
  Status Error(const std::string& call, std::string_view source = {});

  // If this process has been stopped, waits until the monitor has read what came meanwhile.
  void CatchUp();

  // Whether the job has not failed, and every rank and the coordinator still send heartbeats.
  bool IsHealthy() const;

  // A communicator that closes says how many calls it has made.
  void CountCalls(u64 group, u64 calls);

  // Where a process keeps how many calls it has begun in a group, in process mode.
  std::shared_ptr<std::atomic<u64>> CounterOf(u64 group);

  // Between these two, the monitor samples `source` while a call waits in process mode.
  void WatchMessages(MessageSource* source);
  void EndMessages(const std::map<int, Tally>& tallies);

  // For the world's store: see store.h. Each wait also ends at a verdict, with nothing.

  // A key is put once in a world.
  void Put(const std::string& key, const std::string& value);
  // Only the first call for a key sends anything.
  std::optional<std::string> Get(const std::string& key, double seconds);

  void Offer(const std::string& key, const std::string& value);
  // On rank 0, once: every rank's offer, by rank.
  std::optional<std::vector<std::string>> TakeOffers(const std::string& key, double seconds);
  // The ranks that have made no offer.
  std::optional<std::set<int>> Absent(const std::string& key, double seconds);

  // For the World.

  const std::string& coordinator() const { return coordinator_; }

  // The verdict, as the error of `call`, if there is one yet.
  std::optional<std::string> FirstFault(const std::string& call) const;

  // The verdict, once, if it is late and no call has raised it.
  std::optional<std::string> TakeLateFault();

  // Makes `text` the verdict, unless there is one.
  void Declare(const std::string& text);

  // Fails this process's calls at once, with `text` unless there is a verdict. It tells nobody.
  void Abort(const std::string& text);

  // Whether this rank is still at work in a job that is not healthy, or that another has finished.
  bool IsAnyoneMissing() const;

  // The program has waited inside JAX for `seconds`, the last `idle_seconds` of them with nothing
  // in this process that could end the wait.
  void ReportBlocked(double seconds, double idle_seconds);

  // Whether the program has a second thread that may make calls, and so may end a cycle of waits.
  // Say so regularly: an answer of no holds only for waits that began before it.
  void NoteThreads(bool has_several);

  // For errors that this process has to word by itself, once the ranks have told each other.
  void SetHosts(std::vector<std::string> hosts);

  // The ranks whose heartbeats have paused, and their names.
  std::pair<std::set<int>, std::string> QuietRanks() const;
  double Silence() const;  // Of the coordinator, in seconds.

  // Says that this rank's engines have stopped, so that no call waits for it in vain.
  void Leave();

  // Says that this rank has finished, or has failed. `how` is as in "exited with status 3".
  void Finish();
  void Fail(const std::string& how);

  // Whether, within `seconds`, there is no rank left to wait for.
  bool WaitForOthers(double seconds);

  // Forgets this world's faults and begins the next, once its engines have stopped.
  void Rejoin(double timeout_seconds);

  // Keeps `monitor` until the process exits, and then calls Fail, or Finish and WaitForOthers. Only
  // C's on_exit sees the status that decides which. A forked child takes no part.
  static void HoldUntilExit(std::shared_ptr<Monitor> monitor);

 private:
  struct WaitState {
    Report report;
    double since;
    std::optional<Symptom> sent = {};
    std::optional<double> warning_asked_at = {};
  };
  // What this process concludes by itself if the coordinator does not answer.
  struct Fallback {
    Report report;
    double since;
  };
  // Everything that Rejoin forgets.
  struct WorldState {
    std::set<u64> announced_groups;
    std::map<u64, u64> calls_by_group;
    std::map<u64, std::shared_ptr<std::atomic<u64>>> counters;
    // What the server has been told.
    std::map<u64, u64> told_calls;
    std::map<int, Tally> told_tallies;
    std::optional<Standing> told_standing;
    // What the store has sent. A value that has been asked for has an entry.
    std::map<std::string, std::optional<std::string>> values;
    std::map<std::string, std::vector<std::string>> offers;
    std::map<std::string, std::set<int>> absent;
    double single_threaded_at = std::numeric_limits<double>::infinity();
    std::set<int> quiet_ranks;
    std::string quiet_names;
    std::optional<Fallback> fallback;
    std::optional<Verdict> verdict;
    double verdict_at = 0;
    std::string own_error;  // The detail of the first kError.
    bool any_finished = false, finished = false, released = false;
    bool error_is_raised = false, verdict_is_shown = false;
  };

  Monitor(Job job, int size, int socket, std::string coordinator);
  ~Monitor();

  // All but the first need the lock.
  void Run();
  void Handle(const Message& message);
  void HandleStore(const std::string& word, FieldReader& fields);
  bool AwaitStore(std::unique_lock<std::mutex>& lock, double seconds,
                  const std::function<bool()>& has_come);
  void Tick(bool was_paused);
  void Advance(WaitState& wait);
  void TellStanding();
  void TellTallies(const std::map<int, Tally>& tallies);
  void Announce(Report& report);
  void Send(Symptom symptom, Report& report);
  std::set<int> GuessCulprits(const Report& report) const;
  void Conclude(Verdict verdict);
  void FailCalls();
  void Release();
  double Now() const { return clock_.seconds(); }

  const int size_;
  const std::string coordinator_;
  const Stopwatch clock_;
  std::atomic<double> polled_at_ = 0;
  alignas(64) std::atomic<bool> failed_ = false;  // Calls read it, so it has its own cache line.

  alignas(64) mutable std::mutex mutex_;
  std::condition_variable changed_;
  Job job_;
  Connection connection_;
  std::list<WaitState> waits_;
  MessageSource* messages_ = nullptr;
  std::set<int> ranks_on_coordinator_host_;
  double heard_at_ = 0, next_heartbeat_ = 0;
  u64 generation_ = 0;
  WorldState world_;
  bool closing_ = false;

  std::unique_ptr<Server> own_server_;
  std::thread server_thread_, thread_;
};

}  // namespace jaxcoll::fault
