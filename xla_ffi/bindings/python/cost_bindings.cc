// The topology, and the cost model for `jaxcoll plan`.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/bindings.h"
#include "cpu/algorithms/cost_model.h"

namespace jaxcoll {
namespace {

Topology ToTopology(const std::vector<std::pair<int, int>>& racks_and_hosts) {
  std::vector<Location> locations;
  for (const auto& [rack, host] : racks_and_hosts) locations.push_back({rack, host});
  return Topology(locations);
}

}  // namespace

void BindCosts(nanobind::module_& module) {
  using Locations = std::vector<std::pair<int, int>>;
  module.def("members_by_host",
             [](const Locations& locations) { return ToTopology(locations).units(kHosts); });
  module.def("outermost_units", [](const Locations& locations) {
    const Topology topology = ToTopology(locations);
    return topology.units(topology.outermost());
  });

  using Sizes = std::array<int, 3>;
  using Triple = std::array<double, 3>;
  nanobind::list schemes;
  for (const Scheme& scheme : Schemes()) {
    if (scheme.kind == Kind::kAllreduce) schemes.append(scheme.name);
  }
  module.attr("schemes") = schemes;

  module.def("predict_allreduce", [](int scheme, double bytes, Sizes layout, Triple network,
                                     Triple codec, double partial) {
    const Forecast forecast =
        Predict(Schemes()[scheme], bytes, {layout[0], layout[1], layout[2]},
                {network[0], network[1], network[2]}, {codec[0], codec[1], codec[2]}, partial);
    return std::tuple(forecast.steps, forecast.host_bytes, forecast.rack_bytes, forecast.seconds,
                      forecast.limit);
  });
  module.def("choose_allreduce", [](double bytes, Sizes layout, double growth) {
    return &ChooseScheme(Kind::kAllreduce, bytes, {layout[0], layout[1], layout[2]},
                         AlgorithmFamily::kAuto, {}, growth) -
           Schemes().data();
  });
}

}  // namespace jaxcoll
