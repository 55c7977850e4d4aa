// SPDX-License-Identifier: Apache-2.0
#include "linalg/blocks.hpp"

#include "device/launch.hpp"

#include <fusestep/config.hpp>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>

namespace fusestep::detail {
namespace {

struct Jobs {
  const std::function<void(std::int64_t, int)>& body;
  std::int64_t count;
  std::atomic<std::int64_t> next = 0;
  std::once_flag has_failed{};
  std::exception_ptr failure{};
};

struct WorkerKernel {
  static constexpr const char* label = "FuseStep::linalg::jobs";
  Jobs* jobs;

  void operator()(std::int64_t worker) const {
    try {
      for (std::int64_t job = jobs->next++; job < jobs->count; job = jobs->next++)
        jobs->body(job, static_cast<int>(worker));
    } catch (...) {
      std::call_once(jobs->has_failed, [&] { jobs->failure = std::current_exception(); });
    }
  }
};

BlockRun block_at(const BlockGrid& grid, std::int64_t block, std::byte* scratch) {
  return {block, 1, Range{.end = grid.rows}.slice(block % grid.down(), grid.height).size(),
          Range{.end = grid.columns}.slice(block / grid.down() % grid.across(), grid.width).size(),
          scratch};
}

}  // namespace

bool BlockGrid::has_dense_panels() const {
  const auto steps_by = [](const Strides& strides, std::int64_t step) {
    return strides.count == 1 && (strides.size() == 1 || strides.axes[0].stride == step);
  };
  return (row_stride == 1 || rows == 1) && steps_by(of_columns, rows) &&
         steps_by(of_matrices, rows * columns);
}

std::int64_t BlockGrid::start_of_panel(std::int64_t panel) const {
  return (panel / across() * columns + panel % across() * width) * rows;
}

Range BlockGrid::blocks_of(Range elements) const {
  if (elements.empty()) return {};
  const auto first_block = [&](std::int64_t element) {
    return (element / rows / columns * across() + element / rows % columns / width) * down();
  };
  return {first_block(elements.begin), first_block(elements.end)};
}

void share_out(const Device& device, std::int64_t jobs,
               const std::function<void(std::int64_t, int)>& body) {
  if (device.stays_on_thread()) {
    for (std::int64_t job = 0; job < jobs; ++job) body(job, 0);
    return;
  }
  Jobs shared{body, jobs};
  const WorkerKernel kernel{&shared};
  run(device, launch_of(kernel, std::min<std::int64_t>(jobs, device.concurrency()),
                        &each_item<WorkerKernel>));
  if (shared.failure) std::rethrow_exception(shared.failure);
}

void for_each_run(const Device& device, const BlockGrid& grid, Range blocks, std::int64_t period,
                  const BlockScratch& scratch,
                  const std::function<void(const Device&, const BlockRun&)>& body) {
  if (FUSESTEP_HAS_BLAS != 0 && device.walks_as_cpu()) {
    const std::int64_t threads = device.concurrency();
    const bool are_small = std::max(grid.height, grid.width) <= 384;
    if (are_small || 4 * blocks.size() >= 3 * round_up(blocks.size(), threads)) {
      const Device alone = device.beside();
      return share_out(device, blocks.size(), [&](std::int64_t job, int worker) {
        body(alone,
             block_at(grid, blocks.begin + job, scratch.data + worker * scratch.bytes_per_block));
      });
    }
  }
  for (std::int64_t first = blocks.begin; first < blocks.end;) {
    BlockRun run = block_at(grid, first, scratch.data);
    for (++first; first < blocks.end && first % period != 0 && run.count < scratch.blocks;
         ++first, ++run.count) {
      const BlockRun next = block_at(grid, first, nullptr);
      if (next.rows != run.rows || next.columns != run.columns) break;
    }
    body(device, run);
  }
}

}  // namespace fusestep::detail
