#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "bindings/python/bindings.h"
#include "fault/heartbeat.h"
#include "fault/monitor.h"
#include "fault/stack_sample.h"
#include "runtime/service_relay.h"

namespace jaxcoll {

namespace nb = nanobind;

namespace {

// An error in one of Python's exit handlers cannot change the status.
void FailAtExit() {
  on_exit(
      [](int status, void*) {
        std::fflush(nullptr);
        if (status == 0) _exit(1);
      },
      nullptr);
}

// A text can quote the user's file names, which need not be UTF-8.
nb::bytes AsBytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <typename Function>
auto WithoutGil(Function function) {
  const nb::gil_scoped_release released;
  return function();
}

void BindStore(nb::class_<fault::Monitor>& monitor) {
  using fault::Monitor;
  using Key = const std::string&;
  monitor
      .def("put", [](Monitor& self, Key key, nb::bytes value) { self.Put(key, FromBytes(value)); })
      .def("get",
           [](Monitor& self, Key key, double seconds) -> std::optional<nb::bytes> {
             const auto value = WithoutGil([&] { return self.Get(key, seconds); });
             return value ? std::optional(AsBytes(*value)) : std::nullopt;
           })
      .def("offer",
           [](Monitor& self, Key key, nb::bytes value) { self.Offer(key, FromBytes(value)); })
      .def("take_offers",
           [](Monitor& self, Key key, double seconds) -> std::optional<std::vector<nb::bytes>> {
             const auto offers = WithoutGil([&] { return self.TakeOffers(key, seconds); });
             if (!offers) return {};
             std::vector<nb::bytes> values;
             for (const std::string& offer : *offers) values.push_back(AsBytes(offer));
             return values;
           })
      .def("absent", &Monitor::Absent, nb::call_guard<nb::gil_scoped_release>());
}

void BindMonitor(nb::module_& module) {
  using fault::Monitor;
  using Shared = std::shared_ptr<Monitor>;
  nb::class_<Monitor> bound(module, "Monitor");
  BindStore(bound);
  bound.def_prop_ro("coordinator", &Monitor::coordinator)
      .def_static("alone",
                  [](std::string host, double timeout) {
                    return Monitor::Alone({0, {std::move(host)}, timeout});
                  })
      .def_static("connect",
                  [](int socket, std::string coordinator, int rank, int size, double timeout) {
                    return Monitor::Connect({rank, {}, timeout}, size, socket, coordinator);
                  })
      .def_static("connect_until_exit",
                  [](int socket, std::string coordinator, int rank, int size, double timeout) {
                    Shared monitor =
                        Monitor::Connect({rank, {}, timeout}, size, socket, coordinator);
                    Monitor::HoldUntilExit(monitor);
                    return monitor;
                  })
      .def("first_fault",
           [](const Monitor& self, const std::string& step) {
             return AsBytes(self.FirstFault(step).value_or(""));
           })
      .def("take_late_fault",
           [](Monitor& self) { return AsBytes(self.TakeLateFault().value_or("")); })
      .def("declare", &Monitor::Declare)
      .def("abort", &Monitor::Abort)
      .def("is_anyone_missing", &Monitor::IsAnyoneMissing)
      .def("report_blocked", &Monitor::ReportBlocked)
      .def("note_threads", &Monitor::NoteThreads)
      .def("set_hosts", &Monitor::SetHosts)
      .def("quiet_ranks", &Monitor::QuietRanks)
      .def("silence", &Monitor::Silence)
      .def("leave", &Monitor::Leave)
      .def("finish", &Monitor::Finish)
      .def("fail", &Monitor::Fail)
      .def("wait_for_others", &Monitor::WaitForOthers, nb::call_guard<nb::gil_scoped_release>())
      .def("rejoin", &Monitor::Rejoin);
}

void BindServer(nb::module_& module) {
  using fault::Server;
  nb::class_<Server>(module, "FaultServer")
      .def("__init__",
           [](Server* self, const std::vector<std::pair<int, bool>>& sockets,
              std::vector<std::string> hosts, double timeout, nb::callable on_verdict) {
             std::vector<Server::Rank> ranks;
             for (const auto& [socket, remote] : sockets) ranks.push_back({socket, remote});
             new (self) Server({0, std::move(hosts), timeout}, ranks,
                               [on_verdict](const fault::Verdict& verdict) {
                                 const nb::gil_scoped_acquire gil;
                                 on_verdict(AsBytes(verdict.TextFor("the job")));
                               });
           })
      .def("run", &Server::Run, nb::call_guard<nb::gil_scoped_release>())
      .def("stop", &Server::Stop);
}

}  // namespace

void BindFaults(nb::module_& module) {
  BindMonitor(module);
  BindServer(module);
  nb::class_<fault::Heartbeat>(module, "Heartbeat")
      .def(nb::init<int, double>())
      .def("stop", &fault::Heartbeat::Stop);
  module.def("libraries_of_waiting_thread", fault::LibrariesOfWaitingThread,
             nb::call_guard<nb::gil_scoped_release>());
  module.def("relay_to_service", [](const std::string& name, const std::string& host, int port,
                                    nb::bytes key, u64 from, u64 to, u64 channel) {
    ServiceRoute service{.address = {}, .key = {}, .route = {from, to, channel}};
    std::string_view(key.c_str(), key.size())
        .copy(reinterpret_cast<char*>(service.key.data()), service.key.size());
    ThrowIfFailed(auth::Address::Parse(host, port, &service.address));
    ThrowIfFailed(RelayToService(name, service));
  });
  module.def("fail_at_exit", FailAtExit);
}

}  // namespace jaxcoll
