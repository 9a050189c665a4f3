// The coordinator's end of the monitors' connections. It passes their reports to the Arbiter and
// its verdict back, follows their heartbeats, keeps the store, and runs the barrier at exit. Each
// event costs at most one message for each rank.
#pragma once

#include <atomic>
#include <deque>

#include "core/stopwatch.h"
#include "fault/arbiter.h"
#include "fault/store.h"

namespace jaxcoll::fault {

class Server {
 public:
  struct Rank {
    int socket;           // Connected to its Monitor. The server takes it over.
    bool remote = false;  // Whether it is on another host.
  };

  // `on_verdict` is called before any rank hears of one.
  Server(Job job, const std::vector<Rank>& ranks,
         std::function<void(const Verdict&)> on_verdict = nullptr);
  ~Server();

  // Returns when no rank needs the server any more, or soon after Stop from another thread.
  void Run();
  void Stop() { stopped_ = true; }

 private:
  struct Client {
    explicit Client(Rank rank) : connection(rank.socket), remote(rank.remote) {}

    Connection connection;
    const bool remote;
    bool is_blocked = false;  // Whether epoll tells when its socket has room.
    double heard_at = 0;
    u64 generation = 0;
    bool finished = false;            // In that generation.
    std::optional<std::string> gone;  // How it failed or ended: empty if it died.
  };

  void Read(int rank);
  void Handle(int rank, const Message& message);
  void Join(int rank, u64 generation);
  void BeginGeneration(u64 generation);
  void Lose(int rank, const std::string& how);
  void Tick();
  void SendHeartbeats();
  std::string Line(const std::string& word, Message fields = {}) const;
  void Send(int rank, std::string_view lines);  // If it is in this generation.
  void SendToAll(std::string_view lines);
  void Flush(int rank);
  bool IsNeeded() const;
  double Silence(int rank) const { return now_ - clients_[rank].heard_at; }
  bool HasFinished(const Client& client) const {
    return client.generation == generation_ && client.finished;
  }

  const Job job_;
  const std::function<void(const Verdict&)> on_verdict_;
  const int epoll_;
  const Stopwatch clock_;
  std::atomic<bool> stopped_ = false;
  std::deque<Client> clients_;  // By rank.
  std::string local_ranks_;     // As runs.
  double now_ = 0, next_tick_ = 0, next_heartbeat_ = 0;

  // Of the newest world that any rank has begun.
  u64 generation_ = 0;
  std::optional<Arbiter> arbiter_;
  std::optional<StoreServer> store_;
  std::set<int> working_;  // Neither finished, nor gone, nor silent for too long.
  bool verdict_is_sent_ = false, release_is_sent_ = false;
};

}  // namespace jaxcoll::fault
