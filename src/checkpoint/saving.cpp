// SPDX-License-Identifier: Apache-2.0
// Optimizers to a checkpoint.

#include "checkpoint/contents.hpp"
#include "checkpoint/entries.hpp"
#include "checkpoint/parts.hpp"
#include "checkpoint/rank_entries.hpp"
#include "device/region.hpp"
#include "hdf5/background.hpp"
#include "hdf5/writer.hpp"

#include <fusestep/checkpoint.hpp>

#include <utility>

namespace fusestep {
namespace detail {
namespace {

using hdf5::OptimizerPaths;

std::string describe_writing(const SaveOptions& options) {
  if (options.writers < 0) {
    throw Error("writers is " + to_text(options.writers) +
                ", expected at least 1, or 0 for one on each node");
  }
  hdf5::check_hints(options.hints);
  std::string lines = "writers is " + to_text(options.writers) + '\n';
  for (const auto& [key, value] : options.hints) {
    lines += "hint " + quote(key) + " is " + quote(value) + '\n';
  }
  return lines;
}

hdf5::Destination destination_of(const Optimizers& optimizers, const Location& location,
                                 const SaveOptions& options) {
  // Striping calls MPI. Without an MPI channel or hints it is left out, as this process may have
  // nothing to do with MPI, or be a fork of a rank.
  const bool uses_mpi =
      optimizers.impl_list().front().optimizer.get().impl_engine().state.channel().is_mpi();
  return {.path = location.impl_path(),
          .keep = location.impl_keep(),
          .writers = options.writers,
          .hints = options.hints,
          .stripes = uses_mpi || !options.hints.empty()};
}

/// A file that is laid out, and the slices to fill it with.
struct Plan {
  hdf5::Writer writer;
  std::vector<hdf5::Slice> slices;
};

Plan plan_save(std::string_view call, const Optimizers& optimizers, const Location& location,
               const SaveOptions& options) {
  FUSESTEP_REGION("save::plan");
  const auto ranks = start_checkpoint(call, optimizers, location, [&] {
    std::string facts = describe_writing(options) + describe_entries(optimizers, options);
    for (const auto& [name, optimizer] : optimizers.impl_list()) {
      const OptimizerState& state = optimizer.get().impl_engine().state;
      state.check_undamaged(call);
      state.check_replays();
      state.check_averages_are_out(call);
      facts += "the number of calls in the window is " +
               to_text(state.read_control().counters.window_calls) + '\n';
    }
    return facts;
  });

  Contents contents(ranks->is_root());
  for (const Optimizers::Named& named : optimizers.impl_list()) {
    OptimizerState& state = named.optimizer.get().impl_engine().state;
    const Scalars scalars = export_scalars(state);
    state.device.wait("FuseStep::save");
    ranks->agree([&] { contents.add_optimizer(OptimizerPaths(named.name), state, scalars); });
  }
  add_entries(*ranks, optimizers, options, contents);
  add_rank_entries(*ranks, optimizers, options, contents);
  return {{ranks, std::move(contents.catalog), contents.version,
           destination_of(optimizers, location, options)},
          std::move(contents.slices)};
}

}  // namespace
}  // namespace detail

SaveResult save(const Optimizers& optimizers, const Location& location,
                const SaveOptions& options) {
  FUSESTEP_REGION("save");
  detail::Plan plan = detail::plan_save("save", optimizers, location, options);
  {
    FUSESTEP_REGION("save::write");
    plan.writer.write(std::move(plan.slices));
  }
  return {.path = plan.writer.path()};
}

void export_weights(const Optimizers& optimizers, const std::string& path) {
  FUSESTEP_REGION("export_weights");
  const auto ranks =
      detail::start_checkpoint("export_weights", optimizers, path, [] { return ""; });
  detail::Contents contents(ranks->is_root());
  ranks->agree([&] {
    for (const auto& [name, optimizer] : optimizers.impl_list()) {
      const detail::OptimizerState& state = optimizer.get().impl_engine().state;
      state.check_undamaged("export_weights");
      state.check_replays();
      contents.add_fp32_weights(detail::OptimizerPaths(name), state);
    }
  });
  detail::hdf5::Writer(ranks, std::move(contents.catalog), contents.version,
                       detail::destination_of(optimizers, path, {}))
      .write(std::move(contents.slices));
}

BackgroundSaver::BackgroundSaver() = default;
BackgroundSaver::BackgroundSaver(BackgroundSaver&&) noexcept = default;
BackgroundSaver& BackgroundSaver::operator=(BackgroundSaver&&) noexcept = default;
BackgroundSaver::~BackgroundSaver() = default;

SaveResult BackgroundSaver::save(const Optimizers& optimizers, const Location& location,
                                 const SaveOptions& options) {
  FUSESTEP_REGION("save");
  wait();
  if (!writer_) writer_ = std::make_unique<detail::BackgroundWriter>();
  detail::Plan plan = detail::plan_save("BackgroundSaver::save", optimizers, location, options);
  SaveResult result{.path = plan.writer.path()};
  {
    FUSESTEP_REGION("save::copy");
    result.foreground_reason = writer_->start(std::move(plan.writer), std::move(plan.slices));
  }
  result.in_background = result.foreground_reason.empty();
  return result;
}

void BackgroundSaver::wait() {
  if (writer_) writer_->wait();
}

}  // namespace fusestep
