// SPDX-License-Identifier: Apache-2.0
#include "hdf5/catalog.hpp"

#include "hdf5/checksum.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <functional>
#include <numeric>

namespace fusestep::detail::hdf5 {
namespace {

static_assert(std::endian::native == std::endian::little,
              "checkpoints are little-endian and are written without conversion");

/// A complex type is encoded as this plus the number of its parts' type.
constexpr std::uint64_t complex_code = 256;

class Encoder {
 public:
  void number(std::uint64_t value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  void put(std::int64_t value) { number(static_cast<std::uint64_t>(value)); }
  void put(double value) { number(std::bit_cast<std::uint64_t>(value)); }
  void put(const std::string& text) {
    number(text.size());
    bytes_ += text;
  }
  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  void clear() { bytes_.clear(); }

 private:
  std::string bytes_;
};

/// Calls `take(bytes)` for each node.
template <class Take>
void encode_nodes(const Catalog& catalog, const Take& take) {
  Encoder out;
  for (const auto& [path, node] : catalog) {
    out.clear();
    out.put(path);
    out.number(node.array ? 1 : 0);
    if (node.array) {
      out.number(static_cast<std::uint64_t>(node.array->element) +
                 (node.array->is_complex ? complex_code : 0));
      out.number(node.array->shape.size());
      for (const std::int64_t extent : node.array->shape) out.put(extent);
    }
    out.number(node.attributes.size());
    for (const auto& [name, value] : node.attributes) {
      out.put(name);
      out.number(value.index());
      std::visit([&](const auto& held) { out.put(held); }, value);
    }
    take(out.bytes());
  }
}

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : bytes_(bytes) {}
  [[nodiscard]] std::size_t left() const { return bytes_.size(); }
  std::uint64_t number() {
    std::uint64_t value = 0;
    std::memcpy(&value, bytes_.data(), sizeof(value));
    bytes_.remove_prefix(sizeof(value));
    return value;
  }
  std::string_view text() {
    const std::uint64_t size = number();
    const std::string_view value = bytes_.substr(0, size);
    bytes_.remove_prefix(size);
    return value;
  }
  Value value() {
    switch (number()) {
      case 0: return static_cast<std::int64_t>(number());
      case 1: return std::bit_cast<double>(number());
      default: return std::string(text());
    }
  }
  void skip_value() {
    if (number() < 2) {
      number();
    } else {
      text();
    }
  }

  // An encoded node is its path, then what `array` reads, then what `attributes` reads.

  std::optional<ArrayType> array() {
    if (number() == 0) return {};
    const std::uint64_t code = number();
    ArrayType type{.element = static_cast<DataType>(code % complex_code),
                   .shape = Shape(number()),
                   .is_complex = code >= complex_code};
    for (std::int64_t& extent : type.shape) extent = static_cast<std::int64_t>(number());
    return type;
  }
  Attributes attributes() {
    Attributes all;
    for (std::uint64_t count = number(); count > 0; --count) {
      const std::string_view name = text();
      all.emplace_hint(all.end(), name, value());
    }
    return all;
  }

 private:
  std::string_view bytes_;
};

Decoder after_path(std::string_view node) {
  Decoder in(node);
  in.text();
  return in;
}

/// Adds the name of the node at `path` if it is just below `prefix`. False if it is not below.
bool note_child(std::string_view prefix, std::string_view path, std::vector<std::string>& names) {
  if (!path.starts_with(prefix)) return false;
  path.remove_prefix(prefix.size());
  if (path.find('/') == std::string_view::npos) names.push_back(unescape(path));
  return true;
}

}  // namespace

std::string ArrayType::element_name() const {
  if (is_complex) return "complex" + std::to_string(16 * size_of(element));
  constexpr std::array<const char*, element_types> names{
      "float32", "float64", "float16", "bfloat16", "int8",  "uint8",
      "int16",   "uint16",  "int32",   "uint32",   "int64", "uint64"};
  return names.at(static_cast<std::size_t>(element));
}

std::int64_t volume(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

std::string describe(const ArrayType& array) {
  std::string text = array.element_name() + " [";
  for (std::size_t axis = 0; axis < array.stored_shape().size(); ++axis) {
    if (axis > 0) text += ", ";
    text += std::to_string(array.shape[axis]);
  }
  return text + ']';
}

std::string escape(std::string_view name) {
  if (name.empty()) return "%";
  constexpr std::string_view digits = "0123456789ABCDEF";
  std::string link;
  link.reserve(name.size());
  const bool is_dot = name == ".";
  for (const char letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    if (letter == '%' || letter == '/' || byte < 0x20 || is_dot) {
      link += {'%', digits[byte / 16], digits[byte % 16]};
    } else {
      link += letter;
    }
  }
  return link;
}

std::string unescape(std::string_view link) {
  std::string name;
  for (std::size_t at = 0; at < link.size(); ++at) {
    if (link[at] != '%') {
      name += link[at];
    } else if (at + 2 < link.size()) {
      unsigned byte = 0;
      std::from_chars(&link[at + 1], &link[at + 1] + 2, byte, 16);
      name += static_cast<char>(byte);
      at += 2;
    }
  }
  return name;
}

Node& add_node(Catalog& catalog, const std::string& path) {
  const auto [place, is_new] = catalog.try_emplace(path);
  if (is_new && !path.empty()) add_node(catalog, path.substr(0, path.rfind('/')));
  return place->second;
}

std::vector<std::string> children(const Catalog& catalog, const std::string& parent) {
  const std::string prefix = parent + '/';
  std::vector<std::string> names;
  auto node = catalog.lower_bound(prefix);
  while (node != catalog.end() && note_child(prefix, node->first, names)) ++node;
  return names;
}

std::string encode(const Catalog& catalog) {
  std::size_t size = 0;
  encode_nodes(catalog, [&](std::string_view bytes) { size += bytes.size(); });
  std::string all;
  all.reserve(size);
  encode_nodes(catalog, [&](std::string_view bytes) { all += bytes; });
  return all;
}

std::uint64_t checksum_of(const Catalog& catalog) {
  std::uint64_t sum = 0;
  std::int64_t done = 0;
  encode_nodes(catalog, [&](std::string_view bytes) {
    sum += checksum(reinterpret_cast<const std::byte*>(bytes.data()), 1, done, std::ssize(bytes));
    done += std::ssize(bytes);
  });
  return sum;
}

EncodedCatalog::EncodedCatalog(std::string bytes) : bytes_(std::move(bytes)) {
  std::size_t arrays = 0;
  for (Decoder in(bytes_); in.left() > 0;) {
    entries_.push_back({bytes_.size() - in.left(), arrays});
    in.text();
    if (in.array()) ++arrays;
    for (std::uint64_t count = in.number(); count > 0; --count) {
      in.text();
      in.skip_value();
    }
  }
}

std::vector<EncodedCatalog::Entry>::const_iterator EncodedCatalog::first_from(
    std::string_view path) const {
  return std::ranges::lower_bound(entries_, path, {},
                                  [&](const Entry& entry) { return Decoder(from(entry)).text(); });
}

const EncodedCatalog::Entry* EncodedCatalog::find(std::string_view path) const {
  const auto entry = first_from(path);
  return entry != entries_.end() && Decoder(from(*entry)).text() == path ? &*entry : nullptr;
}

std::optional<Node> EncodedCatalog::array(std::string_view path) const {
  const Entry* entry = find(path);
  if (entry == nullptr) return {};
  Node node{.array = after_path(from(*entry)).array(), .number = entry->arrays_before};
  return node.array ? std::optional(std::move(node)) : std::nullopt;
}

std::optional<Value> EncodedCatalog::attribute(std::string_view path, std::string_view name) const {
  const Entry* entry = find(path);
  if (entry == nullptr) return {};
  Decoder in = after_path(from(*entry));
  in.array();
  for (std::uint64_t count = in.number(); count > 0; --count) {
    if (in.text() == name) return in.value();
    in.skip_value();
  }
  return {};
}

Attributes EncodedCatalog::attributes(std::string_view path) const {
  const Entry* entry = find(path);
  if (entry == nullptr) return {};
  Decoder in = after_path(from(*entry));
  in.array();
  return in.attributes();
}

std::vector<std::string> EncodedCatalog::children(const std::string& parent) const {
  const std::string prefix = parent + '/';
  std::vector<std::string> names;
  auto entry = first_from(prefix);
  while (entry != entries_.end() && note_child(prefix, Decoder(from(*entry)).text(), names))
    ++entry;
  return names;
}

Catalog EncodedCatalog::decode() const {
  Catalog catalog;
  for (const Entry& entry : entries_) {
    Decoder in(from(entry));
    Node& node = catalog[std::string(in.text())];
    node.array = in.array();
    node.attributes = in.attributes();
    node.number = entry.arrays_before;
  }
  return catalog;
}

std::string list_names(const Catalog& catalog) {
  std::string lines;
  for (const auto& [path, node] : catalog) {
    lines += path;
    for (const auto& [name, value] : node.attributes) lines.append("\t").append(escape(name));
    lines += '\n';
  }
  return lines;
}

}  // namespace fusestep::detail::hdf5
