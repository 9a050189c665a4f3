#include "cpu/tcp/link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>

namespace jaxcoll::tcp {
namespace {

// Several streams each take a frame of this size when they have little left to send. So a faster
// one carries more, and all finish together.
constexpr u32 kStripeBytes = 64 << 10;
constexpr int kMaxUnsentBytes = 128 << 10;

// Each wake-up takes the core from XLA, so a sleeper waits for up to this much of a frame.
constexpr u64 kMaxLowWater = 256 << 10;

constexpr char kClosed[] = "it has closed the connection";

}  // namespace

Link::Stream::~Stream() {
  if (socket.is_open()) shutdown(socket.fd(), SHUT_WR);  // A forked child may hold a copy.
}

void Link::Attach(int stream, auth::Socket socket) {
  if (streams_.size() > 1) {
    setsockopt(socket.fd(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMaxUnsentBytes, sizeof(int));
  }
  streams_[stream].has_begun = true;
  streams_[stream].socket = std::move(socket);
}

void Link::GiveUp(int stream, const std::string& reason) {
  streams_[stream].has_begun = true;
  End(streams_[stream], reason);
}

// The other streams may still bring what the peer sent before it closed.
void Link::End(Stream& stream, const std::string& reason) {
  stream.has_ended = true;
  const auto is_live = [](const Stream& each) { return each.socket.is_open() && !each.has_ended; };
  if (std::ranges::none_of(streams_, is_live)) Fail(reason);
}

void Link::Fail(const std::string& reason) {
  if (failure_.empty()) failure_ = "TCP: " + reason;
}

void Link::Abort() {
  Fail("this rank has closed the connection");
  queue_.clear();
  for (Stream& stream : streams_) {
    // Unlike a close with SO_LINGER, this also resets a socket of which a child holds a copy.
    const sockaddr nowhere{AF_UNSPEC, {}};
    if (stream.socket.is_open())
      static_cast<void>(connect(stream.socket.fd(), &nowhere, sizeof(nowhere)));
    stream.socket = auth::Socket();
    stream.has_begun = stream.has_ended = true;
    stream.outgoing = {};
  }
}

void Link::Read(int index, bool is_closing, bool sleeps) {
  Stream& stream = streams_[index];
  if (!stream.socket.is_open()) return;
  stream.is_closing |= is_closing;
  ReadAvailable(stream);
  const u64 unread = stream.unread.size();
  const int low_water = sleeps && unread > kStripeBytes ? std::min(unread, kMaxLowWater) : 1;
  if (std::exchange(stream.low_water, low_water) != low_water) {
    setsockopt(stream.socket.fd(), SOL_SOCKET, SO_RCVLOWAT, &low_water, sizeof(int));
  }
}

void Link::ReadPartialFrames() {
  for (int stream = 0; stream < std::ssize(streams_); ++stream) {
    if (streams_[stream].low_water > 1) Read(stream, false);
  }
}

void Link::ReadAvailable(Stream& stream) {
  for (bool has_more = true; !stream.has_ended && TakeWhatWasReadAhead(stream) && has_more;) {
    iovec parts[] = {
        {stream.unread.data(), stream.unread.size()},
        {stream.ahead.data() + stream.ahead_bytes, stream.ahead.size() - stream.ahead_bytes}};
    msghdr request{};
    request.msg_iov = parts;
    request.msg_iovlen = std::size(parts);
    const ssize_t count = recvmsg(stream.socket.fd(), &request, 0);
    if (count < 0 && errno == EAGAIN) return;
    if (count <= 0) {
      const std::string reason = count < 0 ? auth::DescribeError(errno) : kClosed;
      if (count < 0 || !stream.unread.empty() || stream.ahead_bytes > 0) Fail(reason);
      return End(stream, reason);
    }
    // No other event will announce an end that is already there.
    has_more = stream.is_closing || static_cast<u64>(count) == parts[0].iov_len + parts[1].iov_len;
    const u64 of_frame = std::min<u64>(count, stream.unread.size());
    Fill(stream, of_frame);
    stream.ahead_bytes += count - of_frame;
  }
}

void Link::Fill(Stream& stream, u64 bytes) {
  stream.unread = stream.unread.subspan(bytes);
  if (bytes > 0 && stream.unread.empty()) inbox_.Complete(stream.incoming);
}

// Whether the stream may read on. If so, at most a part of a header is left.
bool Link::TakeWhatWasReadAhead(Stream& stream) {
  std::span<const std::byte> rest = std::span(stream.ahead).first(stream.ahead_bytes);
  while (rest.size() >= sizeof(FrameHeader)) {
    std::memcpy(&stream.incoming, rest.data(), sizeof(FrameHeader));
    if (!BeginFrame(stream)) break;
    const u64 bytes = std::min(rest.size() - sizeof(FrameHeader), stream.unread.size());
    std::memcpy(stream.unread.data(), rest.data() + sizeof(FrameHeader), bytes);
    Fill(stream, bytes);
    rest = rest.subspan(sizeof(FrameHeader) + bytes);
  }
  std::memmove(stream.ahead.data(), rest.data(), stream.ahead_bytes = rest.size());
  return rest.size() < sizeof(FrameHeader);
}

bool Link::BeginFrame(Stream& stream) {
  std::byte* place;
  const Inbox::Verdict verdict = inbox_.Begin(stream.incoming, &place);
  stream.is_stalled = verdict == Inbox::Verdict::kTooEarly;
  if (verdict == Inbox::Verdict::kInvalid) {
    Fail("it has sent an invalid frame");
    stream.has_ended = true;
  }
  if (verdict != Inbox::Verdict::kAccepted) return false;
  stream.unread = {place, stream.incoming.length};
  return true;
}

void Link::Release() {
  inbox_.Release();
  for (int stream = 0; stream < std::ssize(streams_); ++stream) {
    if (streams_[stream].is_stalled) Read(stream, false);
  }
}

void Link::Send(u64 signature, std::span<const std::byte> data, int* unsent) {
  ++*unsent;
  if (!failure_.empty()) return;
  const u32 bytes = data.size();
  queue_.push_back({{++sent_, signature, bytes, 0, bytes}, data.data(), unsent});
  for (size_t refusals = 0; !queue_.empty() && refusals < streams_.size();) {
    refusals = WriteFrame(streams_[turn_++ % streams_.size()]) ? 0 : refusals + 1;
  }
}

void Link::Write(int stream) {
  streams_[stream].is_full = false;
  while (WriteFrame(streams_[stream])) continue;
}

Link::Piece Link::TakePiece() {
  Piece &rest = queue_.front(), piece = rest;
  if (streams_.size() == 1 || piece.header.length <= kStripeBytes) {
    queue_.pop_front();
    return piece;
  }
  ++*piece.unsent;
  piece.header.length = kStripeBytes;
  rest.header.length -= kStripeBytes;
  rest.header.offset += kStripeBytes;
  rest.data += kStripeBytes;
  return piece;
}

// Whether the kernel has taken the rest of a frame. One that fails stays unsent, so that whoever
// waits for it hears of the failure.
bool Link::WriteFrame(Stream& stream) {
  Piece& piece = stream.outgoing;
  if (stream.is_full || !stream.socket.is_open()) return false;
  if (piece.unsent == nullptr) {
    if (queue_.empty()) return false;
    piece = TakePiece();
    stream.written = 0;
  }
  while (stream.written < sizeof(FrameHeader) + piece.header.length) {
    const u64 of_header = std::min<u64>(stream.written, sizeof(FrameHeader));
    const u64 of_data = stream.written - of_header;
    iovec parts[] = {
        {reinterpret_cast<char*>(&piece.header) + of_header, sizeof(FrameHeader) - of_header},
        {const_cast<std::byte*>(piece.data) + of_data, piece.header.length - of_data}};
    msghdr request{};
    request.msg_iov = parts;
    request.msg_iovlen = std::size(parts);
    const ssize_t count = sendmsg(stream.socket.fd(), &request, MSG_NOSIGNAL);
    if (count < 0) {
      if (errno != EAGAIN) Fail(auth::DescribeError(errno));
      stream.is_full = true;
      return false;
    }
    stream.written += count;
  }
  --*std::exchange(piece.unsent, nullptr);
  return true;
}

}  // namespace jaxcoll::tcp
