#include "fault/store.h"

#include <utility>

namespace jaxcoll::fault {

bool StoreServer::Handle(int rank, const Message& message) {
  const std::string& word = message[0];
  if (word == "put" && message.size() == 3) {
    Put(message[1], message[2]);
  } else if (word == "get" && message.size() == 2) {
    Get(rank, message[1]);
  } else if (word == "offer" && message.size() == 3) {
    Offer(rank, message[1], message[2]);
  } else if (word == "absent" && message.size() == 2) {
    TellAbsent(rank, message[1]);
  } else {
    return false;
  }
  return true;
}

void StoreServer::Put(const std::string& key, const std::string& value) {
  Value& stored = values_[key];
  if (!stored.line.empty()) return;
  stored.line = Line("value", key, value);
  for (const int rank : std::exchange(stored.readers, {})) send_(rank, stored.line);
}

void StoreServer::Get(int rank, const std::string& key) {
  Value& stored = values_[key];
  if (stored.line.empty()) return stored.readers.push_back(rank);
  send_(rank, stored.line);
}

void StoreServer::Offer(int rank, const std::string& key, const std::string& value) {
  Gather& gather = gathers_[key];
  if (gather.is_complete) return;
  gather.lines.try_emplace(rank, Line("offer", key, value));
  gather.absent_line.clear();
  if (std::ssize(gather.lines) < size_) return;
  gather.is_complete = true;
  std::string all;
  for (const auto& [sender, line] : std::exchange(gather.lines, {})) all += line;
  send_(0, all);
}

void StoreServer::TellAbsent(int rank, const std::string& key) {
  Gather& gather = gathers_[key];
  if (gather.absent_line.empty()) {
    std::set<int> absent;
    for (int other = 0; other < size_ && !gather.is_complete; ++other) {
      if (!gather.lines.contains(other)) absent.insert(absent.end(), other);
    }
    gather.absent_line = Line("absent", key, FormatRuns(absent));
  }
  send_(rank, gather.absent_line);
}

std::string StoreServer::Line(const char* word, const std::string& key,
                              const std::string& field) const {
  return EncodeLine({word, std::to_string(generation_), key, field});
}

}  // namespace jaxcoll::fault
