// The fault monitor: its connection, the arbiter's decisions, and real monitors on a real server.
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fault/signature.h"
#include "support/exercise.h"
#include "support/fuzzer.h"
#include "support/monitors.h"

namespace jaxcoll::fault {
namespace {

bool Contains(const std::string& text, const std::string& part) {
  return text.find(part) != text.npos;
}

template <typename Done>
void PollUntil(Done done) {
  for (const Stopwatch watch; !done(); usleep(1000)) ASSERT_LT(watch.seconds(), 60);
}

struct SocketPair {
  SocketPair() { EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0); }
  int ends[2];
};

bool WriteAll(int socket, const std::string& text) {
  return send(socket, text.data(), text.size(), MSG_NOSIGNAL) == std::ssize(text);
}

TEST(FaultConnection, DeliversEveryByteThroughAFullSocket) {
  const SocketPair pair;
  const int smallest = 1;
  setsockopt(pair.ends[0], SOL_SOCKET, SO_SNDBUF, &smallest, sizeof(smallest));
  Connection sender(pair.ends[0]), receiver(pair.ends[1]);
  Fuzzer fuzzer(1);
  std::vector<Message> sent, received;
  for (int i = 0; i < 40; ++i) {
    sender.Send(sent.emplace_back(Message{"word", fuzzer.Bytes(fuzzer.Below(9000)), "", "\\\n\t"}));
  }
  EXPECT_FALSE(sender.is_flushed());
  PollUntil([&] {
    sender.Flush();
    std::ranges::copy(receiver.Receive(), std::back_inserter(received));
    return received.size() >= sent.size();
  });
  EXPECT_TRUE(received == sent);
}

// The arbiter alone, with a clock that the test moves. Rank r is on host "h<r>".
class ArbiterTest : public testing::Test {
 protected:
  static constexpr u64 kAll = 1, kPair = 2;

  explicit ArbiterTest(int size = 4)
      : silence_(size), arbiter_(MakeJob(size), size, [this](int rank) { return silence_[rank]; }) {
    std::set<int> all;
    for (int rank = 0; rank < size; ++rank) all.insert(rank);
    arbiter_.OnGroup(kAll, size, all);
    arbiter_.OnGroup(kPair, 2, {2, 3});
  }

  static Job MakeJob(int size) {
    Job job;
    for (int rank = 0; rank < size; ++rank) job.hosts.push_back("h" + std::to_string(rank));
    return job;
  }

  // `rank` is in call 7 of `group`, a sum of `count` numbers. A `peer` of -1 is unknown.
  std::optional<std::string> Tell(Symptom symptom, int rank, int peer, u64 group = kAll,
                                  i64 count = 100) {
    const Exercise exercise({Kind::kAllreduce, {{DType::kF32, count}}}, 0, 4);
    const Call& call = exercise.call();
    Report report{{},
                  {rank, 0},
                  group,
                  7,
                  Sign(call, group, 7),
                  NameCall(call, 7),
                  DescribeCallAndSource(call, 7)};
    if (peer >= 0) report.peer = {peer, 0};
    report.timeout_seconds = 600;
    report.symptom = symptom;
    report.detail = "the detail";
    return arbiter_.OnReport(report);
  }

  std::string VerdictAfter(double seconds) {
    arbiter_.Tick(now_ += seconds);
    return arbiter_.verdict() ? arbiter_.verdict()->TextFor("a call") : "";
  }

  double now_ = 0;
  std::vector<double> silence_;
  Arbiter arbiter_;
};

using enum Symptom;

TEST_F(ArbiterTest, FollowsWaitsThroughGroupsToTheRankThatIsLate) {
  Tell(kWaiting, 1, 2);
  Tell(kWaiting, 2, 3, kPair);
  EXPECT_TRUE(Contains(*Tell(kSlow, 0, 1), "has waited 60 s for rank 3 (h3)."));
  EXPECT_EQ(VerdictAfter(500), "");
  Tell(kTimedOut, 0, 1);
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=timeout ranks=3]"));
}

TEST_F(ArbiterTest, BlamesARankThatWasStoppedWhileItWaited) {
  Tell(kWaiting, 1, 2);
  Tell(kWaiting, 2, 0);
  silence_[2] = 10;
  Tell(kTimedOut, 0, 1);
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=timeout ranks=2]"));
}

TEST_F(ArbiterTest, NamesTheRanksAroundACutLinkAndNoBystander) {
  Tell(kWaiting, 1, 2);
  Tell(kWaiting, 2, 3);
  Tell(kWaiting, 3, 2);
  Tell(kTimedOut, 0, 1);
  EXPECT_TRUE(VerdictAfter(0).starts_with("rank 2 (h2), rank 3 (h3) wait for each other"));
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=timeout]"));
}

TEST_F(ArbiterTest, ForgetsAWaitThatHasEnded) {
  Tell(kWaiting, 1, 2);
  arbiter_.OnResume({1, 0}, kAll);
  Tell(kTimedOut, 0, 1);
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=timeout ranks=1]"));
}

TEST_F(ArbiterTest, WithNoPeerBlamesTheAbsentMembersThatWaitForNobody) {
  Tell(kWaiting, 1, -1);
  Tell(kWaiting, 2, -1, kPair);
  Tell(kTimedOut, 0, -1);
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=timeout ranks=3]"));
}

TEST_F(ArbiterTest, BlamesNoRankIfAllAreInTheCall) {
  for (int rank = 1; rank < 4; ++rank) Tell(kWaiting, rank, -1);
  Tell(kTimedOut, 0, -1);
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=timeout]"));
}

TEST_F(ArbiterTest, AMismatchWaitsForEveryVoteAndOutranksTheErrorsThatItCauses) {
  Tell(kError, 0, -1);
  Tell(kMismatch, 3, 0, kAll, 99);
  Tell(kWaiting, 1, 3);
  EXPECT_EQ(VerdictAfter(1), "");
  Tell(kWaiting, 2, 3);
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=mismatch ranks=3]")) << VerdictAfter(0);
}

TEST_F(ArbiterTest, FindsAMismatchAmongMembersThatOnlyWait) {
  Tell(kWaiting, 0, 1);
  Tell(kWaiting, 2, 1, kAll, 99);
  EXPECT_TRUE(VerdictAfter(2).ends_with("[kind=mismatch ranks=0,2]"));
}

TEST_F(ArbiterTest, ASenderInAnotherGroupHasAVote) {
  Tell(kMismatch, 3, 2, kPair, 99);
  for (int rank = 0; rank < 3; ++rank) Tell(kWaiting, rank, 3);
  EXPECT_TRUE(VerdictAfter(2).ends_with("[kind=mismatch ranks=3]")) << VerdictAfter(0);
}

TEST_F(ArbiterTest, ADeathOutranksWhatATransportSawFirst) {
  Tell(kPeerLost, 0, 1);
  EXPECT_EQ(VerdictAfter(0.1), "");
  arbiter_.OnLoss(2, "");
  EXPECT_TRUE(VerdictAfter(1).starts_with("rank 2 (h2) died before a call could finish"));
}

TEST_F(ArbiterTest, ADeathOutranksAnExceptionThatWasReportedJustBeforeIt) {
  arbiter_.OnLoss(0, "raised ValueError (Gloo all-reduce failed)");
  EXPECT_EQ(VerdictAfter(0.1), "");
  arbiter_.OnLoss(1, "");
  EXPECT_TRUE(VerdictAfter(1).ends_with("[kind=died ranks=1]"));
}

TEST_F(ArbiterTest, ARankThatHasLeftIsAtFaultOnlyForCallsThatItNeverMade) {
  arbiter_.OnLeave(0, {});
  arbiter_.OnLeave(2, {{kPair, 7}});
  Tell(kWaiting, 3, 2, kPair);
  EXPECT_EQ(VerdictAfter(10), "");
  Tell(kWaiting, 1, 3);
  EXPECT_TRUE(VerdictAfter(1).ends_with("[kind=left ranks=0]"));
}

TEST_F(ArbiterTest, ARefusalFailsTheJobOnlyIfNoRetryFollows) {
  Tell(kRefused, 2, -1, kPair);
  Tell(kWaiting, 0, 2);
  arbiter_.OnRetry({2, 0});
  EXPECT_EQ(VerdictAfter(10), "");
  Tell(kRefused, 2, -1, kPair);
  EXPECT_TRUE(VerdictAfter(10).ends_with("stopped at this error:\n  the detail"));
}

TEST_F(ArbiterTest, ARankThatHasFinishedIsAtFaultOnlyOnceAllOthersAreIdleInJax) {
  arbiter_.OnFinish(3);
  arbiter_.OnBlocked(0, 100, 100, 600);
  arbiter_.OnBlocked(1, 100, 100, 600);
  arbiter_.OnBlocked(2, 100, 0, 600);
  EXPECT_EQ(VerdictAfter(10), "");
  arbiter_.OnBlocked(2, 105, 5, 600);
  EXPECT_TRUE(VerdictAfter(1).ends_with("[kind=left ranks=3]"));
}

TEST_F(ArbiterTest, AQuietRankIsNamedAtOnceToOneThatWaitsInJaxAndBlamedAtTheTimeout) {
  silence_[1] = 1000;
  EXPECT_TRUE(Contains(*arbiter_.OnBlocked(0, 3, 3, 600), "for rank 1 (h1)."));
  EXPECT_FALSE(arbiter_.OnBlocked(0, 599, 599, 600));
  EXPECT_EQ(VerdictAfter(1), "");
  arbiter_.OnBlocked(0, 600, 600, 600);
  EXPECT_TRUE(VerdictAfter(0).ends_with("[kind=timeout ranks=1]"));
}

TEST(FaultServer, SendsEachRankOneVerdictHoweverManyDie) {
  constexpr int kSize = 200;
  std::deque<Connection> ranks;
  std::vector<Server::Rank> sockets;
  for (int rank = 0; rank < kSize; ++rank) {
    const SocketPair pair;
    ranks.emplace_back(pair.ends[0]);
    sockets.push_back({pair.ends[1]});
  }
  Server server({}, sockets);
  const std::jthread serving([&] { server.Run(); });
  while (ranks.size() > kSize / 2) ranks.pop_back();
  for (Connection& rank : ranks) rank.Send({"done"});
  for (Connection& rank : ranks) {
    std::multiset<std::string> words;
    PollUntil([&] {
      for (const Message& message : rank.Receive()) words.insert(message[0]);
      return words.contains("release");
    });
    words.erase("heartbeat");
    EXPECT_EQ(words, (std::multiset<std::string>{"release", "verdict"}));
  }
  ranks.clear();
}

TEST(FaultMonitor, ANewWorldForgetsAFaultButNotARankThatIsGone) {
  Monitors server({}, 2);
  server.Serve();
  std::shared_ptr<Monitor> first = server.Connect(0), second = server.Connect(1);
  first->Declare("a fault");
  PollUntil([&] { return first->failed() && second->failed(); });

  for (const auto& monitor : {first, second}) monitor->Rejoin(600);
  EXPECT_FALSE(first->failed());
  second->Finish();
  EXPECT_FALSE(second->WaitForOthers(0.2));
  first->Finish();
  EXPECT_TRUE(second->WaitForOthers(60));
  EXPECT_EQ(first->FirstFault("init()"), std::nullopt);

  second.reset();
  first->Rejoin(600);
  EXPECT_TRUE(Contains(first->Error("init()").message(), "rank 1 left the job before init()"));
}

TEST(FaultMonitor, ThreadsShareTheStoreAndANewWorldHasNoneOfItsValues) {
  constexpr int kSize = 4;
  Monitors server({}, kSize);
  server.Serve();
  std::vector<std::shared_ptr<Monitor>> monitors;
  for (int rank = 0; rank < kSize; ++rank) monitors.push_back(server.Connect(rank));

  for (const char world : {'a', 'b'}) {
    std::vector<std::string> values;  // Together they are more than a socket holds.
    for (int rank = 0; rank < kSize; ++rank) values.emplace_back(rank * 100'000, world);
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < kSize; ++rank) {
      Monitor& monitor = *monitors[rank];
      for (int device = 0; device < 2; ++device) {
        threads.emplace_back([&] { EXPECT_TRUE(monitor.Get("table", 60) == values.back()); });
      }
      threads.emplace_back([&, rank] { monitor.Offer("round", values[rank]); });
    }
    EXPECT_TRUE(monitors[0]->TakeOffers("round", 60) == values);
    EXPECT_EQ(monitors[1]->Absent("round", 60), std::set<int>());
    monitors[0]->Put("table", values.back());
    threads.clear();
    for (const auto& monitor : monitors) monitor->Rejoin(600);
  }

  const std::jthread killer([&] { server.Kill(3); });
  EXPECT_EQ(monitors[0]->Get("table", 600), std::nullopt);
  EXPECT_TRUE(Contains(monitors[0]->FirstFault("init()").value_or(""), "rank 3 died"));
}

TEST(FaultMonitor, KeepsItsDeadlineIfTheCoordinatorDoesNotAnswer) {
  Monitors stopped({.hosts = {}, .timeout_seconds = 0.5}, 2);
  const std::shared_ptr<Monitor> monitor = stopped.Connect(0);
  const Participant members[] = {{0, 0}, {1, 0}};
  const Monitor::Wait wait(*monitor, {members, members[0], 1, 1, 1, "a call", "", members[1]}, 0);
  PollUntil([&] { return monitor->failed(); });
  EXPECT_TRUE(Contains(monitor->Error("a call").message(), "has waited 0.5 s for rank 1,"));
}

TEST(FaultFuzz, AMonitorGoesOnListeningAfterAnyLineWithinTheLimit) {
  const std::vector<std::string> samples = {"heartbeat\t0\t1-2,5\tnames\t0\t1",
                                            "verdict\t0\tone {call}\\n another [kind=died ranks=1]",
                                            "release\t0",
                                            "heartbeat",
                                            "",
                                            "value\t0\tkey\tvalue",
                                            "offer\t0\tkey\tvalue",
                                            "absent\t0\tkey\t1-2"};
  for (u64 seed = 0; seed < 4; ++seed) {
    const SocketPair pair;
    const auto monitor = Monitor::Connect({}, 8, pair.ends[0], "node-a:1");
    Fuzzer fuzzer(seed);
    for (int line = 0; line < 1500; ++line) {
      ASSERT_TRUE(WriteAll(pair.ends[1], fuzzer.Mutant(samples).substr(0, 8000) + "\n"));
      EXPECT_LT(monitor->FirstFault("call").value_or("").size(), 20'000u);
    }
    ASSERT_TRUE(WriteAll(pair.ends[1], "heartbeat\t0\t7\tthe last\t0\t0\n"));
    PollUntil([&] { return monitor->QuietRanks().second == "the last"; });
    close(pair.ends[1]);
  }
}

TEST(FaultFuzz, AMonitorGivesUpOnALineBeyondTheLimit) {
  const SocketPair pair;
  const auto monitor = Monitor::Connect({}, 2, pair.ends[0], "node-a:1");
  WriteAll(pair.ends[1], std::string(2 * kMaxLineBytes, 'x'));
  EXPECT_TRUE(monitor->WaitForOthers(60));
  EXPECT_TRUE(monitor->FirstFault("call").value_or("").starts_with("the coordinator at node-a:1"));
  close(pair.ends[1]);
}

TEST(FaultFuzz, TheServerEndsWithItsRanksWhateverTheySend) {
  std::vector<std::string> samples = {"group\t1\t3\t0-2", "group\t2\t2\t0,2",
                                      "resume\t1\t1",     "retry\t1",
                                      "left\t1\t5\t2\t6", "done",
                                      "failed\thow",      "blocked\t9000000\t9000000\t1000000"};
  samples.insert(samples.end(), {"tally\t1\t2\t1\t2\t2\tlast\tfirst", "calls\t1\t7",
                                 "standing\t0\trecv\t2\t1\t0-2", "put\tk\tv", "get\tk",
                                 "offer\tk\tv", "absent\tk"});
  for (int symptom = 0; symptom <= static_cast<int>(kTimedOut); ++symptom) {
    for (const char* rest : {"\t0\t1\t0\t0\t2\t0", "\t1\t1\t7\t5\t1\t1", "\t0\t2\t7\t6\t2\t0"}) {
      samples.push_back("report\t" + std::to_string(symptom) + rest +
                        "\t1000\t0\tname\tcall\\tline\tdetail");
    }
  }
  const SocketPair pairs[3];
  int verdicts = 0;
  Server server({}, {{pairs[0].ends[0]}, {pairs[1].ends[0]}, {pairs[2].ends[0]}},
                [&](const Verdict& verdict) { verdicts += verdict.text.size() < 100'000; });
  std::thread serving([&] { server.Run(); });
  Fuzzer fuzzer(1);
  for (int world = 1; world <= 200; ++world) {  // A world's first verdict ends its reports.
    for (const SocketPair& pair : pairs) {
      std::string lines = "join\t" + std::to_string(world) + "\n" + samples[0] + "\n";
      for (int i = 0; i < 6; ++i) lines += fuzzer.Mutant(samples).substr(0, 8000) + "\n";
      ASSERT_TRUE(WriteAll(pair.ends[1], lines));
    }
    usleep(1000);
  }
  for (const SocketPair& pair : pairs) close(pair.ends[1]);
  serving.join();
  EXPECT_GT(verdicts, 0);
}

}  // namespace
}  // namespace jaxcoll::fault
