// SPDX-License-Identifier: Apache-2.0
#include "state/averages.hpp"

#include "device/region.hpp"
#include "kernels/kernels.hpp"
#include "state/replicas.hpp"
#include "state/sharing.hpp"

#include <fusestep/error.hpp>

#include <algorithm>

namespace fusestep::detail {

void swap_averages(OptimizerState& state) {
  FUSESTEP_REGION("swap_averages");
  const std::string call = "swap_averages";
  const auto check = [&] {
    state.check_between_steps(call);
    state.check_undamaged(call);
    state.exchange->check_is_sound(call);
    if (state.device.is_capturing()) {
      throw Error("a graph is being captured, and cannot hold " + call +
                  "; call it outside the graph");
    }
    if (std::ranges::none_of(state.list.groups(),
                             [](const GroupEntry& group) { return group.options.has_average; })) {
      throw Error(call + ": no group has an average, expected one with that option");
    }
  };
  state.channel().agree(call, check, [] { return ""; });
  settle_jobs(state);
  state.list.use_views(Use::writes_weights);

  const bool swaps_in = !state.averages_are_swapped_in;
  if (swaps_in) {
    compare_replicas(state, call);
    launch_start_state(state.device, state.tables.owned(), {.end = state.tables.owned_chunks()},
                       StartScope::following);
  }
  launch_swap_averages(state.device, state.tables.owned(), state.tables.owned_chunks(), swaps_in);
  store_on_device(state.device, &state.tables.control.data()->refuses_steps, swaps_in);
  state.averages_are_swapped_in = swaps_in;
  share_weights(state);
}

}  // namespace fusestep::detail
