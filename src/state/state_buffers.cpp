// SPDX-License-Identifier: Apache-2.0
#include "state/state_buffers.hpp"

#include "formats/coded_moments.hpp"
#include "formats/hash.hpp"
#include "plan/owners.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>
#include <utility>

namespace fusestep::detail {
namespace {

TensorRecord record_without_state(const Device& device, const TensorList& list,
                                  const TensorEntry& tensor, const Distribution& distribution,
                                  const StepSettings& settings) {
  const DataType arithmetic = arithmetic_type(tensor.weight_type);
  const ArrayTable& table = *tensor.arrays;
  const std::span<const StateArray> state = table.form->state;
  TensorRecord record{
      .name_hash = hash_text(tensor.name),
      .limits = tensor.cells ? tensor.cells->on_device.data() : nullptr,
      .group = tensor.group,
      .weight_type = tensor.weight_type,
      .gradient_type = tensor.gradient_type,
      .window_type = settings.accumulation.in_gradient_type ? tensor.gradient_type : arithmetic,
      .moment_type = table.moment_type,
      .master = table.master,
      .has_random_moments = table.moment_type == DataType::bfloat16,
      .decays = tensor.decays,
      .uses_trust_ratio = tensor.uses_trust_ratio,
      .counts_in_norms = tensor.piece != nullptr || tensor.grid || distribution.replica == 0,
      .master_follows_weight = list.group_of(tensor).options.master_follows_weight,
      .awaits_state = table.callers_count,
      .state_count = static_cast<std::uint8_t>(std::countr_one(mask_of(state, Extent::weight))),
      .signed_arrays = static_cast<std::uint8_t>(mask_of(state, &StateArray::can_be_negative)),
      .weight_like_arrays =
          static_cast<std::uint8_t>(mask_of(state, &StateArray::starts_as_weight))};
  if (tensor.piece && (record.master == Master::stochastic_rounding || record.has_random_moments)) {
    record.placement = list.placement_of(
        device, tensor, Layout{tensor.piece->global_shape, tensor.layout.order}.strides());
  }
  for (const ArrayRow& row : table.rows) {
    if (row.array == TensorArray::master) {
      if (row.home == Home::caller) record.master = Master::none;  // until it is bound
    } else if (row.starts_as_weight && row.home == Home::library) {
      record.followers |= bit_of(row.array);
    }
  }
  return record;
}

/// The size of an array of the state, if this rank owns these of the tensor's elements.
std::int64_t bytes_of(const TensorEntry& tensor, const ArrayRow& row, Range owned) {
  if (row.array == TensorArray::weight || row.home == Home::window) return 0;
  return moment_bytes(row.format, tensor.part_of(row.extent, owned).size());
}

std::int64_t state_bytes_per_group(const TensorEntry& tensor) {
  std::int64_t bytes = 0;
  for (const ArrayRow& row : tensor.arrays->rows) {
    if (row.extent == Extent::weight) bytes += bytes_of(tensor, row, {.end = code_group});
  }
  return bytes;
}

/// Each kind of array gets a region of its own, so that a run of small tensors reads as one feed.
void allocate_state(const Device& device, const TensorList& list, StateBuffers& buffers,
                    std::span<TensorRecord> records) {
  const auto lay_out = [&](std::byte* base) {
    std::int64_t offset = 0;
    for (std::size_t array = 0; array < std::size(TensorRecord{}.arrays); ++array) {
      for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
        const TensorEntry& tensor = list.tensors()[buffers.tensors[k]];
        const ArrayRow* row = tensor.arrays->find(static_cast<TensorArray>(array));
        if (row == nullptr || row->home != Home::library) continue;
        const Range owned = buffers.owned[k];
        const std::int64_t bytes = bytes_of(
            tensor, *row,
            row->copies > 1 ? Range{.end = row->copies * copy_stride(owned.size())} : owned);
        if (bytes == 0) continue;
        offset = round_up(offset, bytes < 256 ? 16 : 64);
        if (base != nullptr) records[buffers.tensors[k]].arrays[array] = base + offset;
        offset += bytes;
      }
    }
    return offset;
  };
  buffers.state_bytes = lay_out(nullptr);
  buffers.state = device.allocate("FuseStep::State::arrays", buffers.state_bytes);
  lay_out(buffers.state.get());
}

/// Gives each matrix or block to a single rank. Replicas would repeat the matrix products, and
/// drift apart wherever those round differently.
void assign_matrices(const Device& device, const TensorList& list, int ranks,
                     std::vector<double>& loads, ShardedTensors& set) {
  loads.resize(static_cast<std::size_t>(ranks));
  std::vector<MatrixJob> jobs;
  jobs.reserve(set.tensors.size());
  for (const std::size_t index : set.tensors) {
    const TensorEntry& tensor = list.tensors()[index];
    const auto [shorter, longer] = std::minmax(tensor.grid->height, tensor.grid->width);
    const double cost =
        tensor.form().matrices->cost(static_cast<double>(shorter), static_cast<double>(longer));
    jobs.push_back(job_of(*tensor.grid, cost, device.tuning().chunk_size));
  }
  set.parts = assign_owners(jobs, loads);
}

/// `cost` is the bytes of state and reduced gradient for `code_group` elements of these tensors.
ShardedTensors cut_into_shards(const Device& device, const TensorList& list,
                               const Distribution& distribution, std::vector<std::size_t> tensors,
                               std::int64_t cost, Loads& loads) {
  const TensorEntry& like = list.tensors()[tensors.front()];
  ShardedTensors set{.tensors = std::move(tensors),
                     .replicated = !like.piece || like.piece->holders,
                     .has_single_owners = like.grid != nullptr,
                     .holders = like.piece ? like.piece->holders : nullptr};
  for (const std::size_t tensor : set.tensors) {
    set.sizes.push_back(list.tensors()[tensor].layout.size());
    if (set.holders) set.largest_blocks.push_back(list.tensors()[tensor].piece->largest_block);
  }
  if (!set.replicated || !distribution.is_sharded) return set;
  if (set.has_single_owners) {
    assign_matrices(device, list, distribution.ranks, loads.of_matrices, set);
    return set;
  }
  ShardLoads& shard_loads =
      set.holders
          ? loads.of_holders.try_emplace(set.holders.get(), set.holders->grid.shards_by_key())
                .first->second
          : loads.of_shards;
  const std::int64_t unit = device.tuning().chunk_size * (like.form().has_lines ? band_chunks : 1);
  for (const std::int64_t size : set.sizes) set.parts.push_back(shard_loads.cut(size, unit, cost));
  return set;
}

Range owned_part(const Distribution& distribution, const ShardedTensors& set, std::size_t k) {
  if (set.parts.empty()) return {0, set.sizes[k]};
  const int owner = set.holders             ? set.holders->place
                    : set.has_single_owners ? distribution.rank
                                            : distribution.shard;
  const auto found = std::ranges::find(set.parts[k], owner, &Part::shard);
  return found == set.parts[k].end() ? Range{} : found->elements;
}

/// Finds this rank's elements, and the tensors' places in the reduced gradient and the window.
void lay_out_sums(const Distribution& distribution, StateBuffers& buffers) {
  buffers.reduced_at = buffers.window_at = {0};
  for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
    const Range owned = buffers.owned.emplace_back(owned_part(distribution, buffers, k));
    buffers.reduced_at.push_back(buffers.reduced_at[k] + round_up(owned.size(), pack_elements));
    buffers.window_at.push_back(buffers.window_at[k] + round_up(buffers.sizes[k], pack_elements));
  }
}

StateBuffers make_buffers(const Device& device, const TensorList& list,
                          const Distribution& distribution, std::vector<std::size_t> tensors,
                          std::span<TensorRecord> records, Loads& loads) {
  const TensorRecord& like = records[tensors.front()];
  const std::int64_t cost = state_bytes_per_group(list.tensors()[tensors.front()]) +
                            code_group * size_of(arithmetic_type(like.weight_type));
  StateBuffers buffers{
      cut_into_shards(device, list, distribution, std::move(tensors), cost, loads)};
  buffers.weight_type = like.weight_type;
  buffers.gradient_type = like.gradient_type;
  buffers.window_type = like.window_type;
  lay_out_sums(distribution, buffers);
  allocate_state(device, list, buffers, records);
  if (buffers.replicated && distribution.reduces_gradients) {
    buffers.reduced = device.allocate("FuseStep::State::reduced_gradient", buffers.reduced_bytes());
    if (distribution.sums_calls_apart()) {
      buffers.reduced_call =
          device.allocate("FuseStep::State::reduced_call", buffers.reduced_bytes());
    }
  }
  const Numbers reduced{buffers.reduced.get(), arithmetic_type(buffers.weight_type)};
  for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
    TensorRecord& record = records[buffers.tensors[k]];
    const Range owned = buffers.owned[k];
    record.owned = owned;
    record.code_groups = CodedMoment::groups_of(owned.size());
    if (record.moment_type == DataType::int8 && device.tuning().chunk_size % code_group != 0) {
      throw Error("8-bit moments need a chunk size that is a multiple of " +
                  std::to_string(code_group));
    }
    if (!owned.empty()) record.reduced = reduced.from(buffers.reduced_at[k]).data;
  }
  return buffers;
}

}  // namespace

void* StateBuffers::window_of(std::size_t k) const {
  return Numbers{window.get(), window_type}.from(window_at[k]).data;
}

std::int64_t StateBuffers::reduced_bytes() const {
  return reduced_at.back() * size_of(arithmetic_type(weight_type));
}

std::int64_t StateBuffers::window_bytes() const { return window_at.back() * size_of(window_type); }

std::vector<StateBuffers> make_state_buffers(const Device& device, const TensorList& list,
                                             const Distribution& distribution,
                                             const StepSettings& settings,
                                             std::vector<TensorRecord>& records, Loads& loads) {
  std::map<std::tuple<int, bool, bool, bool, DataType, DataType, std::int64_t, int>,
           std::vector<std::size_t>>
      alike;
  for (std::size_t index = records.size(); index < list.tensors().size(); ++index) {
    const TensorEntry& tensor = list.tensors()[index];
    records.push_back(record_without_state(device, list, tensor, distribution, settings));
    alike[{tensor.group, tensor.piece != nullptr, tensor.grid != nullptr, tensor.form().has_lines,
           tensor.weight_type, tensor.gradient_type, state_bytes_per_group(tensor),
           tensor.holders() != nullptr ? tensor.holders()->number : -1}]
        .push_back(index);
  }
  std::vector<StateBuffers> all;
  all.reserve(alike.size());
  for (auto& [key, tensors] : alike) {
    all.push_back(make_buffers(device, list, distribution, std::move(tensors), records, loads));
  }
  return all;
}

}  // namespace fusestep::detail
