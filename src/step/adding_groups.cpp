// SPDX-License-Identifier: Apache-2.0
// Adding groups to an optimizer: prepare, agree among ranks, and only then change it.

#include "device/region.hpp"
#include "kernels/kernels.hpp"
#include "plan/batches.hpp"
#include "state/sharing.hpp"
#include "step/engine.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <utility>

namespace fusestep::detail {
namespace {

/// Everything that adding groups changes, built apart so that a failure changes nothing.
struct Addition {
  TensorList list{};
  std::vector<double> matrix_loads{};
  std::vector<StateBuffers> buffers{};
  DeviceTables tables{};
  Updater updater{};
};

Addition prepare_addition(const OptimizerState& state, std::span<const Group> groups) {
  const Device& device = state.device;
  Addition addition{.list = state.list.with(device, groups), .matrix_loads = state.matrix_loads};
  const TensorList& list = addition.list;
  const std::size_t count = list.tensors().size();
  TableContents contents{.control = state.read_control(),
                         .tensors = state.tables.tensors.read(device),
                         .bindings = list.bindings(),
                         .progress = state.tables.progress.read(device),
                         .is_sharded = state.distribution().is_sharded};
  contents.progress.resize(count);
  contents.control.call.takes_tensor_norms = false;  // they go with the old Updater
  for (const GroupEntry& group : list.groups()) contents.groups.push_back(group.record());

  addition.buffers = make_state_buffers(device, list, state.distribution(), state.settings,
                                        contents.tensors, addition.matrix_loads);
  for (StateBuffers& buffers : addition.buffers) {
    if (state.window.exists) buffers.window = allocate_window(device, buffers, contents.tensors);
  }
  std::vector<Range> owned(count);
  std::vector<std::int64_t> sizes(count);
  for (const auto* all : {&state.buffers, &std::as_const(addition.buffers)}) {
    for (const StateBuffers& buffers : *all) {
      for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
        owned[buffers.tensors[k]] = buffers.partition.owned(k, buffers.shard);
        sizes[buffers.tensors[k]] = buffers.partition.size(k);
      }
    }
  }
  if (contents.is_sharded) contents.whole_chunks = plan_whole_tensors(sizes, device.tuning().block);
  addition.updater = Updater(device, list, owned, contents);
  addition.tables = DeviceTables(device, contents);
  state.exchange->reserve(device, count);
  return addition;
}

std::string describe_addition(const OptimizerState& state, const Addition& addition) {
  std::string lines =
      addition.list.describe(state.list.groups().size(), state.list.tensors().size());
  if (!state.distribution().storage) return lines;
  for (const StateBuffers& buffers : addition.buffers) {
    if (!buffers.replicated) continue;
    for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
      lines += addition.list.tensors()[buffers.tensors[k]].context() +
               "its position in the flat storage is " + to_text(buffers.partition.position(k)) +
               '\n';
    }
    lines += "the extent of the flat storage is " + to_text(buffers.partition.extent()) + '\n';
  }
  return lines;
}

/// Every rank sees the same rows here, so all throw alike.
void check_pieces_cover(const OptimizerState& state, const TensorList& list) {
  for (const TensorEntry& tensor : std::span(list.tensors()).subspan(state.list.tensors().size())) {
    if (!tensor.piece) continue;
    if (state.distribution().clips_before_reduction) {
      throw Error(tensor.context() +
                  "it is a piece, expected only replicated tensors with clip_before_reduction");
    }
    const Range own{tensor.piece->offset, tensor.piece->offset + tensor.layout.extents[0]};
    const std::vector<Range> rows = state.channel().gather(own);
    std::vector<std::size_t> ranks;
    for (std::size_t rank = 0; rank < rows.size(); ++rank) {
      if (!rows[rank].empty()) ranks.push_back(rank);
    }
    std::stable_sort(ranks.begin(), ranks.end(),
                     [&](auto a, auto b) { return rows[a].begin < rows[b].begin; });
    std::int64_t covered = 0;
    for (const std::size_t rank : ranks) {
      if (rows[rank].begin != covered) {
        throw Error(tensor.context() + "the piece of rank " + std::to_string(rank) +
                    " has offset " + to_text(rows[rank].begin) + ", expected " + to_text(covered) +
                    ": pieces must neither overlap nor leave a gap");
      }
      covered = rows[rank].end;
    }
    if (covered != tensor.piece->global_shape[0]) {
      throw Error(tensor.context() + "the pieces of all ranks cover " + to_text(covered) +
                  " rows, expected the " + to_text(tensor.piece->global_shape[0]) +
                  " of the global shape");
    }
  }
}

}  // namespace

void add_groups(Engine& engine, std::string_view call, std::span<const Group> groups) {
  FUSESTEP_REGION("add_groups");
  OptimizerState& state = engine.state;
  Addition addition;
  const auto prepare = [&] {
    state.check_between_steps(call);
    state.check_averages_are_out(call);
    addition = prepare_addition(state, groups);
    state.buffers.reserve(state.buffers.size() + addition.buffers.size());
  };
  state.channel().agree(call, prepare, [&] { return describe_addition(state, addition); });
  check_pieces_cover(state, addition.list);

  state.device.wait("FuseStep::Optimizer::replace_tables");
  const std::int64_t first_tensor = std::ssize(state.list.tensors());
  state.list = std::move(addition.list);
  state.tables = std::move(addition.tables);
  state.matrix_loads = std::move(addition.matrix_loads);
  engine.updater = std::move(addition.updater);
  if (!state.window.folded.empty()) state.window.folded.resize(state.list.tensors().size());
  for (StateBuffers& buffers : addition.buffers) {
    if (buffers.replicated && state.distribution().broadcasts_weights) {
      state.exchange->broadcast(state.device, buffers.partition, callers_weights(state, buffers));
    }
    state.buffers.push_back(std::move(buffers));
  }
  const Range chunks{.end = state.tables.owned_chunks()};
  launch_refresh_masters(state.device, state.tables.owned(), chunks, first_tensor);
  launch_start_state(state.device, state.tables.owned(), chunks, StartScope::all, first_tensor);
  state.device.wait("FuseStep::Optimizer::ready");
}

}  // namespace fusestep::detail
