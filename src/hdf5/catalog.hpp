// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "formats/data_type.hpp"

#include <fusestep/error.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

// All that a file holds but the elements of its arrays. docs/checkpoint-format.md is the
// specification.

namespace fusestep::detail::hdf5 {

/// The machine is at fault, so the file may well be whole.
class SystemFault : public Error {
 public:
  using Error::Error;
};

inline constexpr std::size_t element_types = static_cast<std::size_t>(DataType::uint64) + 1;

inline constexpr std::size_t max_axes = max_rank;
using Shape = std::vector<std::int64_t>;

std::int64_t volume(const Shape& shape);

struct ArrayType {
  DataType element = DataType::float32;
  Shape shape{};
  /// The last axis then holds real and imaginary parts. In the file, they form one element.
  bool is_complex = false;

  /// The shape as the file has it: without the last axis of a complex array.
  [[nodiscard]] Shape stored_shape() const {
    return {shape.begin(), shape.end() - (is_complex ? 1 : 0)};
  }
  /// NumPy's name for the element type.
  [[nodiscard]] std::string element_name() const;
  /// Complex numbers and pairs of real ones load into each other.
  [[nodiscard]] bool has_numbers_of(const ArrayType& other) const {
    return element == other.element && shape == other.shape;
  }
  [[nodiscard]] std::int64_t bytes() const { return volume(shape) * size_of(element); }
  bool operator==(const ArrayType&) const = default;
};

/// As in "float32 [3, 4]".
std::string describe(const ArrayType& array);

using Value = std::variant<std::int64_t, double, std::string>;
using Attributes = std::map<std::string, Value>;

/// A group, or with `array` a dataset.
struct Node {
  Attributes attributes{};
  std::optional<ArrayType> array{};
  std::size_t number = 0;  ///< by which slices know the array; it is not stored
};

/// Nodes by path. The root's path is empty.
using Catalog = std::map<std::string, Node>;

/// Turns any name into one that HDF5 takes for a link or an attribute, and back.
std::string escape(std::string_view name);
std::string unescape(std::string_view link);

inline std::string child_path(const std::string& parent, std::string_view name) {
  return parent + '/' + escape(name);
}

/// The node at `path`, made with the groups above it if it is new.
Node& add_node(Catalog& catalog, const std::string& path);

/// The unescaped names of the nodes just below `parent`.
std::vector<std::string> children(const Catalog& catalog, const std::string& parent);

/// The catalog as bytes, for other ranks.
std::string encode(const Catalog& catalog);
/// The checksum of the bytes that `encode` gives.
std::uint64_t checksum_of(const Catalog& catalog);

/// A catalog that stays encoded, in a quarter of the memory. Arrays are numbered in its order.
class EncodedCatalog {
 public:
  EncodedCatalog() = default;
  /// Takes only what `encode` gave, never bytes from a file.
  explicit EncodedCatalog(std::string bytes);

  [[nodiscard]] bool contains(std::string_view path) const { return find(path) != nullptr; }
  /// The dataset at `path`, without its attributes. Returns nothing for a group or an unknown path.
  [[nodiscard]] std::optional<Node> array(std::string_view path) const;
  [[nodiscard]] std::optional<Value> attribute(std::string_view path, std::string_view name) const;
  /// None if there is no such node.
  [[nodiscard]] Attributes attributes(std::string_view path) const;
  [[nodiscard]] std::vector<std::string> children(const std::string& parent) const;
  [[nodiscard]] Catalog decode() const;

 private:
  struct Entry {
    std::size_t start;
    std::size_t arrays_before;
  };

  [[nodiscard]] std::string_view from(const Entry& entry) const {
    return std::string_view(bytes_).substr(entry.start);
  }
  [[nodiscard]] std::vector<Entry>::const_iterator first_from(std::string_view path) const;
  [[nodiscard]] const Entry* find(std::string_view path) const;

  std::string bytes_;
  std::vector<Entry> entries_;
};

/// That of the linked HDF5, as in "1.14.5". It makes no call to HDF5.
std::string library_version();

// What every file has beside its catalog.
inline constexpr const char* format_name = "FuseStep checkpoint";
inline constexpr std::int64_t newest_format_version = 3;
/// From this version on, a save to a folder labels its file.
inline constexpr std::int64_t labelled_format_version = 3;
inline constexpr const char* checksums_path = "/checksums";
inline constexpr const char* entries_path = "/entries";
inline constexpr const char* optimizers_path = "/optimizers";
inline constexpr const char* rank_entries_path = "/rank_entries";
/// All of the catalog lies in these.
inline constexpr std::array<std::string_view, 3> top_groups{entries_path, optimizers_path,
                                                            rank_entries_path};
/// An attribute of the root that lists the catalog's names, which tells them from a user's own.
inline constexpr const char* names_attribute = "fusestep_names";
/// One line for each node: its path and its attributes' escaped names, separated by tabs.
std::string list_names(const Catalog& catalog);

enum class Edits : std::uint8_t {
  refused,
  accepted  ///< the checksums are whatever a reader finds
};

inline ArrayType checksum_table(std::size_t arrays) {
  return {.element = DataType::uint64, .shape = {static_cast<std::int64_t>(arrays)}};
}

}  // namespace fusestep::detail::hdf5
