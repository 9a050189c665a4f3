// The TCP links by themselves: order, flow control, closing, and frames that break the rules.
#include "cpu/tcp/links.h"
#include "support/cluster.h"
#include "support/fuzzer.h"

namespace jaxcoll::tcp {
namespace {

// Two endpoints, both driven by the test's thread.
class TcpPair : public testing::TestWithParam<bool> {
 protected:
  net::Links& end(int rank) { return *links_[rank][0]; }
  void Exit(int rank) { links_[rank].clear(); }

  template <typename Done>
  void ProgressUntil(Done done) {
    for (const Stopwatch watch; !done();) {
      if (watch.seconds() > 60) throw std::runtime_error("the links have stalled");
      for (const LinksOfRank& each : links_) {
        if (!each.empty()) each[0]->Sleep(0.001);
      }
    }
  }

  void ExpectNext(int rank, u64 signature, const std::string& text) {
    const net::Message* message;
    ProgressUntil([&] { return (message = end(rank).Peek(1 - rank)) != nullptr; });
    EXPECT_EQ(message->signature, signature);
    EXPECT_TRUE(std::string_view(reinterpret_cast<char*>(message->buffer.data()), message->bytes) ==
                text);
    end(rank).Release(1 - rank);
  }

  void Send(int rank, u64 signature, const std::string& text) {
    end(rank).Send(1 - rank, signature, std::as_bytes(std::span(text)), &unsent_);
  }

  Fuzzer fuzzer_{1};
  int unsent_ = 0;

 private:
  std::vector<LinksOfRank> links_ = OverTcp(GetParam())({1, 1});
};

INSTANTIATE_TEST_SUITE_P(LongPath, TcpPair, testing::Bool());

TEST_P(TcpPair, ASenderFarAheadOfItsReceiverKeepsItsOrder) {
  std::vector<std::string> texts(5 * net::kCredits);
  for (std::string& text : texts) {
    const u64 lengths[] = {0, 0, 1, 31, 4096, 65'536, 65'537, 200'001};
    text = fuzzer_.Bytes(lengths[fuzzer_.Below(std::size(lengths))]);
  }
  for (const int rank : {1, 0}) {
    for (u64 i = 0; i < texts.size(); ++i) Send(rank, i, texts[i]);
  }
  for (const int rank : {1, 0}) {
    for (u64 i = 0; i < texts.size(); ++i) ExpectNext(rank, i, texts[i]);
  }
  EXPECT_EQ(unsent_, 0);
  EXPECT_EQ(end(0).Failure(1), nullptr);
}

TEST_P(TcpPair, WhatWasSentBeforeAnExitArrivesAndThenTheLinkFails) {
  const std::string text = fuzzer_.Bytes(3000);
  const u64 count = 3 * net::kCredits;  // Most of them stay in the kernel.
  for (u64 i = 0; i < count; ++i) Send(0, i, text);
  ProgressUntil([&] { return unsent_ == 0; });
  Exit(0);
  for (u64 i = 0; i < count; ++i) ExpectNext(1, i, text);
  ProgressUntil([&] { return end(1).Failure(0) != nullptr; });
  Send(1, 0, text);
  EXPECT_EQ(unsent_, 1) << "a send that fails must not look finished";
}

TEST_P(TcpPair, AClosedLinkReadsNoMoreOfItsData) {
  const std::string greeting = "hello";
  Send(0, 0, greeting);
  ExpectNext(1, 0, greeting);
  {
    const std::string text(32 << 20, 'x');
    Send(0, 1, text);
    ASSERT_GT(unsent_, 0);
    end(0).Close(1);
  }
  ProgressUntil([&] { return end(1).Failure(0) != nullptr; });
  EXPECT_EQ(end(1).Peek(0), nullptr);
}

TEST_P(TcpPair, APeerThatNoLongerListensIsAFailure) {
  Exit(1);
  ProgressUntil([&] { return end(0).Failure(1) != nullptr; });
  EXPECT_TRUE(Has(end(0).Failure(1), "could not connect to 127.0.0.1 port"));
}

// Frames of valid messages, in pieces of any size over three streams, and in most rounds with one
// field changed. AddressSanitizer sees a write beyond a buffer, or to one that was released.
TEST(TcpFuzz, ALinkHandsOverOnlyWholeMessagesInOrder) {
  constexpr int kStreams = 3;
  int failures = 0;
  for (u64 seed = 0; seed < 400; ++seed) {
    Fuzzer fuzzer(seed);
    net::BufferPool spares;
    Link link(kStreams, spares);
    auth::Socket senders[kStreams];
    for (int stream = 0; stream < kStreams; ++stream) {
      int ends[2];
      ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
      link.Attach(stream, auth::Socket(ends[0]));
      senders[stream] = auth::Socket(ends[1]);
    }

    const bool is_valid = seed % 4 == 0;
    std::vector<std::string> texts(2 * net::kCredits + 3);
    const u64 spoiled = is_valid ? 0 : 1 + fuzzer.Below(texts.size());
    std::string wires[kStreams];
    for (u64 number = 1; number <= texts.size(); ++number) {
      const std::string& text = texts[number - 1] = fuzzer.Bytes(fuzzer.Below(4) * 50);
      u32 offset = 0;
      do {
        const u32 length = std::min<u64>(1 + fuzzer.Below(100), text.size() - offset);
        FrameHeader header{number, ~number, text.size(), offset, length};
        if (number == spoiled) {
          const u64 value = fuzzer.Number(), field = fuzzer.Below(5);
          if (field == 0) header.number += value;
          if (field == 1) header.signature = value;
          if (field == 2) header.bytes = value;
          if (field == 3) header.offset = value;
          if (field == 4) header.length = value;
        }
        wires[fuzzer.Below(kStreams)]
            .append(reinterpret_cast<char*>(&header), sizeof(header))
            .append(text, offset, length);
        offset += length;
      } while (offset < text.size());
    }

    u64 released = 0;
    const auto take_all = [&] {
      for (; const net::Message* message = link.Peek(); link.Release()) {
        ASSERT_EQ(message->number, ++released);
        ASSERT_LE(message->bytes, std::min(message->buffer.bytes(), net::kMaxMessageBytes));
        if (!is_valid) continue;
        ASSERT_EQ(message->signature, ~released);
        ASSERT_EQ(std::string(reinterpret_cast<char*>(message->buffer.data()), message->bytes),
                  texts[released - 1]);
      }
    };
    while (!std::ranges::all_of(wires, &std::string::empty)) {
      const int stream = fuzzer.Below(kStreams);
      const size_t count = std::min<size_t>(fuzzer.Below(200), wires[stream].size());
      ASSERT_TRUE(auth::WriteMessage(senders[stream].fd(), wires[stream].data(), count));
      wires[stream].erase(0, count);
      link.Read(stream, /*is_closing=*/false);
      if (fuzzer.Below(20) == 0) take_all();
    }
    take_all();
    if (is_valid) {
      ASSERT_TRUE(released == texts.size() && link.failure() == nullptr) << seed;
    }
    failures += link.failure() != nullptr;
  }
  EXPECT_GT(failures, 100);
}

TEST(TcpFuzz, AnInboxKeepsToItsLimits) {
  using enum Inbox::Verdict;
  net::BufferPool spares;
  Inbox inbox(spares);
  std::byte* place;
  EXPECT_EQ(inbox.Begin({0, 0, 0, 0, 0}, &place), kInvalid);
  EXPECT_EQ(inbox.Begin({1, 0, net::kMaxMessageBytes + 1, 0, 1}, &place), kInvalid);
  EXPECT_EQ(inbox.Begin({1, 0, 8, ~0u, 2}, &place), kInvalid);
  EXPECT_EQ(inbox.Begin({net::kCredits + 1, 0, 8, 0, 8}, &place), kTooEarly);
  EXPECT_EQ(inbox.Begin({net::kCredits, 0, 8, 0, 5}, &place), kAccepted);
  EXPECT_EQ(inbox.Begin({net::kCredits, 0, 8, 0, 5}, &place), kInvalid);
}

TEST(BufferPool, DoesNotGrowTheBuffersOfShortMessagesForLongOnes) {
  net::BufferPool pool;
  pool.GiveBack(pool.Take(5000));
  AlignedBuffer longer = pool.Take(1 << 20);
  const std::byte* memory = longer.data();
  pool.GiveBack(std::move(longer));
  EXPECT_LE(pool.Take(8000).bytes(), 8192u);
  EXPECT_EQ(pool.Take(1'000'000).data(), memory);
}

TEST(TcpFuzz, AMemberWithARouteThatLeadsNowhereIsDropped) {
  auth::Address address;
  std::shared_ptr<Acceptor> acceptor;
  LinksOfRank links;
  ASSERT_TRUE(auth::Address::Parse("127.0.0.1", 0, &address).ok());
  ASSERT_TRUE(Acceptor::Open({7}, 1, 1, address, {}, &acceptor).ok());
  address.set_port(acceptor->port());
  ASSERT_TRUE(TcpLinks::Open(acceptor, {net::Directory({1, 1}), {address, address}}, &links).ok());
  Fuzzer fuzzer(1);
  for (int round = 0; round < 100; ++round) {
    const auth::Route route{fuzzer.Number(), 1, fuzzer.Number()};
    if (route.from == 0 && route.channel == 0) continue;
    auth::Connector connector({7}, route, address);
    ASSERT_EQ(connector.Wait(60), auth::Connector::State::kDone);
    const auth::Socket socket = connector.Take();
    char byte;
    for (const Stopwatch watch; recv(socket.fd(), &byte, 1, 0) != 0; links[0]->Sleep(0.001)) {
      ASSERT_LT(watch.seconds(), 60);
    }
  }
}

}  // namespace
}  // namespace jaxcoll::tcp
