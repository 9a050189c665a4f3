// What the ranks' monitors and the coordinator's server say to each other.
//
// From a rank:
//   heartbeat
//   group ID SIZE RANKS       once, before its first report in that group
//   report ...                a Report
//   resume DEVICE GROUP       that wait is over
//   retry DEVICE              that participant has begun a call after one that it refused
//   blocked SECONDS IDLE TIMEOUT   the program waits inside JAX; 0 seconds when it no longer does
//   tally PEER ...            a Tally that has changed, before `standing` or `left`
//   calls GROUP CALLS         how many it has begun there in process mode, before `standing`
//   standing ...              a Standing, during a wait in process mode. It holds until `resume`.
//   left (GROUP CALLS)...     its engines have stopped, after so many calls in each group
//   done                      it has finished, and waits for the others
//   failed HOW                nobody should wait for it
//   verdict TEXT              a Verdict that needs no other rank's view, as during start-up
//   join GENERATION           it has closed one world and begins the next
//   put KEY VALUE             these four are for the world's store: see store.h
//   get KEY                   answered by `value`, once a rank has put the key
//   offer KEY VALUE           once every rank has made one, rank 0 is sent them all
//   absent KEY                asks which ranks have made no offer
// From the server, with the generation as the first field:
//   heartbeat QUIET NAMES LOCAL FINISHED   the ranks that send no heartbeats, and their names; the
//                             ranks on the server's host; and whether any rank has finished
//   warning TEXT
//   verdict TEXT
//   release                   there is no rank left to wait for
//   value KEY VALUE
//   offer KEY VALUE           one for each rank, in order
//   absent KEY RANKS
//
// Raise VERSION in jaxcoll/_src/runtime/network/protocol.py with any change.
#pragma once

#include <algorithm>
#include <optional>

#include "fault/blame.h"
#include "fault/connection.h"
#include "fault/standing.h"

namespace jaxcoll::fault {

// After this long without a heartbeat, the other end is probably stopped or cut off.
inline constexpr double kQuietSeconds = 2.5;

// After this long, nobody waits for it any more.
inline double SilenceLimit(double timeout_seconds) { return std::max(timeout_seconds, 5.0); }

// A wait that lasts this long warns, once.
inline double WarningSeconds(double timeout_seconds) { return std::min(60.0, timeout_seconds / 2); }

inline constexpr size_t kMaxTextBytes = 16 << 10;  // Of each text in a report.

enum class Symptom {
  kMismatch,   // A signature differs. Every member that sees so reports its own call.
  kPeerLost,   // The connection to the peer has broken. The detail is the transport's reason.
  kError,      // Anything else, such as an error from NCCL. The detail has the cause and the fix.
  kAbandoned,  // This process leaves during the call. The detail, if any, is how, to follow "it".
  kRefused,    // The whole group refuses the call's arguments. The detail is that error.
  // The monitor sends these for a Monitor::Wait.
  kWaiting,
  kSlow,
  kTimedOut,
};

// As the sequence number of a send or recv. Those of collectives count from 1.
inline constexpr u64 kMessageSequence = 0;

// One participant's view of one call. An engine builds it only off the fast path.
struct Report {
  std::span<const Participant> members;  // Read only while the report is handed over.
  Participant self;
  u64 group;  // HashMembers. Engines that count their calls separately must use different values.
  u64 sequence, signature;
  std::string name, description;  // NameCall, and DescribeCallAndSource.

  // Without one, a wait is for each member that does not wait in the same call.
  std::optional<Participant> peer = {};
  double timeout_seconds = 0;  // 0 is the job's.
  bool follows_refusal = false;

  Symptom symptom = Symptom::kWaiting;
  std::string detail = {};

  // Its peers make other calls than this one. The detail of its kMismatch is the whole verdict.
  bool is_message() const { return sequence == kMessageSequence; }
};

// The job's first fault.
struct Verdict {
  // In a text, stands for whatever the reader was doing.
  static constexpr char kOwnCall[] = "{call}";

  std::string text;  // It ends with the tag that gives the kind and the ranks.

  // Whether a process has ended by itself. Calls whose part it had done may then still finish.
  bool is_loss() const { return text.find(kOwnCall) != text.npos; }
  // Whether it fails even a rank that has finished, since no call may be left to raise it.
  bool is_late() const { return text.find(" [kind=unreceived") != text.npos; }
  std::string TextFor(const std::string& call) const;
};

void AppendReport(const Report& report, Message* message);
Message TallyMessage(int peer, const Tally& tally);
Message StandingMessage(const Standing& standing);

// Reads a message's fields in turn. One that is missing or out of range makes it not ok.
class FieldReader {
 public:
  FieldReader(const Message& message, int job_size) : message_(message), job_size_(job_size) {}

  bool ok() const { return ok_; }
  bool at_end() const { return next_ >= message_.size(); }

  std::string Text(size_t max_bytes = 4 * kMaxTextBytes);
  u64 Number(u64 max = ~u64{0});
  double Seconds();
  i32 Device();
  int Rank() { return static_cast<int>(Number(job_size_ - 1)); }
  std::set<int> Ranks();
  Report ReadReport(int rank);
  Tally ReadTally();  // After the peer.
  Standing ReadStanding();

 private:
  const Message& message_;
  const int job_size_;
  size_t next_ = 1;
  bool ok_ = true;
};

std::string SecondsField(double seconds);
std::string DeviceField(i32 device);

}  // namespace jaxcoll::fault
