// SPDX-License-Identifier: Apache-2.0
#include "step/updater.hpp"

#include "kernels/kernels.hpp"
#include "plan/batches.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace fusestep::detail {
namespace {

Tables tables_for_update(const OptimizerState& state) {
  Tables tables = state.tables.owned();
  tables.is_regular = !state.tables.has_limits && state.list.strides().empty() ? 1 : 0;
  if (state.device.is_capturing()) {
    state.tables.were_captured = true;
    if (tables.is_regular != 0) state.tables.regular_step_was_captured = true;
  }
  return tables;
}

/// The largest tensor that one thread takes through both of LAMB's passes. Its arrays must stay in
/// a core's share of the cache, it must be a small part of a thread's work, and all threads' room
/// for a direction must weigh little beside the state.
std::int64_t largest_cached_tensor(const Batch& batch, std::int64_t elements,
                                   std::int64_t threads) {
  constexpr std::int64_t cache_bytes = std::int64_t{256} << 10U;
  const std::int64_t light = std::max<std::int64_t>(4096, elements / (128 * threads));
  const std::int64_t largest = std::min(cache_bytes / size_of(batch.arithmetic), light);
  return threads == 1 ? largest : std::min(largest, elements / (16 * threads));
}

/// The workspace for one batch of matrices, large enough to keep all threads busy. A matrix that
/// exceeds it gets a batch of its own.
std::int64_t matrix_workspace_budget(const Device& device) {
  constexpr std::int64_t mebibyte = 1 << 20;
  return device.is_host() ? 16 * mebibyte * device.concurrency() : 64 * mebibyte;
}

/// Completes the keys of the tensors that get their first update, from all ranks' shares.
void add_up_noise_keys(const OptimizerState& state) {
  std::vector<Progress> progress = state.tables.progress.read(state.device);
  const auto is_new = [](const Progress& each) { return each.updates && each.steps == 1; };
  std::vector<std::uint64_t> keys;
  for (const Progress& each : progress) {
    if (is_new(each)) keys.push_back(each.noise_key);
  }
  if (keys.empty()) return;
  state.channel().sum(keys);
  for (auto key = keys.begin(); Progress& each : progress) {
    if (is_new(each)) each.noise_key = *key++;
  }
  state.tables.progress.write(state.device, 0, progress);
}

}  // namespace

Updater::Updater(const Device& device, const TensorList& list, std::span<const Range> owned,
                 TableContents& contents) {
  // Batches are numbered as they first appear, so that every rank has them in the same order.
  std::map<std::tuple<std::uintptr_t, DataType, bool>, int> numbers;
  std::vector<const RuleKind*> kinds;
  for (const GroupEntry& group : list.groups()) kinds.push_back(&group.kind());
  std::vector<BatchPlan::Tensor> tensors;
  for (const TensorRecord& tensor : contents.tensors) {
    const Batch batch{.kind = kinds[tensor.group],
                      .arithmetic = arithmetic_type(tensor.weight_type),
                      .has_coded_moments = tensor.moment_type == DataType::int8};
    const auto [entry, is_new] = numbers.try_emplace(
        {reinterpret_cast<std::uintptr_t>(batch.kind), batch.arithmetic, batch.has_coded_moments},
        static_cast<int>(batches_.size()));
    if (is_new) batches_.push_back(batch);
    tensors.push_back({.batch = entry->second, .owned = owned[tensors.size()]});
  }

  BatchPlan plan(tensors, device.tuning().block);
  for (std::size_t index = 0; TensorRecord& tensor : contents.tensors) {
    const Range chunks = plan.chunks_of_tensor[index++];
    tensor.first_chunk = static_cast<std::int32_t>(chunks.begin);
    tensor.chunk_count = static_cast<std::int32_t>(chunks.size());
  }
  std::int64_t most_norms = 0;
  for (std::size_t index = 0; Batch& batch : batches_) {
    const BatchPlan::Extent& extent = plan.batches[index++];
    batch.members = extent.members;
    batch.chunks = extent.chunks;
    batch.most_chunks = extent.most_chunks;
    contents.step_stride = std::max(contents.step_stride, batch.kind->step_bytes);
    if (contents.is_sharded && batch.kind->find_directions != nullptr) {
      most_norms = std::max(most_norms, batch.members.size());
    }
  }
  contents.members = std::move(plan.members);
  contents.owned_chunks = std::move(plan.chunks);
  norm_shares_ = {device, "FuseStep::Lamb::norm_shares", static_cast<std::size_t>(most_norms)};
  if (device.walks_as_cpu() && !contents.is_sharded) plan_direction_cache(device, owned, contents);
  plan_matrices(device, list, contents);
}

void Updater::plan_direction_cache(const Device& device, std::span<const Range> owned,
                                   TableContents& contents) {
  const std::int64_t threads = device.concurrency();
  std::int64_t bytes = 0;
  for (Batch& batch : batches_) {
    if (batch.kind->find_directions == nullptr) continue;
    const auto members = std::span(contents.members)
                             .subspan(static_cast<std::size_t>(batch.members.begin),
                                      static_cast<std::size_t>(batch.members.size()));
    std::int64_t elements = 0;
    for (const std::int32_t tensor : members) elements += owned[tensor].size();
    const std::int64_t largest = largest_cached_tensor(batch, elements, threads);
    for (const std::int32_t tensor : members) {
      const std::int64_t size = owned[tensor].size();
      const bool fits = size > 0 && size <= largest;
      contents.tensors[tensor].fits_in_cache = fits;
      // Whole cache lines, so that threads share none.
      if (fits) batch.cache.elements = std::max(batch.cache.elements, round_up(size, 16));
    }
    batch.cache.threads = threads;
    bytes = std::max(bytes, threads * batch.cache.elements * size_of(batch.arithmetic));
  }
  direction_cache_ = device.allocate("FuseStep::Lamb::directions", bytes);
  for (Batch& batch : batches_) batch.cache.data = direction_cache_.get();
}

void Updater::plan_matrices(const Device& device, const TensorList& list,
                            const TableContents& contents) {
  std::int64_t bytes = 0;
  std::map<std::tuple<std::int32_t, std::int64_t, std::int64_t, bool, DataType>, std::size_t>
      latest;
  for (std::size_t index = 0; index < contents.tensors.size(); ++index) {
    const TensorRecord& tensor = contents.tensors[index];
    const TensorEntry& entry = list.tensors()[index];
    if (tensor.chunk_count == 0 || !list.is_matrix(entry)) continue;
    const Matrix matrix{.shape = entry.matrix_shape(),
                        .chunks = tensor.chunks(),
                        .tensor = static_cast<std::int32_t>(index),
                        .group = tensor.group,
                        .arithmetic = arithmetic_type(tensor.weight_type),
                        .has_coded_moments = tensor.moment_type == DataType::int8};
    const MatrixShape& shape = matrix.shape;
    const std::int64_t each = shape.workspace() * size_of(matrix.arithmetic);
    auto [found, is_new] = latest.try_emplace(
        {matrix.group, shape.rows, shape.columns, shape.is_row_major, matrix.arithmetic});
    if (is_new ||
        (std::ssize(matrix_batches_[found->second]) + 1) * each > matrix_workspace_budget(device)) {
      found->second = matrix_batches_.size();
      matrix_batches_.emplace_back();
    }
    std::vector<Matrix>& batch = matrix_batches_[found->second];
    batch.push_back(matrix);
    bytes = std::max(bytes, std::ssize(batch) * each);
  }
  matrix_workspace_ = device.allocate("FuseStep::Muon::workspace", bytes);
}

void Updater::prepare(const OptimizerState& state) const {
  take_counts(state);
  for (const Batch& batch : batches_)
    batch.kind->prepare(state.device, state.tables.owned(), batch);
  show_counts(state);
  if (state.tables.has_followers || state.tables.has_noise_keys) {
    launch_start_state(state.device, state.tables.owned(), {.end = state.tables.owned_chunks()},
                       StartScope::before_update);
  }
}

void Updater::find_trust_ratios(const OptimizerState& state, const Tables& tables,
                                const Batch& batch) const {
  const Device& device = state.device;
  batch.kind->find_directions(device, tables, batch);
  launch_sum_norms(device, tables, batch, norm_shares_.data());
  if (!state.distribution().is_sharded) return;
  std::vector<SquareSums> norms = norm_shares_.read(device);
  state.channel().add(std::span(norms).first(static_cast<std::size_t>(batch.members.size())));
  norm_shares_.write(device, 0, norms);
  launch_set_trust_ratios(device, tables, batch.members, norm_shares_.data());
}

void Updater::update_matrices(const OptimizerState& state, const Tables& tables,
                              const NormRecorder* norms,
                              const std::vector<std::uint8_t>* updated) const {
  if (matrix_batches_.empty()) return;
  // With accumulation most calls update nothing, and asking the device which tensors update costs
  // less than running the matrix products.
  std::vector<Progress> known;
  if (state.window.exists && updated == nullptr) known = state.tables.progress.read(state.device);
  const RuleKind::AroundUpdate around = [&](const Matrix& matrix,
                                            const std::function<void()>& update) {
    if (norms == nullptr) return update();
    norms->around(state, matrix.chunks, update);
  };
  std::vector<Matrix> wanted;
  for (const std::vector<Matrix>& batch : matrix_batches_) {
    wanted.clear();
    for (const Matrix& matrix : batch) {
      const bool updates = updated != nullptr ? (*updated)[matrix.tensor] != 0
                                              : known.empty() || known[matrix.tensor].updates;
      if (updates) {
        wanted.push_back(matrix);
      } else {
        around(matrix, [] {});
      }
    }
    if (wanted.empty()) continue;
    const GroupEntry& group = state.list.groups()[batch.front().group];
    group.kind().update_matrices(state.device, tables, wanted, group.rule, matrix_workspace_.get(),
                                 around);
  }
  for (const Batch& batch : batches_) {
    if (tables.zeroes_gradients != 0 && batch.kind->update_matrices != nullptr) {
      launch_zero_gradients(state.device, tables, batch.chunks);
    }
  }
}

void Updater::update(const OptimizerState& state, const Request& request) const {
  const NormRecorder* norms = request.takes_norms && norms_ ? &*norms_ : nullptr;
  Tables tables = tables_for_update(state);
  if (state.tables.has_noise_keys && state.distribution().ranks > 1) add_up_noise_keys(state);
  tables.zeroes_gradients = request.zeroes_gradients ? 1 : 0;
  for (const Batch& batch : batches_) {
    if (batch.kind->find_directions != nullptr) find_trust_ratios(state, tables, batch);
    if (batch.kind->update == nullptr) continue;
    Batch part = batch;
    const auto update = [&] { batch.kind->update(state.device, tables, part); };
    if (norms == nullptr) {
      update();
      continue;
    }
    for (std::int64_t index = 0; index * norms->slice() < batch.chunks.size(); ++index) {
      part.chunks = batch.chunks.slice(index, norms->slice());
      norms->around(state, part.chunks, update);
    }
  }
  update_matrices(state, tables, norms, request.updated);
  if (norms != nullptr) norms->finish(state);
}

void Updater::reserve_norms(const OptimizerState& state) {
  if (norms_) return;
  std::int64_t most_chunks = 1;
  for (const std::vector<Matrix>& batch : matrix_batches_) {
    most_chunks = std::max(most_chunks, batch.front().chunks.size());
  }
  norms_.emplace(state, most_chunks);
}

std::vector<TensorNorms> Updater::read_norms(const OptimizerState& state, Range tensors) const {
  if (!norms_) return {};
  const Call call = state.read_control().call;
  if (!call.takes_tensor_norms || call.outcome == Outcome::measured) return {};
  return norms_->read(state, tensors);
}

}  // namespace fusestep::detail
