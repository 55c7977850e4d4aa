// SPDX-License-Identifier: Apache-2.0
#include "search/checks.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <string>

namespace fusestep::detail {
namespace {

void check_tensor(const TensorEntry& tensor, const GroupEntry& group,
                  const SearchSettings& search) {
  if (is_16_bit_float(tensor.weight_type)) {
    throw Error(tensor.context() + "the weight has 16 bits, expected fp32 or fp64 for the rule " +
                std::string(group.rule.name()));
  }
  for (std::size_t k = 0; k < 2 && search.is_dense && tensor.cells; ++k) {
    if (tensor.cells->views.at(k).given)
      group.refuse_in_search(tensor.context(), CellViews::roles.at(k));
  }
}

}  // namespace

void check_for_search(const OptimizerState& state, std::size_t first_new) {
  const TensorList& list = state.list;
  const auto& groups = list.groups();
  const auto first =
      std::find_if(groups.begin() + static_cast<std::ptrdiff_t>(state.search ? 0 : first_new),
                   groups.end(), [](const GroupEntry& each) { return each.search().has_value(); });
  if (first == groups.end()) return;
  const SearchSettings search = first->search().value();
  for (const GroupEntry& group : groups) {
    if (group.search() == search) continue;
    throw Error(group.context() +
                (group.rule.name() == first->rule.name()
                     ? "its rule has other settings, expected those"
                     : "the rule is " + std::string(group.rule.name()) + ", expected " +
                           std::string(first->rule.name()) + ", the rule") +
                " of group " + quote(first->name) + ": all groups share one search");
  }
  for (const TensorEntry& tensor : list.tensors()) check_tensor(tensor, *first, search);
  const StepSettings& settings = state.settings;
  if (settings.clip_norm != infinity) first->refuse_in_search("option ", "clip_norm");
  if (settings.scales_loss) first->refuse_in_search("option ", "loss_scaling");
  if (settings.measures) first->refuse_in_search("option ", "skip_non_finite");
}

void check_step_for_search(const OptimizerState& state, const StepOptions& options,
                           bool takes_gradients, bool is_whole_step) {
  if (!state.search) return;
  const GroupEntry& group = state.list.groups().front();
  if (!is_whole_step) group.refuse_in_search("", "measure");
  if (options.loss_scale.impl_record().given) group.refuse_in_search("", "loss_scale");
  if (options.overflow.impl_record().given) group.refuse_in_search("", "overflow");
  if (options.tensor_norms) group.refuse_in_search("", "tensor_norms");
  if (state.device.is_capturing()) group.refuse_in_search("", "a step in a graph");
  if (takes_gradients && !options.loss) {
    throw Error("the step has no loss, expected the loss at the present weights for the rule " +
                std::string(group.rule.name()));
  }
}

Search& search_for(const OptimizerState& state, std::string_view call) {
  if (!state.search) throw Error(std::string(call) + " is for the rules lbfgs and broyden alone");
  return *state.search;
}

}  // namespace fusestep::detail
