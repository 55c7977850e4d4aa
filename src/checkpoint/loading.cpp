// SPDX-License-Identifier: Apache-2.0
// A checkpoint to optimizers: which file, and the order of its two passes.

#include "checkpoint/differing_entries.hpp"
#include "checkpoint/entries.hpp"
#include "checkpoint/load_plan.hpp"
#include "checkpoint/parts.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/rank_entries.hpp"
#include "device/region.hpp"
#include "hdf5/bytes/io_tuning.hpp"
#include "hdf5/files/labels.hpp"
#include "hdf5/files/reader.hpp"

#include <fusestep/checkpoint.hpp>

#include <optional>
#include <sstream>
#include <utility>

namespace fusestep {
namespace detail {
namespace {

/// Throws Damaged only before any optimizer has changed, so the caller may try an older file.
LoadResult load_file(const Channel& ranks, const Optimizers& optimizers, const std::string& path,
                     const LoadOptions& options) {
  hdf5::Reader reader(ranks, path);
  LoadResult result{.loaded = true, .path = path};
  std::vector<LoadPlan> plans;
  std::vector<hdf5::Slice> slices;
  std::vector<hdf5::Slice> shapes;
  std::optional<DifferingEntries> differing;
  std::optional<RankEntries> own;
  bool takes_all = options.restore != Restore::weights;
  ranks.agree([&] {
    FUSESTEP_REGION("load::plan");
    const hdf5::EncodedCatalog& file = reader.catalog();
    result.values = file.attributes(hdf5::entries_path);
    if (options.impl_preview) {
      std::map<std::string, std::vector<std::string>> tensors;
      for (const auto& [name, optimizer] : optimizers.impl_list())
        tensors[name] = file.children(hdf5::OptimizerPaths(name).kind("weight"));
      options.impl_preview(result.values, tensors);
    }
    for (const auto& named : optimizers.impl_list())
      plans.emplace_back(file, named, options, result);
    const LoadOptions& entries = differing.emplace(ranks, file, options).options();
    slices = entry_slices(optimizers, file, entries);
    shapes = own.emplace(ranks, optimizers, file, entries).shape_slices();
    takes_all = takes_all && result.extra.empty() &&
                file.children(hdf5::optimizers_path).size() == plans.size();
  });
  reader.drop_catalog();
  {
    FUSESTEP_REGION("load::verify");
    reader.verify();
    if (!differing->options().per_rank.empty()) reader.read(shapes);
  }
  ranks.agree([&] {
    own->add_slices(slices);
    differing->add_slices(slices);
  });
  if (hdf5::io_tuning().after_verifying) hdf5::io_tuning().after_verifying();

  try {
    FUSESTEP_REGION("load::read");
    ranks.agree([&] {
      for (LoadPlan& plan : plans) plan.start(slices);
    });
    reader.read(slices);
  } catch (const Error& error) {
    throw Error(std::string(error.what()) +
                ". This was after the file had been verified, so the state is now mixed: step and "
                "save refuse until a load succeeds");
  }
  for (LoadPlan& plan : plans) plan.finish();
  own->add_values(result.values);
  differing->complete(result);
  // A file that holds more than the run has taken is not one of the run's own.
  if (!takes_all || !ranks.is_root()) return result;
  for (const auto& [name, optimizer] : optimizers.impl_list()) {
    hdf5::descend_from(*optimizer.get().impl_engine().state.lineage, path, reader.digest(),
                       reader.version());
  }
  return result;
}

std::vector<std::string> newest_first(const Channel& ranks, const std::string& folder) {
  std::istringstream all(ranks.from_root([&] {
    std::string joined;
    for (const std::string& path : hdf5::files_to_load(folder)) joined += path + '\0';
    return joined;
  }));
  std::vector<std::string> paths;
  for (std::string path; std::getline(all, path, '\0');) paths.push_back(path);
  return paths;
}

std::string describe(const Optimizers& optimizers, const LoadOptions& options) {
  if (options.restore > Restore::state)
    throw Error("restore is " + std::to_string(static_cast<int>(options.restore)) +
                ", expected everything, weights or state");
  for (const auto& [name, optimizer] : optimizers.impl_list()) {
    optimizer.get().impl_engine().state.exchange->check_is_sound("load");
  }
  std::ostringstream lines;
  lines << "restore is " << static_cast<int>(options.restore) << "\nkeep_settings is "
        << (!options.keep_settings   ? "not set"
            : *options.keep_settings ? "1"
                                     : "0")
        << "\nallow_missing is " << options.allow_missing << "\nallow_extra is "
        << options.allow_extra << '\n';
  return lines.str() + describe_entries(optimizers, options);
}

}  // namespace
}  // namespace detail

LoadResult load(const Optimizers& optimizers, const Location& location,
                const LoadOptions& options) {
  FUSESTEP_REGION("load");
  const auto ranks = detail::start_checkpoint(
      "load", optimizers, location, [&] { return detail::describe(optimizers, options); });
  for (const auto& [name, optimizer] : optimizers.impl_list()) {
    settle_jobs(optimizer.get().impl_engine().state);
    if (options.restore != Restore::weights)
      optimizer.get().impl_engine().state.given.close_for_load();
  }
  const std::string& place = location.impl_path();
  const bool is_folder = location.impl_keep().has_value();
  std::vector<LoadResult::PassedOver> damaged;
  for (const std::string& path :
       is_folder ? detail::newest_first(*ranks, place) : std::vector{place}) {
    try {
      LoadResult result = detail::load_file(*ranks, optimizers, path, options);
      result.passed_over = std::move(damaged);
      return result;
    } catch (const detail::Damaged& error) {
      damaged.push_back({.path = path, .reason = error.what()});
      for (const auto& [name, optimizer] : optimizers.impl_list()) {
        detail::hdf5::disown(*optimizer.get().impl_engine().state.lineage, path);
      }
    } catch (const Error& error) {
      throw Error("loading " + path + ": " + error.what());
    }
  }
  if (damaged.empty() && options.restore == Restore::weights) {
    throw Error("there is no checkpoint in " + place +
                ", expected one with the weights to restore");
  }
  if (damaged.empty()) return {};
  // Throw: starting from scratch would hide the loss of these files, which may yet be repaired.
  std::string text = is_folder ? "no checkpoint in " + place + " is whole:" : "loading";
  for (const auto& [path, reason] : damaged) {
    text.append(is_folder ? "\n  " : " ").append(path).append(": ").append(reason);
  }
  throw Error(text);
}

}  // namespace fusestep
