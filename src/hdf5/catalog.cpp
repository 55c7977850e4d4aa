// SPDX-License-Identifier: Apache-2.0
#include "hdf5/catalog.hpp"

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

/// Is added to the number of its parts' type.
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
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : bytes_(bytes) {}
  [[nodiscard]] bool done() const { return bytes_.empty(); }
  std::uint64_t number() {
    std::uint64_t value = 0;
    std::memcpy(&value, bytes_.data(), sizeof(value));
    bytes_.remove_prefix(sizeof(value));
    return value;
  }
  std::string text() {
    const std::uint64_t size = number();
    std::string value(bytes_.substr(0, size));
    bytes_.remove_prefix(size);
    return value;
  }
  Value value() {
    switch (number()) {
      case 0: return static_cast<std::int64_t>(number());
      case 1: return std::bit_cast<double>(number());
      default: return text();
    }
  }

 private:
  std::string_view bytes_;
};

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
  for (const char letter : name) {
    const auto byte = static_cast<unsigned char>(letter);
    if (letter == '%' || letter == '/' || byte < 0x20 || name == ".") {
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
  for (auto node = catalog.lower_bound(prefix);
       node != catalog.end() && node->first.starts_with(prefix); ++node) {
    const std::string_view link = std::string_view(node->first).substr(prefix.size());
    if (link.find('/') == std::string_view::npos) names.push_back(unescape(link));
  }
  return names;
}

std::string encode(const Catalog& catalog) {
  Encoder out;
  for (const auto& [path, node] : catalog) {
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
  }
  return out.take();
}

Catalog decode(std::string_view bytes) {
  Catalog catalog;
  for (Decoder in(bytes); !in.done();) {
    Node& node = catalog[in.text()];
    if (in.number() != 0) {
      const std::uint64_t code = in.number();
      node.array = ArrayType{.element = static_cast<DataType>(code % complex_code),
                             .is_complex = code >= complex_code};
      node.array->shape.resize(in.number());
      for (std::int64_t& extent : node.array->shape)
        extent = static_cast<std::int64_t>(in.number());
    }
    for (std::uint64_t left = in.number(); left > 0; --left) {
      const std::string name = in.text();
      node.attributes[name] = in.value();
    }
  }
  return catalog;
}

ArrayList list_arrays(const Catalog& catalog) {
  ArrayList arrays;
  for (const auto& [path, node] : catalog) {
    if (node.array)
      arrays.emplace_hint(arrays.end(), path, ListedArray{*node.array, arrays.size()});
  }
  return arrays;
}

}  // namespace fusestep::detail::hdf5
