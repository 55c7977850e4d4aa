// SPDX-License-Identifier: Apache-2.0
#include "step/store.hpp"

#include "plan/owners.hpp"
#include "step/flat_buffers.hpp"
#include "storage/coded_moments.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

namespace fusestep::detail {
namespace {

/// Positions in the window and the reduced gradient start on whole 16-byte packs of any type.
constexpr std::int64_t pack_alignment = 8;

Placement placement_of(const TensorEntry& tensor) {
  if (!tensor.piece || tensor.shape.size() == 0) return {};
  const std::int64_t row = tensor.shape.strides()[0];
  const std::int64_t run = row * tensor.shape.extents[0];
  const std::int64_t others = tensor.piece->global_shape[0] - tensor.shape.extents[0];
  return {.start = row * tensor.piece->offset,
          .run = run,
          .gap = run == tensor.shape.size() ? 0 : row * others};
}

/// Small tensors, such as biases and norms, weigh little and bear rounding worst.
bool has_coded_moments(const TensorEntry& tensor, const GroupOptions& options) {
  const Shape whole{.extents = tensor.piece ? tensor.piece->global_shape : tensor.shape.extents};
  return options.moments == Moments::int8 && tensor.weight_type != DataType::float64 &&
         whole.size() >= 4096;
}

TensorRecord record_without_state(const Catalog& catalog, const TensorEntry& tensor,
                                  const Role& role, const StepSettings& settings) {
  const DataType arithmetic = arithmetic_type(tensor.weight_type);
  const GroupOptions& options = catalog.group_of(tensor).options;
  return {.name_hash = hash_text(tensor.name),
          .placement = placement_of(tensor),
          .group = tensor.group,
          .weight_type = tensor.weight_type,
          .gradient_type = tensor.gradient_type,
          .window_type = settings.accumulation.in_gradient_type ? tensor.gradient_type : arithmetic,
          .moment_type = has_coded_moments(tensor, options) ? DataType::int8 : arithmetic,
          .master = is_16_bit_float(tensor.weight_type) ? options.master : Master::none,
          .decays = tensor.decays,
          .uses_trust_ratio = tensor.uses_trust_ratio,
          .counts_in_norms = tensor.piece != nullptr || role.replica == 0};
}

/// The bytes of `count` elements of a tensor's moment `array`; past the moments, of its master.
std::int64_t state_bytes(const Catalog& catalog, const TensorRecord& record, int array,
                         std::int64_t count) {
  if (array == max_moments) return count * bytes_behind_weight(record.master);
  return array < catalog.groups()[record.group].kind().moment_count
             ? moment_bytes(record.moment_type, count)
             : 0;
}

/// Each kind of array gets a region of its own, so that a run of small tensors reads as one stream.
void allocate_state(const Device& device, const Catalog& catalog, Store& store,
                    std::span<TensorRecord> records) {
  const auto lay_out = [&](std::byte* base) {
    std::int64_t offset = 0;
    for (int array = 0; array <= max_moments; ++array) {
      for (std::size_t k = 0; k < store.tensors.size(); ++k) {
        TensorRecord& record = records[store.tensors[k]];
        const std::int64_t bytes =
            state_bytes(catalog, record, array, store.partition.owned(k, store.shard).size());
        if (bytes == 0) continue;
        offset = round_up(offset, bytes < 4096 ? 16 : 64);
        void*& address = array == max_moments ? record.behind_weight : record.moments[array];
        if (base != nullptr) address = base + offset;
        offset += bytes;
      }
    }
    return offset;
  };
  store.state = device.allocate("FuseStep::State::moments_and_masters", lay_out(nullptr));
  lay_out(store.state.get());
}

std::vector<std::int64_t> sizes_of(const Catalog& catalog,
                                   const std::vector<std::size_t>& tensors) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(tensors.size());
  for (const std::size_t tensor : tensors) sizes.push_back(catalog.tensors()[tensor].shape.size());
  return sizes;
}

/// Gives each matrix to one shard, and puts `tensors` in the order of their shards.
Partition partition_matrices(const Catalog& catalog, const Role& role, std::vector<double>& loads,
                             std::vector<std::size_t>& tensors) {
  // Replicas would repeat the products, and drift apart wherever those round differently.
  if (role.shards != role.ranks) {
    throw Error(catalog.tensors()[tensors.front()].context() + "ranks_per_node makes " +
                std::to_string(role.ranks / role.shards) +
                " replicas of its state, expected one owner for a matrix of Muon; leave it 0");
  }
  loads.resize(static_cast<std::size_t>(role.shards));
  std::vector<double> costs;
  costs.reserve(tensors.size());
  for (const std::size_t tensor : tensors) {
    costs.push_back(catalog.tensors()[tensor].matrix_shape().cost());
  }
  std::vector<int> owners = assign_owners(costs, loads);
  std::multimap<int, std::size_t> by_owner;
  for (std::size_t k = 0; k < tensors.size(); ++k) by_owner.emplace(owners[k], tensors[k]);
  for (std::size_t k = 0; const auto& entry : by_owner) {
    std::tie(owners[k], tensors[k]) = entry;
    ++k;
  }
  return {sizes_of(catalog, tensors), pack_alignment, role.shards, owners};
}

/// With flat storage, puts `tensors` in its order and pads them as it does, so that its memory can
/// be sent as it is.
Partition partition_blocks(const Device& device, const Catalog& catalog, const Role& role,
                           int shards, std::vector<std::size_t>& tensors) {
  std::int64_t alignment = pack_alignment;
  if (role.storage) {
    const FlatBuffers& storage = role.storage->impl_buffers();
    const DataType type = catalog.tensors()[tensors.front()].weight_type;
    alignment = storage.alignment_of(type);
    const auto place = [&](std::size_t tensor) {
      const auto* slot = storage.slot_at(catalog.bindings()[tensor].weight,
                                         catalog.tensors()[tensor].shape.size(), type);
      return slot == nullptr ? std::numeric_limits<std::size_t>::max() : slot->index;
    };
    std::stable_sort(tensors.begin(), tensors.end(),
                     [&](std::size_t a, std::size_t b) { return place(a) < place(b); });
  }
  return {sizes_of(catalog, tensors), alignment, shards, device.tuning().block};
}

Store make_store(const Device& device, const Catalog& catalog, const Role& role,
                 std::vector<std::size_t> tensors, std::span<TensorRecord> records,
                 std::vector<double>& matrix_loads) {
  const TensorEntry& first = catalog.tensors()[tensors.front()];
  const TensorRecord& like = records[tensors.front()];
  const bool replicated = !first.piece;
  const int shards = replicated ? role.shards : 1;
  Partition partition = catalog.is_matrix(first)
                            ? partition_matrices(catalog, role, matrix_loads, tensors)
                            : partition_blocks(device, catalog, role, shards, tensors);
  Store store{.tensors = std::move(tensors),
              .partition = std::move(partition),
              .replicated = replicated,
              .shard = replicated ? role.shard : 0,
              .weight_type = like.weight_type,
              .gradient_type = like.gradient_type,
              .window_type = like.window_type};
  allocate_state(device, catalog, store, records);
  if (replicated && role.reduces_gradients) {
    store.reduced = device.allocate("FuseStep::State::reduced_gradient", store.reduced_bytes());
  }
  const Numbers reduced{store.reduced.get(), arithmetic_type(store.weight_type)};
  for (std::size_t k = 0; k < store.tensors.size(); ++k) {
    TensorRecord& record = records[store.tensors[k]];
    const Range owned = store.partition.owned(k, store.shard);
    record.owned_begin = owned.begin;
    record.code_groups = CodedMoment::groups_of(owned.size());
    if (record.moment_type == DataType::int8 && device.tuning().block % code_group != 0) {
      throw Error("8-bit moments need a block that is a multiple of " + std::to_string(code_group));
    }
    if (owned.empty()) continue;
    const std::int64_t position = store.partition.position(k) + owned.begin;
    record.reduced = reduced.from(position - store.partition.shard(store.shard).begin).data;
  }
  return store;
}

}  // namespace

std::int64_t Store::reduced_bytes() const {
  return partition.shard(shard).size() * size_of(arithmetic_type(weight_type));
}

std::int64_t Store::window_bytes() const { return partition.extent() * size_of(window_type); }

std::vector<Store> make_stores(const Device& device, const Catalog& catalog, const Role& role,
                               const StepSettings& settings, std::vector<TensorRecord>& records,
                               std::vector<double>& matrix_loads) {
  std::map<std::tuple<bool, bool, DataType, DataType, std::int64_t>, std::vector<std::size_t>>
      alike;
  for (std::size_t index = records.size(); index < catalog.tensors().size(); ++index) {
    const TensorEntry& tensor = catalog.tensors()[index];
    records.push_back(record_without_state(catalog, tensor, role, settings));
    // Flat storage keeps tensors of one type together, whatever their state weighs.
    std::int64_t bytes_per_group = 0;
    for (int array = 0; array <= max_moments && !role.storage; ++array) {
      bytes_per_group += state_bytes(catalog, records.back(), array, code_group);
    }
    alike[{tensor.piece != nullptr, catalog.is_matrix(tensor), tensor.weight_type,
           tensor.gradient_type, bytes_per_group}]
        .push_back(index);
  }
  std::vector<Store> stores;
  stores.reserve(alike.size());
  for (auto& [key, tensors] : alike) {
    stores.push_back(make_store(device, catalog, role, std::move(tensors), records, matrix_loads));
  }
  return stores;
}

Buffer make_window(const Device& device, const Store& store, std::span<TensorRecord> records) {
  Buffer window = device.allocate("FuseStep::State::window", store.window_bytes());
  for (std::size_t k = 0; k < store.tensors.size(); ++k) {
    records[store.tensors[k]].window =
        Numbers{window.get(), store.window_type}.from(store.partition.position(k)).data;
  }
  return window;
}

}  // namespace fusestep::detail
