// SPDX-License-Identifier: Apache-2.0
#include "state/state_buffers.hpp"

#include "formats/coded_moments.hpp"
#include "formats/hash.hpp"
#include "plan/owners.hpp"
#include "state/callers_state.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace fusestep::detail {
namespace {

Placement placement_of(const Device& device, const TensorList& list, const TensorEntry& tensor) {
  if (!tensor.piece || tensor.layout.size() == 0) return {};
  const ViewRecord in_whole{.strides =
                                Layout{tensor.piece->global_shape, tensor.layout.order}.strides()};
  return {.start = std::inner_product(tensor.piece->offsets.begin(), tensor.piece->offsets.end(),
                                      in_whole.strides.begin(), std::int64_t{0}),
          .strides = list.strides().on_device(device, strides_of(in_whole, tensor.layout))};
}

DataType moment_type_of(const TensorEntry& tensor, const GroupSettings& options) {
  if (tensor.weight_type == DataType::float64) return DataType::float64;
  if (options.moments == Moments::bfloat16) return DataType::bfloat16;
  // Small tensors, such as biases and norms, take little memory and suffer most from 8 bits.
  const Layout whole{.extents = tensor.piece ? tensor.piece->global_shape : tensor.layout.extents};
  return options.moments == Moments::int8 && whole.size() >= 4096 ? DataType::int8
                                                                  : DataType::float32;
}

TensorRecord record_without_state(const Device& device, const TensorList& list,
                                  const TensorEntry& tensor, const Distribution& distribution,
                                  const StepSettings& settings) {
  const DataType arithmetic = arithmetic_type(tensor.weight_type);
  const GroupSettings& options = list.group_of(tensor).options;
  const std::span<const StateArray> state = list.group_of(tensor).kind().state;
  TensorRecord record{
      .name_hash = hash_text(tensor.name),
      .limits = tensor.cells ? tensor.cells->on_device.data() : nullptr,
      .group = tensor.group,
      .weight_type = tensor.weight_type,
      .gradient_type = tensor.gradient_type,
      .window_type = settings.accumulation.in_gradient_type ? tensor.gradient_type : arithmetic,
      .moment_type = moment_type_of(tensor, options),
      .master = is_16_bit_float(tensor.weight_type) ? options.master : Master::none,
      .decays = tensor.decays,
      .uses_trust_ratio = tensor.uses_trust_ratio,
      .counts_in_norms =
          tensor.piece != nullptr || list.is_matrix(tensor) || distribution.replica == 0,
      .master_follows_weight = options.master_follows_weight,
      .awaits_state = has_bit(tensor.callers_arrays, step_count_bit),
      .state_count = static_cast<std::uint8_t>(state.size()),
      .signed_arrays = static_cast<std::uint8_t>(mask_of(state, &StateArray::can_be_negative)),
      .weight_like_arrays =
          static_cast<std::uint8_t>(mask_of(state, &StateArray::starts_as_weight))};
  record.has_random_moments = record.moment_type == DataType::bfloat16;
  if (record.master == Master::stochastic_rounding || record.has_random_moments) {
    record.placement = placement_of(device, list, tensor);
  }
  record.callers_arrays = callers_arrays_of(record, tensor.callers_arrays);
  const bool keeps_average =
      options.has_average && !has_bit(record.callers_arrays, static_cast<int>(State::average));
  record.followers =
      static_cast<std::uint16_t>(record.weight_like_arrays | (keeps_average ? average_follows : 0));
  return record;
}

/// The arrays that are allocated for a tensor: its rule's, and then these.
enum : std::uint8_t {
  master_array = max_state_arrays,
  average_array,
  swapped_out_array,
  array_kinds
};

bool belongs_to_caller(const TensorRecord& record, int array) {
  const auto has = [&](State state) {
    return has_bit(record.callers_arrays, static_cast<int>(state));
  };
  if (array == master_array) return has(State::master);
  if (array == average_array) return has(State::average);
  return array < static_cast<int>(State::master) && has(static_cast<State>(array));
}

std::int64_t bytes_of(const TensorList& list, const TensorRecord& record, int array,
                      std::int64_t count) {
  if (belongs_to_caller(record, array)) return 0;
  if (array < master_array) {
    return array < record.state_count ? moment_bytes(record.type_of_state(array), count) : 0;
  }
  if (array == master_array) return count * master_bytes(record.master);
  if (!list.groups()[record.group].options.has_average) return 0;
  if (array == average_array) return count * size_of(arithmetic_type(record.weight_type));
  const bool rounds_average =
      is_16_bit_float(record.weight_type) && master_bytes(record.master) == 0;
  return rounds_average ? count * size_of(record.weight_type) : 0;
}

std::int64_t state_bytes_per_group(const TensorList& list, const TensorRecord& record) {
  std::int64_t bytes = 0;
  for (int array = 0; array < array_kinds; ++array)
    bytes += bytes_of(list, record, array, code_group);
  return bytes;
}

void*& address_of(TensorRecord& record, int array) {
  switch (array) {
    case master_array: return record.master_data;
    case average_array: return record.average;
    case swapped_out_array: return record.swapped_out;
    default: return record.state[array];
  }
}

/// Each kind of array gets a region of its own, so that a run of small tensors reads as one stream.
void allocate_state(const Device& device, const TensorList& list, StateBuffers& buffers,
                    std::span<TensorRecord> records) {
  const auto lay_out = [&](std::byte* base) {
    std::int64_t offset = 0;
    for (int array = 0; array < array_kinds; ++array) {
      for (std::size_t k = 0; k < buffers.tensors.size(); ++k) {
        TensorRecord& record = records[buffers.tensors[k]];
        const std::int64_t bytes = bytes_of(list, record, array, buffers.owned[k].size());
        if (bytes == 0) continue;
        offset = round_up(offset, bytes < 4096 ? 16 : 64);
        if (base != nullptr) address_of(record, array) = base + offset;
        offset += bytes;
      }
    }
    return offset;
  };
  buffers.state = device.allocate("FuseStep::State::arrays", lay_out(nullptr));
  lay_out(buffers.state.get());
}

/// Gives each matrix to a single rank. Replicas would repeat the matrix products, and drift apart
/// wherever those round differently.
void assign_matrices(const TensorList& list, int ranks, std::vector<double>& loads,
                     ShardedTensors& set) {
  loads.resize(static_cast<std::size_t>(ranks));
  std::vector<double> costs;
  costs.reserve(set.tensors.size());
  for (const std::size_t tensor : set.tensors) {
    costs.push_back(list.tensors()[tensor].matrix_shape().cost());
  }
  for (const int owner : assign_owners(costs, loads)) {
    set.parts.push_back({{owner, {0, set.sizes[set.parts.size()]}}});
  }
}

/// `cost` is the bytes of state and reduced gradient for `code_group` elements of these tensors.
ShardedTensors cut_into_shards(const Device& device, const TensorList& list,
                               const Distribution& distribution, std::vector<std::size_t> tensors,
                               std::int64_t cost, Loads& loads) {
  const TensorEntry& like = list.tensors()[tensors.front()];
  ShardedTensors set{.tensors = std::move(tensors),
                     .replicated = !like.piece || like.piece->holders,
                     .has_single_owners = list.is_matrix(like),
                     .holders = like.piece ? like.piece->holders : nullptr};
  for (const std::size_t tensor : set.tensors) {
    set.sizes.push_back(list.tensors()[tensor].layout.size());
    if (set.holders) set.largest_blocks.push_back(list.tensors()[tensor].piece->largest_block);
  }
  if (!set.replicated || !distribution.is_sharded) return set;
  if (set.has_single_owners) {
    assign_matrices(list, distribution.ranks, loads.of_matrices, set);
    return set;
  }
  ShardLoads& shard_loads =
      set.holders
          ? loads.of_holders.try_emplace(set.holders.get(), set.holders->grid.shards_by_key())
                .first->second
          : loads.of_shards;
  for (const std::int64_t size : set.sizes) {
    set.parts.push_back(shard_loads.cut(size, device.tuning().block, cost));
  }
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
  const std::int64_t cost =
      state_bytes_per_group(list, like) + code_group * size_of(arithmetic_type(like.weight_type));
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
    record.owned_begin = owned.begin;
    if (belongs_to_caller(record, master_array)) record.master = Master::none;  // until it is bound
    record.code_groups = CodedMoment::groups_of(owned.size());
    if (record.moment_type == DataType::int8 && device.tuning().block % code_group != 0) {
      throw Error("8-bit moments need a block that is a multiple of " + std::to_string(code_group));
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
  std::map<std::tuple<int, bool, bool, DataType, DataType, std::int64_t, int>,
           std::vector<std::size_t>>
      alike;
  for (std::size_t index = records.size(); index < list.tensors().size(); ++index) {
    const TensorEntry& tensor = list.tensors()[index];
    records.push_back(record_without_state(device, list, tensor, distribution, settings));
    alike[{tensor.group, tensor.piece != nullptr, list.is_matrix(tensor), tensor.weight_type,
           tensor.gradient_type, state_bytes_per_group(list, records.back()),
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
