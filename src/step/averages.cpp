// SPDX-License-Identifier: Apache-2.0
// Optimizer::swap_averages.

#include "device/region.hpp"
#include "kernels/kernels.hpp"
#include "state/replicas.hpp"
#include "state/sharing.hpp"
#include "step/engine.hpp"

#include <fusestep/error.hpp>

#include <algorithm>

namespace fusestep {

using namespace detail;

namespace {

/// Whether the weight cannot be kept in its average's place meanwhile.
bool is_set_aside(const TensorEntry& tensor) {
  const ArrayTable& table = *tensor.arrays;
  const bool would_round = is_16_bit_float(tensor.weight_type) && master_bytes(table.master) == 0;
  return table.form->evaluate != nullptr ||
         (would_round && table.find(TensorArray::average) != nullptr);
}

}  // namespace

void Optimizer::swap_averages() {
  OptimizerState& state = impl_engine().state;
  const bool swaps_in = !state.averages_are_swapped_in;
  WeightCopy aside;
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
    if (std::ranges::none_of(state.list.groups(), [](const GroupEntry& group) {
          return group.options.has_average || group.kind().has_own_average;
        })) {
      throw Error(call + ": no group has an average, expected one with that option");
    }
    if (swaps_in) aside = WeightCopy(state, true, &is_set_aside);
  };
  state.channel().agree(call, check, [] { return ""; });
  settle_jobs(state);
  state.list.use_views(Use::writes_weights);

  if (swaps_in) {
    compare_replicas(state, call);
    launch_start_state(state.device, state.tables.owned(), {.end = state.tables.owned_chunks()},
                       StartScope::following);
    aside.take(state);
    impl_engine().updater.evaluate(state);
  } else {
    state.swapped_out.put_back(state);
    state.device.wait("FuseStep::Optimizer::swap_averages");  // before that memory is freed
  }
  state.swapped_out = std::move(aside);
  launch_swap_averages(state.device, state.tables.owned(), state.tables.owned_chunks(), swaps_in);
  store_on_device(state.device, &state.tables.control.data()->refuses_steps, swaps_in);
  state.averages_are_swapped_in = swaps_in;
  share_weights(state);
}

}  // namespace fusestep
