// SPDX-License-Identifier: Apache-2.0
// Adding groups to an optimizer: prepare, agree among ranks, and only then change it.

#include "device/region.hpp"
#include "kernels/kernels.hpp"
#include "plan/batches.hpp"
#include "search/checks.hpp"
#include "search/search.hpp"
#include "state/pieces.hpp"
#include "state/sharing.hpp"
#include "step/engine.hpp"

#include <utility>

namespace fusestep::detail {
namespace {

/// Everything that adding groups changes, built apart so that a failure changes nothing.
struct Addition {
  TensorList list{};
  Loads loads{};
  std::vector<StateBuffers> buffers{};
  DeviceTables tables{};
  Updater updater{};
  std::unique_ptr<Pipeline> pipeline{};
  Overlap overlap{};
  std::shared_ptr<Search> search{};
};

std::optional<SearchSettings> search_of(const TensorList& list) {
  return list.groups().empty() ? std::nullopt : list.groups().front().search();
}

Addition prepare_addition(const OptimizerState& state, TensorList larger) {
  const Device& device = state.device;
  Addition addition{.list = std::move(larger), .loads = state.loads};
  const TensorList& list = addition.list;
  const std::size_t count = list.tensors().size();
  TableContents contents{.control = state.read_control(),
                         .tensors = state.tables.tensors.read(device),
                         .bindings = list.bindings(),
                         .progress = state.tables.progress.read(device),
                         .is_sharded = state.distribution().is_sharded};
  contents.progress.resize(count);
  // The latest step's norms are lost with the old Updater.
  contents.control.call.takes_tensor_norms = false;
  for (const GroupEntry& group : list.groups()) contents.groups.push_back(group.record());

  addition.buffers = make_state_buffers(device, list, state.distribution(), state.settings,
                                        contents.tensors, addition.loads);
  for (std::size_t tensor = state.list.tensors().size(); tensor < count; ++tensor) {
    contents.progress[tensor].following = contents.tensors[tensor].followers;
  }
  for (StateBuffers& buffers : addition.buffers) {
    if (state.window.exists && state.needs_window(buffers)) {
      buffers.window = allocate_window(device, buffers, contents.tensors);
    }
  }
  std::vector<std::int64_t> sizes(count);
  std::vector<const ShardedTensors*> sets;
  for (const auto* all : {&state.buffers, &std::as_const(addition.buffers)}) {
    for (const StateBuffers& buffers : *all) {
      sets.push_back(&buffers);
      for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
        sizes[buffers.tensors[k]] = buffers.sizes[k];
      }
    }
  }
  if (contents.is_sharded)
    contents.whole_chunks = plan_whole_tensors(sizes, device.tuning().chunk_size);
  addition.updater = Updater(device, list, contents);
  addition.tables = DeviceTables(device, contents);
  if (search_of(list)) addition.search = std::make_shared<Search>(state, list, contents.tensors);
  if (contents.is_sharded) {
    addition.pipeline =
        state.exchange->jobs().pipeline().planned_for(device, sets, state.buffers.size());
    addition.overlap = make_overlap(*addition.pipeline, count, state.distribution().overlaps);
  }
  return addition;
}

}  // namespace

void add_groups(Engine& engine, std::string_view call, std::span<const Group> groups) {
  FUSESTEP_REGION("add_groups");
  OptimizerState& state = engine.state;
  const std::size_t first = state.list.tensors().size();
  TensorList list;
  const auto check = [&] {
    state.check_between_steps(call);
    state.check_averages_are_out(call);
    state.exchange->check_is_sound(call);
    list = state.list.with(state.device, groups);
    check_for_search(state, list);
  };
  state.channel().agree(call, check,
                        [&] { return list.describe(state.list.groups().size(), first); });
  match_pieces(*state.exchange, list, first);
  if (search_of(list).value_or(SearchSettings{}).is_dense) check_matrix_fits(state, list);
  Addition addition;
  const auto prepare = [&] {
    addition = prepare_addition(state, std::move(list));
    state.buffers.reserve(state.buffers.size() + addition.buffers.size());
  };
  state.channel().agree(call, prepare, [] { return ""; });

  settle_jobs(state);
  state.device.wait("FuseStep::Optimizer::replace_tables");
  const auto first_tensor = static_cast<std::int64_t>(first);
  for (const GroupEntry& group :
       std::span(addition.list.groups()).subspan(state.list.groups().size())) {
    state.given.add_group(group);
  }
  state.inputs_are_checked = state.inputs_are_checked && groups.empty();
  state.list = std::move(addition.list);
  state.list.use_views(state.distribution().is_sharded ? Use::writes_weights : Use::reads_weights);
  if (state.tables.were_captured) {
    state.tables.disarm(state.device);
    state.retired_tables.push_back(std::move(state.tables));
    engine.retired.emplace_back(std::move(engine.updater), state.callers_counts);
  }
  state.tables = std::move(addition.tables);
  state.loads = std::move(addition.loads);
  if (state.search) {
    addition.search->numbers = state.search->numbers;
    addition.search->window_loss = state.search->window_loss;
    addition.search->start_again();
  }
  state.search = std::move(addition.search);
  engine.updater = std::move(addition.updater);
  if (!state.window.folded.empty()) state.window.folded.resize(state.list.tensors().size());
  for (StateBuffers& buffers : addition.buffers) state.buffers.push_back(std::move(buffers));
  if (addition.pipeline) {
    state.window.in_window.resize(state.list.tensors().size());
    state.exchange->jobs().replace_pipeline(std::move(addition.pipeline));
    state.overlap = std::move(addition.overlap);
    prepare_callers_arrays(state, first);
    broadcast_weights(state);
  }
  const Range chunks{.end = state.tables.owned_chunks()};
  launch_refresh_masters(state.device, state.tables.owned(), chunks, first_tensor);
  state.device.wait("FuseStep::Optimizer::ready");
}

}  // namespace fusestep::detail
