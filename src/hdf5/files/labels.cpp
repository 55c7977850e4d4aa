// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/labels.hpp"

#include "hdf5/bytes/disk.hpp"
#include "hdf5/files/reader.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <random>
#include <ranges>
#include <string_view>
#include <utility>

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

struct Header {
  std::int64_t version = 0;
  std::uint64_t digest = 0;
};

/// None if the file is damaged, or no checkpoint.
std::optional<Header> header_of(const fs::path& path) try {
  const Channel alone;
  const Reader file(alone, path);
  return Header{file.version(), file.digest()};
} catch (const Error&) {
  return {};
}

/// Whether the folder was copied without rank 0's hidden labels, though its state was its own.
bool has_lost_labels(const Listing& listing, const fs::path& folder) {
  const auto labels = std::views::values(listing.labels);
  if (labels.empty() || std::ranges::count(labels, 0, &Label::writer) > 0) return false;
  for (const FileNumber& number : std::views::reverse(listing.files)) {
    if (listing.labels.contains(number)) continue;
    const auto header = header_of(folder / number.file_name());
    if (!header || header->version < labelled_format_version) continue;
    return std::ranges::none_of(labels, [&](const Label& label) {
      return label.id.digest == header->digest || label.parent.digest == header->digest;
    });
  }
  return false;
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
    const auto header = header_of(fs::path(origin.folder) / number.file_name());
    if (header && header->version < labelled_format_version)
      line.push_back({number.digits, header->digest});
  }
  line.push_back(origin.id);
  return line;
}

/// Finds the file in this folder from which a resumed run goes on.
void link_to_origin(Lineage& lineage, const fs::path& folder) {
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
  } else if (const Label* loaded = listing.label_of(origin.id)) {
    if (loaded->writer == rank_in_job()) latest = origin.id;  // another rank may still need its own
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

std::map<FileNumber, Label> files_of_run(const Lineage::InFolder& own, const Listing& listing) {
  std::vector<const Label*> labels = listing.line_of(own.latest.value_or(CheckpointId{}));
  for (const CheckpointId& id : own.written) labels.push_back(listing.label_of(id));
  std::map<FileNumber, Label> files;
  for (const Label* label : labels) {
    if (label != nullptr && listing.files.contains({label->id.number}))
      files.emplace(FileNumber{label->id.number}, *label);
  }
  return files;
}

}  // namespace

std::vector<std::string> files_to_load(const std::string& folder) {
  const Listing listing(folder);
  if (has_lost_labels(listing, folder)) {
    throw Error("several ranks have saved different states to " + folder +
                ", and rank 0's labels are missing; copy the hidden files .fusestep-label-* too, "
                "or load one file by its path");
  }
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
  link_to_origin(lineage, folder);

  // A file is older than its label, unless it has been written again. Only then is it read.
  Lineage::InFolder& own = lineage.folders[folder];
  own.overwritten.clear();
  const Listing listing(folder);
  for (const auto& [number, label] : files_of_run(own, listing)) {
    const fs::path path = folder / number.file_name();
    std::error_code ignored;
    if (fs::last_write_time(path, ignored) <=
        fs::last_write_time(folder / label.file_name(), ignored))
      continue;
    const auto header = header_of(path);
    if (!header || header->digest != label.id.digest) own.overwritten.insert(number.digits);
  }
}

Label add_label(Lineage& lineage, const fs::path& file, Summary summary) {
  const std::scoped_lock lock(lineage.mutex);
  const fs::path folder = file.parent_path();
  const FileNumber number = FileNumber::of_file(file.filename()).value();
  Label label{.id = {number.digits, summary.digest},
              .run = lineage.run,
              .generation = lineage.generation + 1,
              .writer = rank_in_job(),
              .infinities = summary.infinities};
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
  const auto files = files_of_run(own, listing);

  std::error_code error;
  std::uint64_t next_infinities = 0;
  for (const auto& [number, label] : std::views::reverse(files)) {
    const bool is_overwritten = own.overwritten.contains(number.digits);
    // The user may have set those weights, or the run may have diverged. Asking for a doubling
    // keeps few files of a run that masks ever more weights.
    const bool precedes_divergence =
        std::exchange(next_infinities, label.infinities) > 2 * label.infinities;
    if (!is_overwritten && keep-- > 0) continue;
    // A file that stays for good leaves the run with its label.
    const fs::path path = folder / number.file_name();
    if (is_overwritten || precedes_divergence || is_read_only(path) || fs::remove(path, error))
      listing.files.erase(number);
  }
  // A label stays while it leads to an older file, or its own file is still being written.
  for (auto each = listing.labels.begin(); each != listing.labels.end();) {
    const auto& [number, label] = *each;
    const bool is_needed = listing.files.contains(number) ||
                           listing.label_of(label.parent) != nullptr ||
                           std::ranges::count(std::views::keys(listing.partials), number) > 0 ||
                           files.empty() || files.rbegin()->first < number;
    each = !is_needed && fs::remove(folder / label.file_name(), error) ? listing.labels.erase(each)
                                                                       : std::next(each);
  }
}

}  // namespace fusestep::detail::hdf5
