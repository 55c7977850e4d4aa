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

/// The state of the new tensors.
struct Addition {
  Loads loads{};
  std::vector<StateBuffers> buffers{};
  DeviceTables with_masters{};  ///< of those that have masters, if there are earlier tensors
};

/// What depends on all tensors, and so is built anew when there are more.
struct Plans {
  DeviceTables tables{};
  Updater updater{};
  std::unique_ptr<Pipeline> pipeline{};
  Overlap overlap{};
  std::shared_ptr<Search> search{};
};

std::optional<SearchSettings> search_of(const TensorList& list) {
  return list.groups().empty() ? std::nullopt : list.groups().front().search();
}

/// Whether the plans may be left to the next call that needs them, so that many groups in a row
/// take linear time. Ranks must agree on a failure, though, and that call might be in a graph.
bool plans_can_wait(const OptimizerState& state) {
  return !state.distribution().is_sharded && !state.device.can_capture() && !search_of(state.list);
}

/// Appends the new tensors' records.
Addition allocate_addition(const OptimizerState& state, std::vector<TensorRecord>& records) {
  const Device& device = state.device;
  const std::size_t first = records.size();
  Addition addition{.loads = state.loads};
  addition.buffers = make_state_buffers(device, state.list, state.distribution(), state.settings,
                                        records, addition.loads);
  for (StateBuffers& buffers : addition.buffers) {
    if (state.window.exists && state.needs_window(buffers))
      buffers.window = allocate_window(device, buffers, records);
  }
  if (first == 0) return addition;
  TableContents contents;
  for (std::size_t tensor = first; tensor < records.size(); ++tensor) {
    if (records[tensor][TensorArray::master] == nullptr) continue;
    append_chunks(contents.owned_chunks, static_cast<std::int32_t>(contents.tensors.size()),
                  records[tensor].owned, device.tuning().chunk_size);
    contents.tensors.push_back(records[tensor]);
    contents.bindings.push_back(state.list.bindings()[tensor]);
  }
  if (!contents.tensors.empty()) addition.with_masters = DeviceTables(device, contents);
  return addition;
}

Plans make_plans(const OptimizerState& state, const std::vector<TensorRecord>& records,
                 const std::vector<StateBuffers>& more_buffers) {
  const Device& device = state.device;
  const TensorList& list = state.list;
  TableContents contents{.control = state.read_control(),
                         .tensors = records,
                         .bindings = list.bindings(),
                         .progress = state.tables.progress.read(device),
                         .is_sharded = state.distribution().is_sharded};
  // The latest step's norms are lost with the old Updater.
  contents.control.call.takes_tensor_norms = false;
  for (const GroupEntry& group : list.groups()) contents.groups.push_back(group.record());
  for (const TensorRecord& record : std::span(records).subspan(contents.progress.size()))
    contents.progress.push_back({.following = record.followers});

  std::vector<std::int64_t> sizes(records.size());
  std::vector<const ShardedTensors*> sets;
  for (const auto* all : {&state.buffers, &more_buffers}) {
    for (const StateBuffers& buffers : *all) {
      sets.push_back(&buffers);
      for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
        sizes[buffers.tensors[k]] = buffers.sizes[k];
      }
    }
  }
  if (contents.is_sharded)
    contents.whole_chunks = plan_whole_tensors(sizes, device.tuning().chunk_size);
  Plans plans;
  plans.updater = Updater(device, list, contents);
  plans.tables = DeviceTables(device, contents);
  if (search_of(list)) plans.search = std::make_shared<Search>(state, list, contents.tensors);
  if (contents.is_sharded) {
    plans.pipeline =
        state.exchange->jobs().pipeline().planned_for(device, sets, state.buffers.size());
    plans.overlap = make_overlap(*plans.pipeline, records.size(), state.distribution().overlaps);
  }
  return plans;
}

void adopt_plans(Engine& engine, Plans plans) {
  OptimizerState& state = engine.state;
  state.device.wait("FuseStep::Optimizer::replace_tables");
  if (state.tables.were_captured) {
    state.tables.disarm(state.device);
    state.retired_tables.push_back(std::move(state.tables));
    engine.retired.emplace_back(std::move(engine.updater), state.callers_counts);
  }
  state.tables = std::move(plans.tables);
  engine.unplanned.reset();
  if (state.search) {
    plans.search->numbers = state.search->numbers;
    plans.search->window_loss = state.search->window_loss;
    plans.search->start_again();
  }
  state.search = std::move(plans.search);
  engine.updater = std::move(plans.updater);
  if (!state.window.folded.empty()) state.window.folded.resize(state.list.tensors().size());
  if (!plans.pipeline) return;
  state.window.in_window.resize(state.list.tensors().size());
  state.exchange->jobs().replace_pipeline(std::move(plans.pipeline));
  state.overlap = std::move(plans.overlap);
}

}  // namespace

void add_groups(Engine& engine, std::string_view call, std::span<const Group> groups) {
  FUSESTEP_REGION("add_groups");
  OptimizerState& state = engine.state;
  TensorList& list = state.list;
  const std::size_t first_group = list.groups().size();
  const std::size_t first = list.tensors().size();
  const bool was_planned = !engine.unplanned;
  Addition addition;
  std::optional<Plans> plans;
  try {
    const auto check = [&] {
      state.check_between_steps(call);
      state.check_averages_are_out(call);
      state.exchange->check_is_sound(call);
      list.append(state.device, groups);
      check_for_search(state, first_group);
    };
    state.channel().agree(call, check, [&] { return list.describe(first_group, first); });
    match_pieces(*state.exchange, list, first);
    if (search_of(list).value_or(SearchSettings{}).is_dense) check_matrix_fits(state, list);
    const auto prepare = [&] {
      if (was_planned) engine.unplanned = state.tables.tensors.read(state.device);
      make_room(*engine.unplanned, list.tensors().size() - first);
      addition = allocate_addition(state, *engine.unplanned);
      make_room(state.buffers, addition.buffers.size());
      if (first == 0 || !plans_can_wait(state))
        plans = make_plans(state, *engine.unplanned, addition.buffers);
    };
    state.channel().agree(call, prepare, [] { return ""; });
  } catch (...) {
    list.keep_groups(first_group);
    if (engine.unplanned) engine.unplanned->resize(first);
    if (was_planned) engine.unplanned.reset();
    throw;
  }

  settle_jobs(state);
  for (const GroupEntry& group : std::span(list.groups()).subspan(first_group))
    state.given.add_group(group);
  state.inputs_are_checked = state.inputs_are_checked && groups.empty();
  const bool is_sharded = state.distribution().is_sharded;
  list.use_views(is_sharded ? Use::writes_weights : Use::reads_weights, is_sharded ? 0 : first);
  state.loads = std::move(addition.loads);
  for (StateBuffers& buffers : addition.buffers) state.buffers.push_back(std::move(buffers));
  if (plans) adopt_plans(engine, std::move(*plans));
  if (is_sharded) {
    prepare_callers_arrays(state, first);
    broadcast_weights(state);
  }
  const DeviceTables& added = first == 0 ? state.tables : addition.with_masters;
  launch_refresh_masters(state.device, added.owned(), {.end = added.owned_chunks()});
  state.device.wait("FuseStep::Optimizer::ready");
}

void finish_adding(Engine& engine) {
  if (engine.unplanned) adopt_plans(engine, make_plans(engine.state, *engine.unplanned, {}));
}

}  // namespace fusestep::detail
