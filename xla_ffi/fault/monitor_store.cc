// The monitor's end of store.h.
#include <utility>

#include "fault/monitor.h"

namespace jaxcoll::fault {

void Monitor::Put(const std::string& key, const std::string& value) {
  const std::lock_guard lock(mutex_);
  connection_.Send({"put", key, value});
}

std::optional<std::string> Monitor::Get(const std::string& key, double seconds) {
  std::unique_lock lock(mutex_);
  if (world_.values.try_emplace(key).second) connection_.Send({"get", key});
  const auto has_come = [&] {
    const auto found = world_.values.find(key);
    return found != world_.values.end() && found->second;
  };
  return AwaitStore(lock, seconds, has_come) ? world_.values[key] : std::nullopt;
}

void Monitor::Offer(const std::string& key, const std::string& value) {
  const std::lock_guard lock(mutex_);
  connection_.Send({"offer", key, value});
}

std::optional<std::vector<std::string>> Monitor::TakeOffers(const std::string& key,
                                                            double seconds) {
  std::unique_lock lock(mutex_);
  if (!AwaitStore(lock, seconds, [&] { return std::ssize(world_.offers[key]) == size_; })) {
    return {};
  }
  return std::move(world_.offers.extract(key).mapped());
}

std::optional<std::set<int>> Monitor::Absent(const std::string& key, double seconds) {
  std::unique_lock lock(mutex_);
  connection_.Send({"absent", key});
  if (!AwaitStore(lock, seconds, [&] { return world_.absent.contains(key); })) return {};
  return std::move(world_.absent.extract(key).mapped());
}

bool Monitor::AwaitStore(std::unique_lock<std::mutex>& lock, double seconds,
                         const std::function<bool()>& has_come) {
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [&] { return has_come() || world_.verdict; });
  return has_come();
}

void Monitor::HandleStore(const std::string& word, FieldReader& fields) {
  const std::string key = fields.Text();
  if (word == "value") {
    if (std::string value = fields.Text(kMaxLineBytes); fields.ok()) {
      world_.values[key] = std::move(value);
    }
  } else if (word == "offer") {
    if (std::string value = fields.Text(kMaxLineBytes); fields.ok()) {
      world_.offers[key].push_back(std::move(value));
    }
  } else if (word == "absent") {
    if (std::set<int> ranks = fields.Ranks(); fields.ok()) world_.absent[key] = std::move(ranks);
  }
  changed_.notify_all();
}

}  // namespace jaxcoll::fault
