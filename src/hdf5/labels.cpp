// SPDX-License-Identifier: Apache-2.0
#include "hdf5/labels.hpp"

#include "hdf5/disk.hpp"
#include "hdf5/reader.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <random>
#include <ranges>
#include <string_view>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

/// An optimizer that is not sharded knows nothing of other ranks, so the launcher has to say.
int rank_in_job() {
  int rank = 0;
  for (const char* name : {"RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const char* const value = std::getenv(name);
    if (value == nullptr) continue;
    const std::string_view text(value);
    std::from_chars(text.data(), text.data() + text.size(), rank);
    break;
  }
  return std::max(rank, 0);
}

/// Whether the other's run has had the very state of `label`, and has saved it or gone on from it.
bool has_passed(const Listing& listing, const Label& other, const Label& label) {
  return std::ranges::any_of(listing.line_of(other.id), [&](const Label* each) {
    return each->id.digest == label.id.digest || each->parent.digest == label.id.digest;
  });
}

/// The newest file of the run that this rank belongs to, if several ranks have saved here.
const Label* own_latest(const Listing& listing, const std::string& folder) {
  if (listing.files.empty() || listing.label_of(*listing.files.rbegin()) == nullptr) return nullptr;
  std::map<int, const Label*> latest;
  for (const FileNumber& number : listing.files) {
    if (const Label* label = listing.label_of(number)) latest[label->writer] = label;
  }
  if (latest.size() < 2) return nullptr;

  const auto all = std::views::values(latest);
  const Label* const furthest = std::ranges::max(all, {}, [](const Label* each) {
    return std::pair(each->generation, FileNumber{each->id.number});
  });
  const auto is_behind = [&](const Label* each) { return has_passed(listing, *furthest, *each); };
  const int rank = rank_in_job();
  const auto found = latest.find(rank);
  if (found == latest.end()) {
    if (std::ranges::all_of(all, is_behind)) return furthest;
  } else {
    const Label* const own = found->second;
    if (own->id.digest != furthest->id.digest && is_behind(own)) return furthest;
    if (own->generation + 1 >= furthest->generation) return own;  // a kill may part them by one
  }
  throw Error("several ranks have saved different states to " + folder + ", and rank " +
              std::to_string(rank) +
              (found == latest.end() ? " has no file there" : " lags behind") +
              "; give each rank's optimizer a folder of its own, or load one file by its path");
}

bool write_label(const fs::path& folder, const Label& label) {
  return std::ofstream(folder / label.file_name()).good();
}

void remove_labels(const fs::path& folder, const Listing& listing, const FileNumber& number) {
  std::error_code ignored;
  const auto [first, end] = listing.labels.equal_range(number);
  for (auto each = first; each != end; ++each)
    fs::remove(folder / each->second.file_name(), ignored);
}

/// The files of earlier releases have no labels. The one that the run has resumed from brings those
/// before it along, as that release would have pruned them.
std::vector<CheckpointId> unlabelled_line(const Lineage::Origin& origin, const Listing& listing) {
  std::vector<CheckpointId> line;
  for (const FileNumber& number : listing.files) {
    if (!origin.is_from_earlier_release || !(number < FileNumber{origin.id.number})) break;
    if (listing.labels.contains(number) || listing.marked.contains(number)) continue;
    try {
      const Channel alone;
      const Reader file(alone, fs::path(origin.folder) / number.file_name());
      if (file.version() < labelled_format_version) line.push_back({number.digits, file.digest()});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is somebody else's, or damaged
    }
  }
  line.push_back(origin.id);
  return line;
}

}  // namespace

std::vector<std::string> files_to_load(const std::string& folder) {
  const Listing listing(folder);
  const Label* const own = own_latest(listing, folder);
  const auto line = own != nullptr ? listing.line_of(own->id) : std::vector<const Label*>();
  std::vector<std::string> paths;
  for (const FileNumber& number : std::views::reverse(listing.files)) {
    const Label* const label = listing.label_of(number);
    const auto is_own = [&](const Label* each) { return each->id.digest == label->id.digest; };
    const bool is_newer = own != nullptr && FileNumber{own->id.number} < number;
    if (is_newer || (own != nullptr && label != nullptr && std::ranges::none_of(line, is_own)))
      continue;
    paths.push_back(fs::path(folder) / number.file_name());
  }
  return paths;
}

void descend_from(Lineage& lineage, const fs::path& file, std::uint64_t digest,
                  std::int64_t version) {
  const std::scoped_lock lock(lineage.mutex);
  for (auto& [folder, own] : lineage.folders) own.latest.reset();
  lineage.origin = {.id = {.digest = digest},
                    .is_from_earlier_release = version < labelled_format_version};
  lineage.run = 0;
  lineage.generation = 0;
  try {
    const fs::path path = fs::canonical(file);
    const auto number = FileNumber::of_file(path.filename());
    if (!number) return;
    lineage.origin->folder = path.parent_path();
    lineage.origin->id.number = number->digits;
    const Listing listing(path.parent_path());
    if (const Label* label = listing.label_of(lineage.origin->id)) {
      lineage.run = label->run;
      lineage.origin->generation = lineage.generation = label->generation;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the load has succeeded
  }
}

void disown(Lineage& lineage, const fs::path& file) {
  const std::scoped_lock lock(lineage.mutex);
  std::error_code ignored;
  const auto own = lineage.folders.find(fs::canonical(file.parent_path(), ignored));
  if (own == lineage.folders.end()) return;
  std::erase_if(own->second.written, [&](const CheckpointId& id) {
    return FileNumber{id.number}.file_name() == file.filename();
  });
}

void find_ancestors(Lineage& lineage, const fs::path& folder) {
  const std::scoped_lock lock(lineage.mutex);
  while (lineage.run == 0) {
    std::random_device random;
    lineage.run = std::uniform_int_distribution<std::uint64_t>()(random);
  }
  std::optional<CheckpointId>& latest = lineage.folders[folder].latest;
  if (latest || !lineage.origin) return;
  const Lineage::Origin& origin = *lineage.origin;
  const Listing listing(folder);
  if (origin.folder != folder) {
    // The run may have saved here too before it was stopped, or have resumed from a copy.
    for (const auto& [number, label] : listing.labels) {
      const bool is_earlier = label.run == lineage.run && label.generation <= origin.generation;
      if (is_earlier || label.id.digest == origin.id.digest) latest = label.id;
    }
  } else if (listing.label_of(origin.id) != nullptr) {
    latest = origin.id;
  } else {
    for (const CheckpointId& id : unlabelled_line(origin, listing)) {
      remove_labels(folder, listing, {id.number});
      const Label label{.id = id,
                        .parent = latest.value_or(Label().parent),
                        .run = lineage.run,
                        .writer = rank_in_job()};
      if (write_label(folder, label)) latest = id;
    }
  }
}

Label add_label(Lineage& lineage, const fs::path& file, std::uint64_t digest) {
  const std::scoped_lock lock(lineage.mutex);
  const fs::path folder = file.parent_path();
  const FileNumber number = FileNumber::of_file(file.filename()).value();
  Label label{.id = {number.digits, digest},
              .run = lineage.run,
              .generation = lineage.generation + 1,
              .writer = rank_in_job()};
  if (const auto& latest = lineage.folders[folder].latest;
      latest && FileNumber{latest->number} < number) {
    label.parent = *latest;
  }
  remove_labels(folder, Listing(folder), number);
  write_label(folder, label);
  return label;
}

void note_written(Lineage& lineage, const fs::path& folder, const Label& label) {
  const std::scoped_lock lock(lineage.mutex);
  Lineage::InFolder& own = lineage.folders[folder];
  lineage.generation = label.generation;
  std::error_code ignored;
  if (!fs::exists(folder / label.file_name(), ignored)) return;
  own.latest = label.id;
  own.written.insert(label.id);
}

void prune(Lineage& lineage, const fs::path& folder, std::int64_t keep) {
  const std::scoped_lock lock(lineage.mutex);
  Lineage::InFolder& own = lineage.folders[folder];
  Listing listing(folder);
  std::erase_if(own.written,
                [&](const CheckpointId& id) { return listing.label_of(id) == nullptr; });
  std::set<FileNumber> numbers;
  for (const CheckpointId& id : own.written) numbers.insert({id.number});
  for (const Label* label : listing.line_of(own.latest.value_or(CheckpointId{})))
    numbers.insert({label->id.number});

  std::error_code error;
  for (const FileNumber& number : std::views::reverse(numbers)) {
    const fs::path path = folder / number.file_name();
    if (!listing.files.contains(number) || keep-- > 0) continue;
    // A file that the user has protected leaves the run with its label.
    if (is_read_only(path) || fs::remove(path, error)) listing.files.erase(number);
  }
  // A label stays while it leads to an older file, or its own file is still being written.
  for (auto each = listing.labels.begin(); each != listing.labels.end();) {
    const auto& [number, label] = *each;
    const bool is_needed = listing.files.contains(number) ||
                           listing.label_of(label.parent) != nullptr ||
                           std::ranges::count(std::views::keys(listing.partials), number) > 0 ||
                           numbers.empty() || *numbers.rbegin() < number;
    each = !is_needed && fs::remove(folder / label.file_name(), error) ? listing.labels.erase(each)
                                                                       : std::next(each);
  }
}

}  // namespace fusestep::detail::hdf5
