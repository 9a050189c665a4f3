// The coordinator's work when all ranks of a large job speak at once, counted at two sizes.
#include <gtest/gtest.h>

#include "fault/arbiter.h"
#include "fault/store.h"

namespace jaxcoll::fault {
namespace {

// All ranks but the last wait in one call, each for the next. The arbiter asks for a rank's silence
// whenever it looks at that rank, so those questions measure its work.
struct LargeJob {
  explicit LargeJob(int size)
      : size(size), late(size - 1), arbiter({}, size, [this](int rank) {
          ++looks;
          return rank == late ? silence_of_late : 0;
        }) {
    std::set<int> all;
    for (int rank = 0; rank < size; ++rank) all.insert(rank);
    arbiter.OnGroup(1, size, all);
  }

  std::optional<std::string> Tell(Symptom symptom, int rank) {
    Report report{{}, {rank, kWholeProcess}, 1, 7, 0, "allreduce", ""};
    report.peer = {rank + 1, kWholeProcess};
    report.timeout_seconds = 600;
    report.symptom = symptom;
    return arbiter.OnReport(report);
  }
  void AllWait() {
    for (int rank = 0; rank < late; ++rank) {
      Tell(Symptom::kWaiting, rank);
      arbiter.OnCalls(rank, 1, 7);
      arbiter.OnStanding(rank, {});
    }
  }
  std::string VerdictAt(double now) {
    arbiter.Tick(now);
    return arbiter.verdict() ? arbiter.verdict()->text : "";
  }

  const int size, late;
  u64 looks = 0;
  double silence_of_late = 0;
  Arbiter arbiter;
};

void ExpectLinear(const std::function<void(LargeJob&)>& scenario) {
  LargeJob small(128), large(1024);
  scenario(small);
  scenario(large);
  EXPECT_GT(small.looks, 0u);
  EXPECT_LE(large.looks, 10 * small.looks);
}

TEST(FaultScale, AllAreWarnedOfOneLateRank) {
  ExpectLinear([](LargeJob& job) {
    job.AllWait();
    const std::string name = "for rank " + std::to_string(job.late) + ".";
    for (int rank = 0; rank < job.late; ++rank) {
      ASSERT_NE(job.Tell(Symptom::kSlow, rank)->find(name), std::string::npos);
    }
  });
}

TEST(FaultScale, AChainOfWaitsIsNoCycleUntilItCloses) {
  ExpectLinear([](LargeJob& job) {
    job.AllWait();
    EXPECT_EQ(job.VerdictAt(1), "");
    job.arbiter.OnStanding(job.late, {false, "recv", {}, true, {0}});
    EXPECT_TRUE(job.VerdictAt(2).starts_with("deadlock: a cycle of waits, rank 0 -> rank "));
  });
}

TEST(FaultScale, AChainOfReceivesEndsAtARankThatGoesOn) {
  ExpectLinear([](LargeJob& job) {
    for (int rank = 0; rank < job.late; ++rank) {
      job.arbiter.OnStanding(rank, {false, "recv", {}, true, {rank + 1}});
    }
    EXPECT_EQ(job.VerdictAt(1), "");
    job.arbiter.OnStanding(job.late, {false, "recv", {}, true, {0}});
    const std::string verdict = job.VerdictAt(2);
    EXPECT_TRUE(verdict.ends_with("[kind=deadlock ranks=0-" + std::to_string(job.late) + "]"));
    EXPECT_LT(verdict.size(), 2000u);
  });
}

TEST(FaultScale, AllMeetAnError) {
  ExpectLinear([](LargeJob& job) {
    for (int rank = 0; rank < job.late; ++rank) job.Tell(Symptom::kError, rank);
    EXPECT_TRUE(job.VerdictAt(1).ends_with("[kind=error ranks=0]"));
  });
}

TEST(FaultScale, AllWaitInJaxForAStoppedRank) {
  ExpectLinear([](LargeJob& job) {
    for (const double seconds : {3, 600}) {
      EXPECT_EQ(job.VerdictAt(job.silence_of_late = seconds), "");
      for (int rank = 0; rank < job.late; ++rank) {
        EXPECT_EQ(job.arbiter.OnBlocked(rank, seconds, seconds, 600).has_value(), seconds == 3);
      }
    }
    EXPECT_TRUE(job.VerdictAt(601).ends_with("timeout ranks=" + std::to_string(job.late) + "]"));
  });
}

TEST(FaultScale, OfThoseThatHaveLeftTheOneWithTheFewestCallsIsBlamed) {
  LargeJob job(64);
  job.Tell(Symptom::kWaiting, 0);
  for (int rank = 1; rank < 40; ++rank) job.arbiter.OnLeave(rank, {{1, 7}});
  EXPECT_EQ(job.VerdictAt(1), "");
  job.arbiter.OnLeave(50, {{1, 6}});
  EXPECT_TRUE(job.VerdictAt(2).ends_with("[kind=left ranks=50]"));
}

TEST(FaultStore, SendsAValueOnceToEachWhoAsksAndTheOffersToRankZero) {
  std::map<int, std::string> sent;
  StoreServer store(4, 5, [&](int rank, std::string_view lines) { sent[rank] += lines; });
  using Sent = decltype(sent);
  EXPECT_FALSE(store.Handle(0, {"put", "no value"}));
  store.Handle(1, {"get", "key"});
  for (const char* value : {"a\tb", "again"}) store.Handle(0, {"put", "key", value});
  store.Handle(3, {"get", "key"});
  const std::string line = "value\t5\tkey\ta\\tb\n";
  EXPECT_EQ(std::exchange(sent, {}), (Sent{{1, line}, {3, line}}));

  for (const int rank : {3, 0, 1, 2}) {
    store.Handle(rank, {"offer", "x", std::to_string(rank)});
    store.Handle(2, {"absent", "x"});
  }
  EXPECT_EQ(sent, (Sent{{0, "offer\t5\tx\t0\noffer\t5\tx\t1\noffer\t5\tx\t2\noffer\t5\tx\t3\n"},
                        {2,
                         "absent\t5\tx\t0-2\nabsent\t5\tx\t1-2\nabsent\t5\tx\t2\n"
                         "absent\t5\tx\t\n"}}));
}

}  // namespace
}  // namespace jaxcoll::fault
