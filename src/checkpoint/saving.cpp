// SPDX-License-Identifier: Apache-2.0
// Optimizers to a checkpoint.

#include "checkpoint/contents.hpp"
#include "checkpoint/differing_entries.hpp"
#include "checkpoint/entries.hpp"
#include "checkpoint/parts.hpp"
#include "checkpoint/rank_entries.hpp"
#include "device/region.hpp"
#include "hdf5/files/background.hpp"
#include "hdf5/files/writer.hpp"
#include "state/replicas.hpp"

#include <fusestep/checkpoint.hpp>

#include <algorithm>
#include <utility>

namespace fusestep {
namespace detail {
namespace {

using hdf5::OptimizerPaths;

std::string describe_writing(const Location& location, const SaveOptions& options) {
  if (options.allow_non_finite && location.impl_keep()) {
    throw Error(
        "allow_non_finite is set for a folder, expected the path of one file: a later job would "
        "resume from that state");
  }
  if (options.writers < 0) {
    throw Error("writers is " + to_text(options.writers) +
                ", expected at least 1, or 0 for one on each node");
  }
  hdf5::check_hints(options.hints);
  std::string lines = "writers is " + to_text(options.writers) + "\nallow_non_finite is " +
                      (options.allow_non_finite ? "1\n" : "0\n");
  for (const auto& [key, value] : options.hints) {
    lines += "hint " + quote(key) + " is " + quote(value) + '\n';
  }
  return lines;
}

/// A file's run is that of the optimizer whose name comes first.
hdf5::Destination destination_of(const Optimizers& optimizers, const Location& location,
                                 const SaveOptions& options) {
  const auto first = std::ranges::min_element(optimizers.impl_list(), {}, &Optimizers::Named::name);
  return {.path = location.impl_path(),
          .keep = location.impl_keep(),
          .writers = options.writers,
          .hints = options.hints,
          .lineage = first->optimizer.get().impl_engine().state.lineage};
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
    std::string facts = describe_writing(location, options) + describe_entries(optimizers, options);
    for (const auto& [name, optimizer] : optimizers.impl_list()) {
      const OptimizerState& state = optimizer.get().impl_engine().state;
      state.check_undamaged(call);
      state.check_replays();
      state.check_averages_are_out(call);
      const Counters counters = state.read_control().counters;
      facts += "the number of calls in the window is " + to_text(counters.window_calls) +
               "\nthe window's loss scale is " + to_text(counters.window_scale) + '\n';
    }
    return facts;
  });

  Contents contents(ranks->is_root());
  for (const Optimizers::Named& named : optimizers.impl_list()) {
    OptimizerState& state = named.optimizer.get().impl_engine().state;
    compare_replicas(state, call);
    const Scalars scalars = export_scalars(state);
    state.device.wait("FuseStep::save");
    ranks->agree([&] {
      contents.add_optimizer(OptimizerPaths(named.name), state, scalars, options.allow_non_finite);
    });
  }
  add_entries(*ranks, optimizers, options, contents);
  add_rank_entries(*ranks, optimizers, options, contents);
  add_differing_entries(*ranks, optimizers, options, contents);
  return {{ranks, std::move(contents.catalog), destination_of(optimizers, location, options)},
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
  for (const auto& [name, optimizer] : optimizers.impl_list()) {
    compare_replicas(optimizer.get().impl_engine().state, "export_weights");
  }
  detail::Contents contents(ranks->is_root());
  ranks->agree([&] {
    for (const auto& [name, optimizer] : optimizers.impl_list()) {
      const detail::OptimizerState& state = optimizer.get().impl_engine().state;
      state.check_undamaged("export_weights");
      state.check_replays();
      contents.add_weights(detail::OptimizerPaths(name), state);
    }
  });
  detail::hdf5::Writer(ranks, std::move(contents.catalog),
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
