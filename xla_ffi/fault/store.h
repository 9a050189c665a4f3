// The values that ranks pass each other while a world starts, on the coordinator's side.
//
// A rank asks for a key once, and is sent the value when there is one. So a wait costs no message,
// however long it lasts, and a value goes only to those who want it.
#pragma once

#include <functional>
#include <map>

#include "fault/protocol.h"

namespace jaxcoll::fault {

class StoreServer {
 public:
  // `send` gets whole lines.
  StoreServer(int size, u64 generation, std::function<void(int rank, std::string_view)> send)
      : size_(size), generation_(generation), send_(std::move(send)) {}

  // False if the message is not for the store.
  bool Handle(int rank, const Message& message);

 private:
  struct Value {
    std::string line;  // Encoded once for all readers. Empty until it has been put.
    std::vector<int> readers;
  };
  struct Gather {
    std::map<int, std::string> lines;  // By rank, until all have come.
    bool is_complete = false;
    std::string absent_line;  // Empty once an offer has outdated it.
  };

  void Put(const std::string& key, const std::string& value);
  void Get(int rank, const std::string& key);
  void Offer(int rank, const std::string& key, const std::string& value);
  void TellAbsent(int rank, const std::string& key);
  std::string Line(const char* word, const std::string& key, const std::string& field) const;

  const int size_;
  const u64 generation_;
  const std::function<void(int, std::string_view)> send_;
  std::map<std::string, Value> values_;
  std::map<std::string, Gather> gathers_;
};

}  // namespace jaxcoll::fault
