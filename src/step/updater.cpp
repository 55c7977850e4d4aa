// SPDX-License-Identifier: Apache-2.0
#include "step/updater.hpp"

#include "backend/backend.hpp"
#include "kernels/kernels.hpp"
#include "step/passes.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <map>
#include <tuple>

namespace fusestep::detail {
namespace {

Tables tables_for_update(const OptimizerState& state) {
  Tables tables = state.tables.owned();
  tables.all_are_regular = !state.tables.has_limits && state.list.strides().empty() ? 1 : 0;
  if (state.device.is_capturing()) {
    state.tables.were_captured = true;
    if (tables.all_are_regular != 0) state.tables.regular_step_was_captured = true;
  }
  return tables;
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

Updater::Updater(const Device& device, const TensorList& list, TableContents& contents) {
  BatchPlan plan(sort_into_batches(device, list, contents), device.tuning().chunk_size);
  for (std::size_t index = 0; TensorRecord& tensor : contents.tensors) {
    const Range chunks = plan.chunks_of_tensor[index++];
    tensor.first_chunk = static_cast<std::int32_t>(chunks.begin);
    tensor.chunk_count = static_cast<std::int32_t>(chunks.size());
  }
  for (std::size_t index = 0; Entry& entry : entries_) {
    const BatchPlan::Extent& extent = plan.batches[index++];
    entry.batch.members = extent.members;
    entry.batch.chunks = extent.chunks;
    entry.batch.most_chunks = extent.most_chunks;
    contents.step_stride = std::max(contents.step_stride, entry.batch.form->step_bytes);
  }
  contents.members = std::move(plan.members);
  contents.owned_chunks = std::move(plan.chunks);
  plan_workspaces(device, list, contents);
}

// Batches are numbered as they first appear, so that every rank has the collective ones in the same
// order.
std::vector<BatchPlan::Tensor> Updater::sort_into_batches(const Device& device,
                                                          const TensorList& list,
                                                          const TableContents& contents) {
  std::int64_t elements = 0;
  for (const TensorRecord& tensor : contents.tensors) elements += tensor.owned.size();
  using Key = std::tuple<std::uintptr_t, DataType, bool, bool, std::int32_t, std::size_t>;
  std::map<Key, int> latest;
  std::map<BlockGrid, std::size_t> grids;
  std::vector<BatchPlan::Tensor> sorted;
  for (const TensorRecord& tensor : contents.tensors) {
    const TensorEntry& given = list.tensors()[sorted.size()];
    Entry entry{{.form = &given.form(),
                 .arithmetic = arithmetic_type(tensor.weight_type),
                 .has_coded_moments = tensor.moment_type == DataType::int8}};
    Batch& batch = entry.batch;
    const std::int64_t size = tensor.owned.size();
    entry.fits_in_cache =
        !contents.is_sharded && size > 0 &&
        size <= CachedPasses::largest_tensor(device, *batch.form, batch.arithmetic, elements);
    const bool is_matrix = given.grid && size > 0;
    const auto [found, is_new] = latest.try_emplace(
        {reinterpret_cast<std::uintptr_t>(batch.form), batch.arithmetic, batch.has_coded_moments,
         entry.fits_in_cache, is_matrix ? tensor.group : -1,
         is_matrix ? grids.try_emplace(*given.grid, grids.size()).first->second : 0});
    const auto index = static_cast<std::int32_t>(sorted.size());
    if (is_new ||
        (is_matrix && !entries_[found->second].matrices->take(device, index, tensor.owned))) {
      if (is_matrix) entry.matrices = std::make_shared<MatrixWork>(given, index, tensor.owned);
      found->second = static_cast<int>(entries_.size());
      entries_.push_back(std::move(entry));
    }
    sorted.push_back({.batch = found->second, .owned = tensor.owned});
  }
  return sorted;
}

void Updater::plan_workspaces(const Device& device, const TensorList& list,
                              TableContents& contents) {
  std::int64_t most_members = 0;
  std::int64_t matrix_bytes = 0;
  for (const auto& [batch, fits_in_cache, cached, lines, matrices] : entries_) {
    const std::span<const PassKind> passes = batch.form->passes;
    if (passes.size() > 1 || (passes.size() == 1 && passes[0].finish != nullptr))
      most_members = std::max(most_members, batch.members.size());
    if (matrices) matrix_bytes = std::max(matrix_bytes, matrices->workspace_bytes(device));
    if (batch.form->matrices != nullptr && batch.form->matrices->waits_for_device)
      waits_for_device_ = true;
  }
  if (most_members == 0) return;
  totals_ = {device, "FuseStep::Tables::totals", static_cast<std::size_t>(most_members)};
  if (matrix_bytes > 0) {
    matrix_workspace_ = device.allocate("FuseStep::Matrices::workspace", matrix_bytes);
    std::ignore = device.blas();  // so that a graph can capture the first step
  }
  if (std::ranges::any_of(entries_,
                          [](const Entry& each) { return each.batch.form->needs_shape; })) {
    for (const TensorEntry& tensor : list.tensors()) {
      const TensorShape shape = tensor.whole_shape();
      contents.matrices.push_back({.rows = shape.rows, .columns = shape.columns});
    }
  }

  for (Entry& entry : entries_) {
    Batch& batch = entry.batch;
    batch.totals = {totals_.data(), std::min(most_members, batch.members.size())};
    if (entry.fits_in_cache) entry.cached.emplace(device, batch, contents);
    if (batch.form->has_lines)
      batch.line_sums = entry.lines.emplace(device, list, batch, contents).sums();
    if (entry.matrices)
      batch.workspace = entry.matrices->place(device, matrix_workspace_.get(), contents.matrices);
  }
}

void Updater::check_capture(const OptimizerState& state) const {
  // With accumulation, the host asks whether the window has closed. On SYCL, Kokkos may copy gemm's
  // arguments to the device, and wait to reuse that buffer.
  const bool is_sycl = backend::kind == backend::Kind::sycl && !state.device.is_host();
  const char* step = waits_for_device_     ? "SOAP's step"
                     : state.window.exists ? "Muon's step with accumulation"
                     : is_sycl             ? "Muon's step on SYCL"
                                           : nullptr;
  if (step != nullptr && matrix_workspace_ && state.device.is_capturing()) {
    throw Error(std::string("a graph is being captured, and cannot hold ") + step +
                ", which waits for the device; step outside the graph");
  }
}

bool Updater::has_trust_ratios() const {
  return std::ranges::any_of(entries_,
                             [](const Entry& entry) { return entry.batch.form->has_trust_ratio; });
}

void Updater::prepare(const OptimizerState& state) const {
  take_counts(state);
  const Tables tables = state.tables.owned();
  for (const Entry& entry : entries_) entry.batch.form->prepare(state.device, tables, entry.batch);
  show_counts(state);
  if (state.tables.has_followers || state.tables.has_noise_keys) {
    launch_start_state(state.device, tables, {.end = state.tables.owned_chunks()},
                       StartScope::before_update);
  }
}

void Updater::update(const OptimizerState& state, const Request& request) const {
  const NormRecorder* norms = request.takes_norms ? norms_.get() : nullptr;
  Tables tables = tables_for_update(state);
  if (state.tables.has_noise_keys && state.distribution().ranks > 1) add_up_noise_keys(state);
  tables.zeroes_gradients = request.zeroes_gradients ? 1 : 0;
  // With accumulation most calls update nothing, and asking the device costs less than running the
  // matrix products.
  MatrixWork::Known known;
  if (matrix_workspace_ &&
      (waits_for_device_ || state.window.exists || state.distribution().is_sharded))
    known.progress = state.tables.progress.read(state.device);
  if (matrix_workspace_ && waits_for_device_)
    known.records = state.tables.tensors.read(state.device);
  std::vector<MatrixMember> members;

  for (const Entry& entry : entries_) {
    if (entry.cached && norms == nullptr) {
      entry.cached->run(state.device, tables);
      continue;
    }
    std::optional<MatrixBatch> matrices;
    if (entry.matrices) matrices = entry.matrices->for_step(state, known, members);
    run_passes(state.device, tables, entry.batch,
               {.state = &state,
                .lines = entry.lines ? &*entry.lines : nullptr,
                .norms = norms,
                .matrices = matrices ? &*matrices : nullptr});
  }
  if (norms != nullptr) norms->finish(state);
}

void Updater::evaluate(const OptimizerState& state) const {
  for (const Entry& entry : entries_) {
    const auto launch = entry.batch.form->evaluate;
    if (launch != nullptr) launch(state.device, state.tables.owned(), entry.batch);
  }
}

void Updater::reserve_norms(const OptimizerState& state) {
  if (!norms_) norms_ = std::make_unique<const NormRecorder>(state);
}

std::vector<TensorNorms> Updater::read_norms(const OptimizerState& state, Range tensors) const {
  if (!norms_) return {};
  const Call call = state.read_control().call;
  if (!call.takes_tensor_norms || call.outcome == Outcome::measured) return {};
  return norms_->read(state, tensors);
}

}  // namespace fusestep::detail
