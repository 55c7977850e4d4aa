// SPDX-License-Identifier: Apache-2.0
#include "tools/inspect/printing.hpp"

#include "checkpoint/paths.hpp"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <ostream>
#include <utility>
#include <vector>

namespace fusestep::detail::hdf5 {
namespace {

using Json = nlohmann::json;

/// Names are bytes, and need not be UTF-8.
std::string dump(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

/// The shortest text that reads back as `value`, or one of so many digits.
template <class... Precision>
std::string to_text(double value, Precision... digits) {
  std::array<char, 32> text{};
  const auto result = std::to_chars(text.data(), text.data() + text.size(), value,
                                    std::chars_format::general, digits...);
  return {text.data(), result.ptr};
}

std::string to_text(const Value& value) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&value)) return to_text(*real);
  return quote(std::get<std::string>(value));
}

/// Infinities and NaN become strings, as JSON has no such numbers.
Json to_json(const Value& value) {
  const auto* real = std::get_if<double>(&value);
  if (real != nullptr && !std::isfinite(*real)) return to_text(value);
  return std::visit([](const auto& held) { return Json(held); }, value);
}

/// Quoted only if it would otherwise be misread.
std::string shown(const std::string& name) {
  const std::string quoted = quote(name);
  const bool plain =
      !name.empty() && quoted.size() == name.size() + 2 && quoted.find(' ') == std::string::npos;
  return plain ? name : quoted;
}

void print_attributes(std::ostream& out, const std::string& title, const Catalog& catalog,
                      const std::string& path) {
  constexpr std::size_t width = 100;
  const auto node = catalog.find(path);
  if (node == catalog.end()) return;
  std::string line = title + ':';
  for (const auto& [name, value] : node->second.attributes) {
    if (name == given_attribute) continue;
    const std::string item = ' ' + shown(name) + '=' + to_text(value);
    if (line.size() + item.size() > width) out << std::exchange(line, "   ") << '\n';
    line += item;
  }
  out << line << '\n';
}

using Row = std::vector<std::string>;

void print_table(std::ostream& out, const std::vector<Row>& rows) {
  if (rows.size() == 1) return;
  std::vector<std::size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  out << '\n';
  for (const Row& row : rows) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) {
      out << row[i] << std::string(widths[i] + 2 - row[i].size(), ' ');
    }
    out << row.back() << '\n';
  }
}

void print_tensors(std::ostream& out, const Catalog& catalog, const Norms& norms,
                   const OptimizerPaths& paths) {
  std::vector<std::string> kinds = children(catalog, paths.kinds());
  std::ranges::stable_partition(kinds, [](const std::string& kind) { return kind == weight_kind; });
  std::vector<Row> rows{{"tensor", "type and shape", "group", "steps"}};
  for (const std::string& kind : kinds) rows[0].push_back('|' + shown(kind) + '|');
  for (const std::string& tensor : children(catalog, paths.kind(weight_kind))) {
    const Node& weight = catalog.at(paths.array(weight_kind, tensor));
    Row row{shown(tensor), weight.array ? describe(*weight.array) : "-"};
    for (const char* name : {"group", "steps"}) {
      row.push_back(weight.attributes.contains(name) ? to_text(weight.attributes.at(name)) : "-");
    }
    for (const std::string& kind : kinds) {
      const auto norm = norms.find(paths.array(kind, tensor));
      row.push_back(norm == norms.end() ? "-" : to_text(norm->second, 6));
    }
    rows.push_back(std::move(row));
  }
  print_table(out, rows);
}

Json to_json(const Catalog& catalog, const Norms& norms, const std::string& path) {
  const Node& node = catalog.at(path);
  Json json = Json::object();
  if (node.array) {
    json["type"] = node.array->element_name();
    json["shape"] = node.array->stored_shape();
    json["norm"] = to_json(norms.at(path));
  }
  for (const auto& [name, value] : node.attributes) json[name] = to_json(value);
  for (const std::string& name : children(catalog, path)) {
    json[name] = to_json(catalog, norms, child_path(path, name));
  }
  return json;
}

}  // namespace

std::string quote(std::string_view text) { return dump(std::string(text)); }

void print_text(std::ostream& out, const Catalog& catalog, const Norms& norms) {
  const char* gap = "";
  for (const std::string& name : children(catalog, optimizers_path)) {
    const OptimizerPaths paths(name);
    print_attributes(out << std::exchange(gap, "\n"), "optimizer " + quote(name), catalog,
                     paths.root);
    print_attributes(out, "settings", catalog, paths.settings());
    for (const std::string& group : children(catalog, paths.groups())) {
      print_attributes(out, "group " + quote(group), catalog, paths.group(group));
    }
    print_tensors(out, catalog, norms, paths);
  }
  for (const std::string& name : children(catalog, rank_entries_path)) {
    const auto shapes = catalog.find(child_path(rank_entries_path, name) + "/shapes");
    if (shapes == catalog.end() || !shapes->second.array || shapes->second.array->shape.empty())
      continue;
    out << std::exchange(gap, "") << "entry " << quote(name) << ": one for each of "
        << shapes->second.array->shape[0] << " ranks\n";
  }
  if (!catalog.contains(entries_path)) return;
  print_attributes(out << gap, "entries", catalog, entries_path);
  std::vector<Row> rows{{"entry", "type and shape", "norm"}};
  for (const std::string& name : children(catalog, entries_path)) {
    const std::string path = child_path(entries_path, name);
    if (const auto& array = catalog.at(path).array) {
      rows.push_back({shown(name), describe(*array), to_text(norms.at(path), 6)});
    }
  }
  print_table(out, rows);
}

void print_json(std::ostream& out, const Catalog& catalog, const Norms& norms) {
  out << dump(to_json(catalog, norms, ""), 2) << '\n';
}

}  // namespace fusestep::detail::hdf5
