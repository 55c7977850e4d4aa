// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/error.hpp>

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

namespace fusestep::detail::checkpoint {

/// The file is at fault, not the program that asks for it, so an older one may serve.
class Damaged : public Error {
 public:
  using Error::Error;
};

/// The machine is at fault, so the file may well be whole.
class SystemFault : public Error {
 public:
  using Error::Error;
};

/// The numbers are part of the format: they enter the catalog's checksum.
enum class Element : std::uint8_t {
  float32 = 0,
  float64 = 1,
  float16 = 2,
  bfloat16 = 3,
  int8 = 4,
  uint8 = 5,
  int16 = 6,
  uint16 = 7,
  int32 = 8,
  uint32 = 9,
  int64 = 10,
  uint64 = 11
};
inline constexpr std::size_t element_types = 12;

std::int64_t size_of(Element element);
std::string name_of(Element element);

inline constexpr std::size_t max_axes = 8;
using Shape = std::vector<std::int64_t>;

std::int64_t volume(const Shape& shape);

struct Array {
  Element element = Element::float32;
  Shape shape{};

  [[nodiscard]] std::int64_t bytes() const { return volume(shape) * size_of(element); }
  bool operator==(const Array&) const = default;
};

/// As in "float32 [3, 4]".
std::string describe(const Array& array);

using Value = std::variant<std::int64_t, double, std::string>;
using Attributes = std::map<std::string, Value>;

/// A group, or with `array` a dataset.
struct Node {
  Attributes attributes{};
  std::optional<Array> array{};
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

/// The catalog as bytes, for its checksum and for other ranks.
std::string encode(const Catalog& catalog);
/// Takes only what `encode` gave, never bytes from a file.
Catalog decode(std::string_view bytes);

// What every file has beside its catalog.
inline constexpr const char* format_name = "FuseStep checkpoint";
inline constexpr std::int64_t format_version = 1;
inline constexpr const char* checksums_path = "/checksums";

/// An array and its place in the table of checksums.
struct ListedArray : Array {
  std::size_t index = 0;
};
using ArrayList = std::map<std::string, ListedArray>;
ArrayList list_arrays(const Catalog& catalog);

inline Array checksum_table(std::size_t arrays) {
  return {.element = Element::uint64, .shape = {static_cast<std::int64_t>(arrays)}};
}

}  // namespace fusestep::detail::checkpoint
