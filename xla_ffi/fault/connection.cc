#include "fault/connection.h"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

namespace jaxcoll::fault {

std::string EncodeLine(const Message& message) {
  std::string line;
  for (const std::string& field : message) {
    if (&field != &message.front()) line += '\t';
    for (const char c : field) {
      if (c == '\t' || c == '\n' || c == '\\') line += '\\';
      line += c == '\t' ? 't' : c == '\n' ? 'n' : c;
    }
  }
  return line + '\n';
}

Message DecodeLine(std::string_view line) {
  Message message(1);
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '\t') {
      message.emplace_back();
    } else if (line[i] == '\\' && i + 1 < line.size()) {
      const char c = line[++i];
      message.back() += c == 't' ? '\t' : c == 'n' ? '\n' : c;
    } else {
      message.back() += line[i];
    }
  }
  return message;
}

void Connection::SendLines(std::string_view lines) {
  if (!is_open()) return;
  if (unsent_.empty()) {  // The usual case needs no copy. Flush meets any error again.
    const ssize_t sent = send(socket_, lines.data(), lines.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) NoteError(errno);
    if (sent > 0) lines.remove_prefix(sent);
  }
  unsent_ += lines;
  Flush();
}

void Connection::Flush() {
  if (!is_open() || unsent_.empty()) return;
  const ssize_t sent = send(socket_, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent >= 0) {
    unsent_.erase(0, sent);
    if (unsent_.empty()) unsent_.shrink_to_fit();  // Or the server keeps a table for each rank.
  } else if (errno != EAGAIN && errno != EINTR) {
    NoteError(errno);
    unsent_.clear();  // Receive meets the end of the input, after the other end's last messages.
  }
}

std::vector<Message> Connection::Receive() {
  std::vector<Message> messages;
  // The limit keeps one busy connection from starving the others.
  for (size_t total = 0; is_open() && total < kMaxLineBytes;) {
    char bytes[16 << 10];
    const ssize_t count = recv(socket_, bytes, sizeof(bytes), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (count < 0) NoteError(errno);
    if (count <= 0) {
      Close(unreachable_ ? State::kUnreachable : State::kClosed);
      break;
    }
    total += count;
    std::string_view rest(bytes, count);
    for (size_t end; (end = rest.find('\n')) != rest.npos; rest.remove_prefix(end + 1)) {
      messages.push_back(DecodeLine(unread_.append(rest.substr(0, end))));
      unread_.clear();
    }
    if (unread_.append(rest).size() > kMaxLineBytes) Close(State::kClosed);
  }
  return messages;
}

void Connection::NoteError(int number) {
  unreachable_ |= number == ETIMEDOUT || number == EHOSTUNREACH || number == ENETUNREACH;
}

void Connection::Close(State state) {
  if (!is_open()) return;
  state_ = state;
  shutdown(socket_, SHUT_RDWR);  // A forked child may hold a copy.
  close(socket_);
  unsent_ = unread_ = {};
}

}  // namespace jaxcoll::fault
