// SPDX-License-Identifier: Apache-2.0
// A checkpoint to optimizers: which file, and the order of its two passes.

#include "checkpoint/load_plan.hpp"
#include "checkpoint/parts.hpp"
#include "checkpoint/paths.hpp"
#include "device/region.hpp"
#include "hdf5/folder.hpp"
#include "hdf5/io_tuning.hpp"
#include "hdf5/reader.hpp"

#include <fusestep/checkpoint.hpp>

#include <sstream>
#include <utility>

namespace fusestep {
namespace detail {
namespace {

std::vector<hdf5::Slice> entry_slices(const Optimizers& optimizers, const hdf5::Catalog& file,
                                      const LoadOptions& options) {
  std::vector<hdf5::Slice> slices;
  for (const auto& [name, view] : options.views) {
    const EntryView entry(optimizers, name, view, true);
    const auto node = file.find(entry.slice().path);
    if (node == file.end() || !node->second.array) {
      throw Error(entry.context() + "the file has no View of this name");
    }
    if (!node->second.array->has_numbers_of(entry.array())) {
      throw Error(entry.context() + "it is " + hdf5::describe(*node->second.array) +
                  " in the file, expected " + hdf5::describe(entry.array()));
    }
    slices.push_back(entry.slice());
  }
  return slices;
}

/// Throws Damaged only while nothing has changed.
LoadResult load_file(const Channel& ranks, const Optimizers& optimizers, const std::string& path,
                     const LoadOptions& options) {
  const hdf5::Reader reader(ranks, path);
  const hdf5::Catalog& file = reader.catalog();
  LoadResult result{.loaded = true, .path = path};
  std::vector<LoadPlan> plans;
  std::vector<hdf5::Slice> slices;
  ranks.agree([&] {
    FUSESTEP_REGION("load::plan");
    for (const auto& named : optimizers.impl_list())
      plans.emplace_back(file, named, options, result);
    slices = entry_slices(optimizers, file, options);
    if (file.contains(hdf5::entries_path)) {
      result.values = file.at(hdf5::entries_path).attributes;
    }
  });
  {
    FUSESTEP_REGION("load::verify");
    reader.verify();
  }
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
  return result;
}

std::vector<std::string> newest_first(const Channel& ranks, const std::string& folder) {
  std::istringstream all(ranks.from_root([&] {
    std::string joined;
    for (const std::string& path : hdf5::list_checkpoints(folder)) joined += path + '\0';
    return joined;
  }));
  std::vector<std::string> paths;
  for (std::string path; std::getline(all, path, '\0');) paths.push_back(path);
  return paths;
}

std::string describe(const Optimizers& optimizers, const LoadOptions& options) {
  if (options.restore > Restore::state)
    throw Error("LoadOptions::restore is not a value of Restore");
  for (const auto& [name, optimizer] : optimizers.impl_list()) {
    optimizer.get().impl_engine().state.exchange->check_is_sound("load");
  }
  std::ostringstream lines;
  lines << "restore is " << static_cast<int>(options.restore) << "\nkeep_settings is "
        << options.keep_settings << "\nallow_missing is " << options.allow_missing
        << "\nallow_extra is " << options.allow_extra << '\n';
  return lines.str() + describe_views(optimizers, options.views, true);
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
    } catch (const Error& error) {
      throw Error("loading " + path + ": " + error.what());
    }
  }
  if (damaged.empty()) return {};
  // To start afresh would soon prune these files, which someone may yet mend.
  std::string text = is_folder ? "no checkpoint in " + place + " is whole:" : "loading";
  for (const auto& [path, reason] : damaged) {
    text.append(is_folder ? "\n  " : " ").append(path).append(": ").append(reason);
  }
  throw Error(text);
}

}  // namespace fusestep
