// The messages between two endpoints, over one connection or several. Nothing here waits.
//
// Data goes from the sender's memory to the kernel, and from the kernel to the buffer that the
// algorithm reads. There are no credits: a receiver whose inbox is full stops reading.
#pragma once

#include <deque>
#include <string>

#include "auth/socket.h"
#include "cpu/tcp/inbox.h"

namespace jaxcoll::tcp {

class Link {
 public:
  Link(int streams, net::BufferPool& spares) : streams_(streams), inbox_(spares) {}

  // Each stream gets a connection, or the reason why it has none, once.
  bool Awaits(int stream) const { return !streams_[stream].has_begun; }
  void Attach(int stream, auth::Socket socket);
  void GiveUp(int stream, const std::string& reason);

  // For edge-triggered events: these go on until the kernel has no more data, or no more room.
  // A reader that `sleeps` gets its next event only when the rest of a long frame has come.
  void Read(int stream, bool is_closing, bool sleeps = false);
  void Write(int stream);
  // Reads what no event has announced, because the rest of a frame has yet to come.
  void ReadPartialFrames();

  void Send(u64 signature, std::span<const std::byte> data, int* unsent);
  const net::Message* Peek() { return inbox_.Peek(); }
  void Release();

  const char* failure() const { return failure_.empty() ? nullptr : failure_.c_str(); }

  // Resets the connections. Otherwise the kernel delivers what it has taken, even after an exit.
  void Abort();

 private:
  // Some of a message, which counts in `*unsent`.
  struct Piece {
    FrameHeader header;
    const std::byte* data;
    int* unsent = nullptr;  // Null for no piece.
  };

  struct Stream {
    ~Stream();

    auth::Socket socket;
    bool has_begun = false, has_ended = false;

    Piece outgoing = {};
    u64 written = 0;  // Of its header and data.
    bool is_full = false;

    FrameHeader incoming = {};
    std::span<std::byte> unread;  // Of the incoming frame.
    // Each read also takes this much of what follows that frame, so a short one costs no second.
    std::array<std::byte, (8 << 10) + sizeof(FrameHeader)> ahead;
    u64 ahead_bytes = 0;
    int low_water = 1;  // SO_RCVLOWAT.
    bool is_closing = false, is_stalled = false;
  };

  void ReadAvailable(Stream& stream);
  bool TakeWhatWasReadAhead(Stream& stream);
  bool BeginFrame(Stream& stream);
  void Fill(Stream& stream, u64 bytes);
  bool WriteFrame(Stream& stream);
  Piece TakePiece();
  void End(Stream& stream, const std::string& reason);
  void Fail(const std::string& reason);

  std::vector<Stream> streams_;
  Inbox inbox_;
  std::deque<Piece> queue_;  // What no stream has taken yet.
  u64 sent_ = 0, turn_ = 0;
  std::string failure_;
};

}  // namespace jaxcoll::tcp
