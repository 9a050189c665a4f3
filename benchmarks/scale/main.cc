// Runs the net engine's algorithms on a small and a large cluster, over a transport that counts.
// It fails if a result is wrong, if the busiest participant's costs grow faster than the
// algorithm's theory, or if `jaxcoll plan`'s model gives other bytes than were counted.
//
//   scale [SMALL LARGE]    two powers of two from 128 to 1024
#include <malloc.h>
#include <sys/prctl.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "cases.h"
#include "support/counted_cluster.h"

// AddressSanitizer and ThreadSanitizer replace malloc.
extern "C" [[gnu::weak]] size_t __sanitizer_get_current_allocated_bytes();

namespace jaxcoll {
namespace {

constexpr int kOnAHost = 8, kInARack = 32;
// For terms such as (N - 1) / N, and for those that do not grow.
constexpr double kSlack = 1.1;

struct Costs {
  double bytes = 0, messages = 0, peers = 0, buffers = 0;
  bool is_right = true, is_as_planned = true;
};

size_t HeapBytes() {
  if (__sanitizer_get_current_allocated_bytes) return __sanitizer_get_current_allocated_bytes();
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

class Job {
 public:
  Job(int members, int most)
      : layout_{members, kOnAHost, kInARack},
        cluster_(CountedCluster::Locate(layout_), 8 * kCacheLine * most) {}

  int members() const { return layout_.members; }

  Costs Count(const Case& each) {
    Costs costs;
    const Scheme* scheme = each.scheme();
    const NetworkReport report = cluster_.Run([&](int member, net::Dispatcher& dispatcher) {
      const Side side(each, member, members());
      JAXCOLL_TRY(scheme && !each.compressed ? dispatcher.Run(side.call(), *scheme)
                                             : dispatcher.Run(side.call()));
      return side.IsRight() ? Status() : Status::Error("a wrong result");
    });
    for (const std::string& error : report.errors) {
      if (!error.empty() && std::exchange(costs.is_right, false)) std::puts(error.c_str());
    }
    for (const MemberReport& member : report.members) {
      const auto raise = [](double& most, u64 one, u64 other = 0) {
        most = std::max<double>(most, std::max(one, other));
      };
      raise(costs.bytes, member.bytes_sent, member.bytes_received);
      raise(costs.messages, member.messages_sent, member.messages_received);
      raise(costs.peers, member.peers);
      raise(costs.buffers, member.buffer_bytes);
    }
    if (scheme == nullptr) return costs;
    const Forecast plan =
        Predict(*scheme, each.block_bytes, layout_, {}, {each.compressed ? WireShare() : 1});
    const bool inwards = each.kind == Kind::kReduce;
    costs.is_as_planned = std::abs(plan.host_bytes - report.Outflow(kOnAHost, inwards)) < 0.5 &&
                          std::abs(plan.rack_bytes - report.Outflow(kInARack, inwards)) < 0.5;
    return costs;
  }

  // The most that one participant's algorithms hold between calls. This ends the job.
  double FreeState() {
    size_t most = 0, before = HeapBytes();
    for (int member = 0; member < members(); ++member) {
      cluster_.Destroy(member);
      const size_t after = HeapBytes();
      most = std::max(most, std::exchange(before, after) - after);
    }
    return most;
  }

 private:
  const Layout layout_;
  CountedCluster cluster_;
};

class Table {
 public:
  Table(int small, int large) : small_(small), large_(large) {}

  bool has_failed() const { return has_failed_; }

  // Prints both amounts and their theory, with a mark if they outgrow it.
  void Grows(double before, double after, Growth theory) {
    const double allowed = theory == Growth::kLinear        ? 1.0 * large_ / small_
                           : theory == Growth::kLogarithmic ? std::log2(large_) / std::log2(small_)
                                                            : 1;
    const char* names[] = {"1", "log N", "N"};
    std::printf(" %7.4g %7.4g %-5s%s", before, after, names[static_cast<int>(theory)],
                Require(after <= before * allowed * kSlack) ? " " : "!");
  }

  void Row(const Case& each, const Costs& before, const Costs& after) {
    const std::string name =
        std::string(Traits(each.kind).name) + " " + each.name + (each.compressed ? " bf16" : "");
    const double block = each.block_bytes;
    std::printf("%-30s", name.c_str());
    Grows(before.bytes / block, after.bytes / block, each.bytes);
    Grows(before.messages, after.messages, each.messages);
    Grows(before.peers, after.peers, each.messages);
    Grows(before.buffers / block, after.buffers / block, each.bytes);
    const bool as_planned = Require(before.is_as_planned && after.is_as_planned);
    std::printf(" %s%s\n",
                !each.scheme() ? "-"
                : as_planned   ? "equal"
                               : "DIFFERS",
                Require(before.is_right && after.is_right) ? "" : " FAILED");
    std::fflush(stdout);
  }

 private:
  bool Require(bool holds) {
    has_failed_ |= !holds;
    return holds;
  }

  const int small_, large_;
  bool has_failed_ = false;
};

bool Compare(int small, int large) {
  std::printf(
      "The busiest of %d and of %d participants, %d on a host and %d in a rack, and the growth "
      "that\n"
      "theory allows. Bytes and messages are those sent or received, whichever are more. Buffers\n"
      "are what a call stages and has yet to read. Bytes and buffers are multiples of one "
      "block.\n\n"
      "%-30s %-22s %-22s %-22s %-22s %s\n",
      small, large, kOnAHost, kInARack, "", "          bytes", "       messages", "          peers",
      "        buffers", "plan's bytes");
  Table table(small, large);
  Job before(small, large), after(large, large);
  for (const Case& each : ListCases(large)) table.Row(each, before.Count(each), after.Count(each));
  std::printf("\n%-30s", "KiB kept between calls");
  table.Grows(before.FreeState() / 1024, after.FreeState() / 1024, Growth::kLinear);
  std::puts(table.has_failed() ? "\nFailed: see the rows with !, DIFFERS or FAILED." : "");
  return !table.has_failed();
}

}  // namespace
}  // namespace jaxcoll

int main(int argc, char** argv) {
  const unsigned small = argc == 3 ? std::atoi(argv[1]) : 128;
  const unsigned large = argc == 3 ? std::atoi(argv[2]) : 1024;
  if ((argc != 1 && argc != 3) || small < 128 || large <= small || large > 1024 ||
      !std::has_single_bit(small) || !std::has_single_bit(large)) {
    std::fputs("usage: scale [SMALL LARGE], with two powers of two from 128 to 1024\n", stderr);
    return 2;
  }
  prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);  // Most of each staging buffer is never touched.
  return jaxcoll::Compare(small, large) ? 0 : 1;
}
