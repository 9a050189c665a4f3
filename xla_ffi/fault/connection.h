// A socket between a rank's monitor and the coordinator. It never blocks and never drops a byte.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace jaxcoll::fault {

// A word and its fields, which may hold any bytes. On the wire it is one line, with tabs between.
using Message = std::vector<std::string>;

inline constexpr size_t kMaxLineBytes = 1 << 20;

std::string EncodeLine(const Message& message);
Message DecodeLine(std::string_view line);  // Without its newline. The result is never empty.

class Connection {
 public:
  enum class State {
    kOpen,
    kClosed,       // The other end has exited, or sent a line beyond the limit.
    kUnreachable,  // TCP has given up on its host, so it may still be running.
  };

  explicit Connection(int socket) : socket_(socket) {}  // Takes it over.
  Connection(const Connection&) = delete;
  ~Connection() { Close(State::kClosed); }

  int socket() const { return socket_; }
  State state() const { return state_; }
  bool is_open() const { return state_ == State::kOpen; }

  // What the socket does not take at once stays queued, until a later Send or Flush.
  void Send(const Message& message) { SendLines(EncodeLine(message)); }
  void SendLines(std::string_view lines);
  void Flush();
  bool is_flushed() const { return unsent_.empty(); }

  // The whole messages that have arrived. This is where the state changes.
  std::vector<Message> Receive();

 private:
  void NoteError(int number);
  void Close(State state);

  const int socket_;
  State state_ = State::kOpen;
  bool unreachable_ = false;  // The kernel reports that once, to a send or to a receive.
  std::string unsent_, unread_;
};

}  // namespace jaxcoll::fault
