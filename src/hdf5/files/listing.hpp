// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plan/lineage.hpp"

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// The names in a folder of checkpoints.

namespace fusestep::detail::hdf5 {

/// A checkpoint's number. It has six digits or more, since people also number files by date.
struct FileNumber {
  std::string digits = "000000";

  /// The number in a name such as checkpoint-000001.h5.
  static std::optional<FileNumber> of_file(const std::string& name);

  [[nodiscard]] FileNumber next() const;
  [[nodiscard]] std::string file_name() const { return "checkpoint-" + digits + ".h5"; }

  bool operator==(const FileNumber&) const = default;
  bool operator<(const FileNumber& other) const {
    return digits.size() != other.digits.size() ? digits.size() < other.digits.size()
                                                : digits < other.digits;
  }
};

/// What a save has learnt of its file's contents.
struct Summary {
  std::uint64_t digest = 0;
  std::uint64_t infinities = 0;  ///< among the weights
};

/// Says where a checkpoint comes from. It is the name of an empty file, so that pruning need not
/// read old checkpoints, which may be on tape, and equal states give equal files. Only rank 0's
/// are hidden, so that a copy of the visible files still shows that several ranks have saved.
struct Label {
  CheckpointId id{};
  CheckpointId parent{FileNumber().digits};  ///< the run's previous checkpoint in this folder
  std::uint64_t run = 0;
  std::uint64_t generation = 0;
  int writer = 0;  ///< the rank in the whole job
  std::uint64_t infinities = 0;

  [[nodiscard]] std::string file_name() const;
};

/// A partial file is named .fusestep-n<number>-<machine>-<process>-<random>.partial.
inline constexpr std::string_view partial_prefix = ".fusestep-n";

struct Listing {
  /// A folder that does not exist is empty.
  explicit Listing(const std::filesystem::path& folder);

  /// Null if there is none.
  [[nodiscard]] const Label* label_of(const FileNumber& number) const;
  [[nodiscard]] const Label* label_of(const CheckpointId& id) const;
  /// The labels of this checkpoint and its ancestors, the newest first.
  [[nodiscard]] std::vector<const Label*> line_of(const CheckpointId& id) const;

  std::set<FileNumber> files;
  std::multimap<FileNumber, Label> labels;
  std::vector<std::pair<FileNumber, std::filesystem::path>> partials;
  std::set<FileNumber> marked;  ///< as unusable, by release 0.2

 private:
  void add(const std::filesystem::path& folder, const std::string& name);
};

}  // namespace fusestep::detail::hdf5
