// SPDX-License-Identifier: Apache-2.0
#include "step/table_set.hpp"

#include "rules/registry.hpp"
#include "step/kernels.hpp"
#include "step/sum_tree.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace fusestep::detail {
namespace {

const RuleKind& rule_of(const Batch& batch) {
  return rule_kinds()[static_cast<std::size_t>(batch.kind)];
}

/// The largest tensor that one thread takes through both of LAMB's passes: its arrays must stay in
/// a core's share of the cache, and it must be a small part of a thread's work.
std::int64_t largest_cached_tensor(const Device& device, const TableContents& contents,
                                   DataType arithmetic, std::int64_t batch_size) {
  if (contents.sharded || !device.walks_as_cpu()) return -1;
  const std::int64_t cache_elements = cached_direction_bytes / size_of(arithmetic);
  const std::int64_t threads = device.concurrency();
  return threads == 1 ? cache_elements : std::min(cache_elements, batch_size / (16 * threads));
}

}  // namespace

TableSet::TableSet(const Device& device, TableContents contents) : sharded_(contents.sharded) {
  plan_owned_chunks(device, contents);
  plan_matrices(device, contents);
  if (sharded_) {
    plan_whole_chunks(device, contents);
    present_elsewhere = {device, "FuseStep::Tables::presence", contents.tensors.size()};
  }
  const std::size_t most_chunks = std::max(owned_chunks_.size(), whole_chunks_.size());
  partials_ = {device, "FuseStep::Tables::partials", 2 * most_chunks};
  sum_nodes_ = {device, "FuseStep::Tables::sum_nodes", sum_tree_nodes(device, most_chunks)};
  control = {device, "FuseStep::Tables::control", std::span(&contents.control, 1)};
  groups = {device, "FuseStep::Tables::groups", contents.groups};
  tensors = {device, "FuseStep::Tables::tensors", contents.tensors};
  bindings = {device, "FuseStep::Tables::bindings", contents.bindings};
  progress = {device, "FuseStep::Tables::progress", contents.progress};
}

void TableSet::plan_owned_chunks(const Device& device, TableContents& contents) {
  std::map<std::tuple<int, DataType, bool>, std::vector<std::int32_t>> batch_members;
  for (std::int32_t index = 0; const TensorRecord& tensor : contents.tensors) {
    batch_members[{contents.kinds[tensor.group], arithmetic_type(tensor.weight_type),
                   tensor.moment_type == DataType::int8}]
        .push_back(index++);
  }

  std::vector<std::int32_t> members;
  std::vector<Chunk> chunks;
  std::size_t most_norms = 0;
  for (const auto& [key, indices] : batch_members) {
    Batch batch{.kind = std::get<0>(key),
                .arithmetic = std::get<1>(key),
                .has_coded_moments = std::get<2>(key),
                .members = {.begin = std::ssize(members)},
                .chunks = {.begin = std::ssize(chunks)}};
    std::int64_t batch_size = 0;
    for (const std::int32_t index : indices) batch_size += contents.owned_sizes[index];
    const std::int64_t cached =
        largest_cached_tensor(device, contents, batch.arithmetic, batch_size);

    for (const std::int32_t index : indices) {
      TensorRecord& tensor = contents.tensors[index];
      const std::int64_t size = contents.owned_sizes[index];
      tensor.first_chunk = static_cast<std::int32_t>(chunks.size());
      append_chunks(chunks, index, {.begin = tensor.owned_begin, .end = tensor.owned_begin + size},
                    device.tuning().block);
      tensor.chunk_count = static_cast<std::int32_t>(chunks.size()) - tensor.first_chunk;
      tensor.fits_in_cache = size <= cached;
      batch.most_chunks = std::max<std::int64_t>(batch.most_chunks, tensor.chunk_count);
      members.push_back(index);
    }
    batch.members.end = std::ssize(members);
    batch.chunks.end = std::ssize(chunks);
    batches_.push_back(batch);
    if (sharded_ && rule_of(batch).find_directions != nullptr) {
      most_norms = std::max(most_norms, indices.size());
    }
  }
  members_ = {device, "FuseStep::Tables::members", members};
  owned_chunks_ = {device, "FuseStep::Tables::chunks", chunks};
  norm_shares_ = {device, "FuseStep::Tables::norm_shares", most_norms};
}

void TableSet::plan_whole_chunks(const Device& device, const TableContents& contents) {
  // Every rank holds this table for the whole model, so its chunks are larger.
  std::vector<Chunk> chunks;
  for (std::int32_t index = 0; const std::int64_t size : contents.sizes) {
    append_chunks(chunks, index++, {.end = size}, whole_tensor_blocks * device.tuning().block);
  }
  whole_chunks_ = {device, "FuseStep::Tables::whole_chunks", chunks};
}

void TableSet::plan_matrices(const Device& device, const TableContents& contents) {
  std::int64_t workspace_bytes = 0;
  for (const auto& [index, shape] : contents.matrices) {
    const TensorRecord& tensor = contents.tensors[index];
    if (tensor.chunk_count == 0) continue;
    const DataType arithmetic = arithmetic_type(tensor.weight_type);
    matrices_.push_back({.shape = shape,
                         .chunks = tensor.chunks(),
                         .tensor = index,
                         .group = tensor.group,
                         .arithmetic = arithmetic,
                         .has_coded_moments = tensor.moment_type == DataType::int8});
    workspace_bytes = std::max(workspace_bytes, shape.workspace() * size_of(arithmetic));
  }
  workspace_ = device.allocate("FuseStep::Muon::workspace", workspace_bytes);
}

Tables TableSet::owned() const {
  return {.control = control.data(),
          .groups = groups.data(),
          .tensors = tensors.data(),
          .bindings = bindings.data(),
          .progress = progress.data(),
          .present_elsewhere = present_elsewhere.data(),
          .members = members_.data(),
          .chunks = owned_chunks_.data(),
          .partials = partials_.data(),
          .sum_nodes = sum_nodes_.data()};
}

Tables TableSet::whole() const {
  Tables tables = owned();
  if (sharded_) tables.chunks = whole_chunks_.data();
  return tables;
}

std::int64_t TableSet::owned_chunks() const {
  return static_cast<std::int64_t>(owned_chunks_.size());
}

std::int64_t TableSet::whole_chunks() const {
  return sharded_ ? static_cast<std::int64_t>(whole_chunks_.size()) : owned_chunks();
}

void TableSet::prepare(const Device& device) const {
  for (const Batch& batch : batches_) rule_of(batch).prepare(device, owned(), batch);
}

void TableSet::find_trust_ratios(const Device& device, const Batch& batch,
                                 const UpdateContext& context) const {
  rule_of(batch).find_directions(device, owned(), batch);
  launch_sum_norms(device, owned(), batch, norm_shares_.data());
  if (!sharded_) return;
  std::vector<Tally> norms = norm_shares_.read(device);
  context.add_across_ranks(std::span(norms).first(static_cast<std::size_t>(batch.members.size())));
  norm_shares_.write(device, 0, norms);
  launch_set_trust_ratios(device, owned(), batch.members, norm_shares_.data());
}

void TableSet::update_matrices(const Device& device, const UpdateContext& context) const {
  if (matrices_.empty()) return;
  std::vector<Progress> known;
  if (context.skips_idle_matrices) known = progress.read(device);
  for (const Matrix& matrix : matrices_) {
    if (!known.empty() && !known[matrix.tensor].updates) continue;
    const GroupEntry& group = context.groups[matrix.group];
    group.kind().update_matrix(device, owned(), matrix, group.rule, workspace_.get());
  }
}

void TableSet::update(const Device& device, const UpdateContext& context) const {
  for (const Batch& batch : batches_) {
    const RuleKind& rule = rule_of(batch);
    if (rule.find_directions != nullptr) find_trust_ratios(device, batch, context);
    if (rule.update != nullptr) rule.update(device, owned(), batch);
  }
  update_matrices(device, context);
}

}  // namespace fusestep::detail
