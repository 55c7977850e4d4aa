// SPDX-License-Identifier: Apache-2.0
// A checkpoint to optimizers: which file, and the order of its two passes.

#include "checkpoint/entries.hpp"
#include "checkpoint/load_plan.hpp"
#include "checkpoint/parts.hpp"
#include "checkpoint/rank_entries.hpp"
#include "device/region.hpp"
#include "hdf5/folder.hpp"
#include "hdf5/io_tuning.hpp"
#include "hdf5/reader.hpp"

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
  // Marks a file that fails to read, so that later saves neither count nor remove it.
  const auto reading = [&](const auto& work) {
    try {
      work();
    } catch (const Error&) {
      if (ranks.is_root()) hdf5::note_usable(path, false);
      throw;
    }
  };
  std::optional<hdf5::Reader> reader;
  reading([&] { reader.emplace(ranks, path); });
  LoadResult result{.loaded = true, .path = path};
  std::vector<LoadPlan> plans;
  std::vector<hdf5::Slice> slices;
  std::vector<hdf5::Slice> shapes;
  std::optional<RankEntries> own;
  ranks.agree([&] {
    FUSESTEP_REGION("load::plan");
    const hdf5::EncodedCatalog& file = reader->catalog();
    for (const auto& named : optimizers.impl_list())
      plans.emplace_back(file, named, options, result);
    slices = entry_slices(optimizers, file, options);
    shapes = own.emplace(ranks, optimizers, file, options).shape_slices();
    result.values = file.attributes(hdf5::entries_path);
  });
  reader->drop_catalog();
  reading([&] {
    FUSESTEP_REGION("load::verify");
    reader->verify();
    if (!options.per_rank.empty()) reader->read(shapes);
  });
  ranks.agree([&] { own->add_slices(slices); });
  if (hdf5::io_tuning().after_verifying) hdf5::io_tuning().after_verifying();

  try {
    FUSESTEP_REGION("load::read");
    ranks.agree([&] {
      for (LoadPlan& plan : plans) plan.start(slices);
    });
    reading([&] { reader->read(slices); });
  } catch (const Error& error) {
    throw Error(std::string(error.what()) +
                ". This was after the file had been verified, so the state is now mixed: step and "
                "save refuse until a load succeeds");
  }
  for (LoadPlan& plan : plans) plan.finish();
  own->add_values(result.values);
  if (ranks.is_root()) hdf5::note_usable(path, true);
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
  // Throw: starting from scratch would hide the loss of these files, which may yet be repaired.
  std::string text = is_folder ? "no checkpoint in " + place + " is whole:" : "loading";
  for (const auto& [path, reason] : damaged) {
    text.append(is_folder ? "\n  " : " ").append(path).append(": ").append(reason);
  }
  throw Error(text);
}

}  // namespace fusestep
