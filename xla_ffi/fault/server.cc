#include "fault/server.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <system_error>
#include <utility>

namespace jaxcoll::fault {
namespace {

constexpr int kServerTickMilliseconds = 50;
constexpr double kServerHeartbeatSeconds = 1;
// Of the list of quiet ranks in a heartbeat, which would otherwise grow with the job.
constexpr size_t kMaxHeartbeatRunBytes = 400;

}  // namespace

Server::Server(Job job, const std::vector<Rank>& ranks,
               std::function<void(const Verdict&)> on_verdict)
    : job_(std::move(job)),
      on_verdict_(std::move(on_verdict)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  std::set<int> local;
  for (const Rank& rank : ranks) {
    epoll_event event{.events = EPOLLIN, .data = {.u64 = clients_.size()}};
    if (epoll_ < 0 || epoll_ctl(epoll_, EPOLL_CTL_ADD, rank.socket, &event) != 0) {
      throw std::system_error(errno, std::generic_category(), "jaxcoll: could not watch the ranks");
    }
    if (!rank.remote) local.insert(clients_.size());
    clients_.emplace_back(rank);
  }
  local_ranks_ = FormatRuns(local);
  BeginGeneration(0);
}

Server::~Server() { close(epoll_); }

void Server::Run() {
  std::vector<epoll_event> events(clients_.size());
  for (bool needed = true; needed && !stopped_;) {
    const int ready = epoll_wait(epoll_, events.data(), events.size(), kServerTickMilliseconds);
    if (ready < 0) continue;  // After SIGCONT. Read the heartbeats before judging any silence.
    now_ = clock_.seconds();
    const std::span<const epoll_event> arrived(events.data(), ready);
    for (const epoll_event& event : arrived) {
      if (event.events != EPOLLOUT) clients_[event.data.u64].heard_at = now_;
    }
    for (const epoll_event& event : arrived) {
      if (event.events & EPOLLOUT) Flush(event.data.u64);
      if (event.events != EPOLLOUT) Read(event.data.u64);
    }
    arbiter_->Tick(now_);

    if (arbiter_->verdict() && !std::exchange(verdict_is_sent_, true)) {
      if (on_verdict_) on_verdict_(*arbiter_->verdict());
      SendToAll(Line("verdict", {arbiter_->verdict()->text}));
    }
    if (working_.empty() && !arbiter_->is_deciding() && !std::exchange(release_is_sent_, true)) {
      SendToAll(Line("release"));
    }
    if (now_ >= next_tick_) {
      next_tick_ = now_ + kServerTickMilliseconds / 1e3;
      Tick();
      needed = IsNeeded() || arbiter_->is_deciding();
    }
  }
}

void Server::Read(int rank) {
  Client& client = clients_[rank];
  if (!client.connection.is_open()) return;
  for (const Message& message : client.connection.Receive()) Handle(rank, message);
  // A host that cannot be reached is only silent, and whoever waits for it says so.
  if (client.connection.state() == Connection::State::kUnreachable) working_.erase(rank);
  if (client.connection.state() == Connection::State::kClosed) {
    Lose(rank, client.finished ? "has exited" : "");
  }
}

void Server::Handle(int rank, const Message& message) {
  Client& client = clients_[rank];
  const std::string& word = message[0];
  FieldReader fields(message, clients_.size());
  if (word == "failed") return Lose(rank, fields.Text(kMaxTextBytes));
  if (word == "join") return Join(rank, fields.Number());
  if (word == "done") client.finished = true;
  if (client.generation != generation_ || store_->Handle(rank, message)) return;

  std::optional<std::string> warning;
  if (word == "done") {
    arbiter_->OnFinish(rank);
    working_.erase(rank);
  } else if (word == "group") {
    const u64 group = fields.Number(), size = fields.Number();
    if (arbiter_->knows(group)) return;  // Each member announces it.
    if (const std::set<int> ranks = fields.Ranks(); fields.ok())
      arbiter_->OnGroup(group, size, ranks);
  } else if (word == "report") {
    if (Report report = fields.ReadReport(rank); fields.ok()) {
      warning = arbiter_->OnReport(std::move(report));
    }
  } else if (word == "resume") {
    const Participant participant{rank, fields.Device()};
    arbiter_->OnResume(participant, fields.Number());
  } else if (word == "retry") {
    arbiter_->OnRetry({rank, fields.Device()});
  } else if (word == "blocked" && !client.finished) {
    const double seconds = fields.Seconds();
    const double idle_seconds = fields.Seconds();
    warning = arbiter_->OnBlocked(rank, seconds, idle_seconds, fields.Seconds());
  } else if (word == "tally") {
    const int peer = fields.Rank();
    if (Tally tally = fields.ReadTally(); fields.ok())
      arbiter_->OnTally(rank, peer, std::move(tally));
  } else if (word == "calls") {
    const u64 group = fields.Number(), calls = fields.Number();
    if (fields.ok()) arbiter_->OnCalls(rank, group, calls);
  } else if (word == "standing") {
    if (Standing standing = fields.ReadStanding(); fields.ok()) {
      arbiter_->OnStanding(rank, std::move(standing));
    }
  } else if (word == "left") {
    std::map<u64, u64> calls;
    while (fields.ok() && !fields.at_end()) {
      const u64 group = fields.Number();
      calls[group] = fields.Number();
    }
    if (fields.ok()) arbiter_->OnLeave(rank, std::move(calls));
  } else if (word == "verdict") {
    if (std::string text = fields.Text(); fields.ok()) arbiter_->OnVerdict({std::move(text)});
  }
  if (warning) Send(rank, Line("warning", {*warning}));
}

void Server::Join(int rank, u64 generation) {
  Client& client = clients_[rank];
  if (generation <= client.generation) return;
  client.generation = generation;
  client.finished = false;
  client.gone.reset();
  if (generation > generation_) BeginGeneration(generation);
  if (verdict_is_sent_) Send(rank, Line("verdict", {arbiter_->verdict()->text}));
  if (release_is_sent_) Send(rank, Line("release"));
}

void Server::BeginGeneration(u64 generation) {
  generation_ = generation;
  arbiter_.emplace(job_, clients_.size(), [this](int rank) { return Silence(rank); });
  arbiter_->Tick(now_);
  store_.emplace(clients_.size(), generation,
                 [this](int rank, std::string_view lines) { Send(rank, lines); });
  verdict_is_sent_ = release_is_sent_ = false;
  for (int rank = 0; rank < std::ssize(clients_); ++rank) {
    working_.insert(rank);
    if (clients_[rank].gone) Lose(rank, *clients_[rank].gone);
  }
}

void Server::Lose(int rank, const std::string& how) {
  Client& client = clients_[rank];
  if (!client.gone) client.gone = how;
  if (HasFinished(client)) return;
  arbiter_->OnLoss(rank, *client.gone);
  working_.erase(rank);
}

void Server::Tick() {
  if (now_ < next_heartbeat_) return;
  next_heartbeat_ = now_ + kServerHeartbeatSeconds;
  std::erase_if(working_,
                [&](int rank) { return Silence(rank) > SilenceLimit(job_.timeout_seconds); });
  SendHeartbeats();
}

// These writes also make TCP give up on a host that has vanished.
void Server::SendHeartbeats() {
  std::set<int> quiet;
  bool any_finished = false;
  for (int rank = 0; rank < std::ssize(clients_); ++rank) {
    const Client& client = clients_[rank];
    any_finished |= HasFinished(client);
    if (!HasFinished(client) && !client.gone && Silence(rank) > kQuietSeconds) quiet.insert(rank);
  }
  const std::string line =
      Line("heartbeat", {FormatRuns(quiet, kMaxHeartbeatRunBytes), Culprits(job_, quiet).names,
                         local_ranks_, std::to_string(any_finished)});
  for (int rank = 0; rank < std::ssize(clients_); ++rank) {
    Client& client = clients_[rank];
    if (!client.connection.is_flushed()) continue;  // Its queue must not grow while it is stopped.
    client.connection.SendLines(client.generation == generation_ ? line : "heartbeat\n");
    Flush(rank);
  }
}

std::string Server::Line(const std::string& word, Message fields) const {
  fields.insert(fields.begin(), {word, std::to_string(generation_)});
  return EncodeLine(fields);
}

void Server::Send(int rank, std::string_view lines) {
  if (clients_[rank].generation != generation_) return;
  clients_[rank].connection.SendLines(lines);
  Flush(rank);
}

void Server::SendToAll(std::string_view lines) {
  for (int rank = 0; rank < std::ssize(clients_); ++rank) Send(rank, lines);
}

void Server::Flush(int rank) {
  Client& client = clients_[rank];
  client.connection.Flush();
  const bool is_blocked = !client.connection.is_flushed();
  if (!client.connection.is_open() || std::exchange(client.is_blocked, is_blocked) == is_blocked) {
    return;
  }
  epoll_event event{.events = EPOLLIN | (is_blocked ? EPOLLOUT : 0u),
                    .data = {.u64 = static_cast<u64>(rank)}};
  epoll_ctl(epoll_, EPOLL_CTL_MOD, client.connection.socket(), &event);
}

// Once the job is over, a host that is cut off must not keep the coordinator and its port.
bool Server::IsNeeded() const {
  const bool is_over = verdict_is_sent_ || release_is_sent_;
  return std::ranges::any_of(clients_, [&](const Client& client) {
    const bool is_cut_off = client.remote && now_ - client.heard_at > SilenceLimit(0);
    return client.connection.is_open() && !(is_over && is_cut_off);
  });
}

}  // namespace jaxcoll::fault
