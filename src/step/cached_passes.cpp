// SPDX-License-Identifier: Apache-2.0
#include "step/cached_passes.hpp"

#include "device/launch.hpp"
#include "step/passes.hpp"

#include <algorithm>

namespace fusestep::detail {
namespace {

struct CachedPassesKernel {
  static constexpr const char* label = "FuseStep::Optimizer::update";
  const Device* on_thread;
  const Batch* parts;
  Tables tables;

  void operator()(std::int64_t index) const { run_passes(*on_thread, tables, parts[index]); }
};

}  // namespace

std::int64_t CachedPasses::largest_tensor(const Device& device, const RuleForm& form,
                                          DataType arithmetic, std::int64_t elements) {
  if (!device.walks_as_cpu() || form.has_lines || form.matrices != nullptr ||
      std::ranges::count_if(form.passes, &PassKind::is_sweep) < 2) {
    return 0;
  }
  // Its arrays must stay in a core's share of the cache, and its sums need no node of the SumTree,
  // which all threads share. It must also be a small part of a thread's work.
  constexpr std::int64_t cache_bytes = std::int64_t{256} << 10U;
  const std::int64_t largest = std::min(cache_bytes / size_of(arithmetic),
                                        (device.tuning().fan_in - 1) * device.tuning().chunk_size);
  const std::int64_t threads = device.concurrency();
  return threads == 1 ? largest : std::min(largest, elements / (16 * threads));
}

CachedPasses::CachedPasses(const Device& device, const Batch& batch, const TableContents& contents)
    : on_thread_(std::make_unique<const Device>(device.beside())) {
  constexpr std::int64_t enough = 8192;  // elements that outweigh the launches of a part
  for (std::int64_t member = batch.members.begin; member < batch.members.end; ++member) {
    const TensorRecord& tensor = contents.tensors[contents.members[member]];
    if (parts_.empty() || costs_.back().count >= enough) {
      Batch& part = parts_.emplace_back(batch);
      part.members.begin = member;
      part.chunks.begin = tensor.first_chunk;
      part.totals.data += member - batch.members.begin;
      costs_.push_back({0, costs_.empty() ? 0 : costs_.back().work_end, 0, 0});
    }
    const std::int64_t cost = tensor.owned.size() + chunk_overhead;
    costs_.back().count += static_cast<std::int32_t>(cost);
    costs_.back().work_end += cost;
    Batch& part = parts_.back();
    part.members.end = member + 1;
    part.chunks.end = tensor.chunks().end;
    part.totals.size = part.members.size();
    part.lead.to_next += static_cast<std::int32_t>(tensor.owned.size());
  }
}

void CachedPasses::run(const Device& device, const Tables& tables) const {
  const CachedPassesKernel kernel{on_thread_.get(), parts_.data(), tables};
  Launch launch = launch_of(kernel, std::ssize(parts_), &each_item<CachedPassesKernel>);
  launch.chunks = costs_.data();
  submit(device, launch);
}

}  // namespace fusestep::detail
