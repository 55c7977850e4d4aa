// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/rank_entries.hpp"

#include <array>
#include <cstring>
#include <numeric>
#include <span>

namespace fusestep::detail {
namespace {

constexpr const char* kind_attribute = "kind";
/// The names of the kinds of entry: Value's alternatives in order, and then a View.
constexpr std::array kinds{"integer", "real", "string", "view"};
constexpr std::size_t view_kind = 3;

hdf5::ArrayType array_of(const Value& value) {
  if (const auto* text = std::get_if<std::string>(&value))
    return {DataType::uint8, {std::ssize(*text)}};
  return {std::holds_alternative<double>(value) ? DataType::float64 : DataType::int64};
}

std::byte* bytes_of(Value& value) {
  if (auto* text = std::get_if<std::string>(&value))
    return reinterpret_cast<std::byte*>(text->data());
  return std::visit([](auto& number) { return reinterpret_cast<std::byte*>(&number); }, value);
}

/// A slice that maps `data` to `count` elements of a flat dataset, starting at `first`.
hdf5::Slice flat_slice(std::size_t array, std::int64_t first, std::int64_t count, std::byte* data) {
  return {.array = array,
          .block_layout =
              hdf5::BlockLayout{.array = {count}, .block = {count}, .first = first}.shared(),
          .range = {0, count},
          .data = data};
}

/// A flat slice for a save, which keeps its own copy of `data`.
hdf5::Slice saved_copy(std::int64_t first, const hdf5::ArrayType& type, const void* data) {
  hdf5::Slice slice = flat_slice(0, first, hdf5::volume(type.shape), nullptr);
  const auto* const start = static_cast<const std::byte*>(data);
  slice.copy = [bytes = std::vector(start, start + type.bytes()), size = size_of(type.element)](
                   const Selection& elements, std::byte* host) {
    std::memcpy(host, &bytes[elements.first * size], elements.size() * size);
  };
  return slice;
}

hdf5::Slice moved_to(std::int64_t first, hdf5::Slice slice) {
  hdf5::BlockLayout block_layout = *slice.block_layout;
  block_layout.first = first;
  slice.block_layout = std::move(block_layout).shared();
  return slice;
}

}  // namespace

void add_rank_entries(const Channel& ranks, const Optimizers& optimizers,
                      const SaveOptions& options, Contents& contents) {
  for (const std::string& name : options.per_rank) {
    std::optional<EntryView> view;
    Value value;
    hdf5::ArrayType own;
    ranks.agree([&] {
      if (options.views.contains(name)) {
        own = view.emplace(optimizers, name, options.views.at(name), options.pieces, false).array;
      } else {
        own = array_of(value = options.values.at(name));
      }
    });
    const std::vector<std::int64_t> sizes = ranks.gather(hdf5::volume(own.shape));
    ranks.agree([&] {
      const std::string path = hdf5::child_path(hdf5::rank_entries_path, name);
      const std::int64_t first = std::reduce(sizes.begin(), sizes.begin() + ranks.rank());
      const std::int64_t axes = std::ssize(own.shape);
      contents.add_group(path, {{kind_attribute, kinds.at(view ? view_kind : value.index())}});
      contents.add_array(
          path + "/shapes", {DataType::int64, {ranks.size(), axes}},
          saved_copy(ranks.rank() * axes, {DataType::int64, {axes}}, own.shape.data()));
      contents.add_array(
          path + "/elements", {own.element, {std::reduce(sizes.begin(), sizes.end())}},
          view ? moved_to(first, view->slice) : saved_copy(first, own, bytes_of(value)));
    });
  }
}

RankEntries::RankEntries(const Channel& ranks, const Optimizers& optimizers,
                         const hdf5::EncodedCatalog& file, const LoadOptions& options)
    : ranks_(ranks) {
  for (const std::string& name : options.per_rank) {
    const auto refuse = [&](const std::string& fault) { throw Error(entry_context(name) + fault); };
    const std::string path = hdf5::child_path(hdf5::rank_entries_path, name);
    const auto shapes = file.array(path + "/shapes");
    const auto elements = file.array(path + "/elements");
    if (!shapes || !elements || shapes->array->shape.size() != 2 ||
        shapes->array->element != DataType::int64) {
      refuse("it is listed in per_rank, but the file does not have one for each rank");
    }
    if (const std::int64_t saved = shapes->array->shape[0]; saved != ranks.size()) {
      refuse("the file has one for each of " + std::to_string(saved) + " ranks, and this run has " +
             std::to_string(ranks.size()) + "; the rest of the file loads without this entry");
    }
    Entry& entry = entries_.emplace_back(Entry{name, *shapes, *elements});
    const Value kind = file.attribute(path, kind_attribute).value_or(Value());
    if (options.views.contains(name) != (kind == Value(kinds[view_kind]))) {
      refuse(options.views.contains(name)
                 ? "it is a value in the file, expected an array"
                 : "it is an array in the file, expected one of that name to fill");
    }
    if (options.views.contains(name))
      entry.view.emplace(optimizers, name, options.views.at(name), options.pieces, true);
    if (kind == Value(kinds[1])) entry.value = 0.0;
    if (kind == Value(kinds[2])) entry.value = "";
    entry.extents.resize(static_cast<std::size_t>(hdf5::volume(shapes->array->shape)));
  }
}

std::vector<hdf5::Slice> RankEntries::shape_slices() {
  std::vector<hdf5::Slice> slices;
  for (Entry& entry : entries_) {
    if (entry.extents.empty()) continue;
    slices.push_back(flat_slice(entry.shapes.number, 0, std::ssize(entry.extents),
                                reinterpret_cast<std::byte*>(entry.extents.data())));
  }
  return slices;
}

void RankEntries::add_slices(std::vector<hdf5::Slice>& slices) {
  for (Entry& entry : entries_) {
    const std::int64_t axes = entry.shapes.array->shape[1];
    const auto shape_of = [&](int rank) {
      return hdf5::Shape(entry.extents.begin() + rank * axes,
                         entry.extents.begin() + (rank + 1) * axes);
    };
    const hdf5::ArrayType stored{entry.elements.array->element, shape_of(ranks_.rank())};
    std::int64_t first = 0;
    for (int rank = 0; rank < ranks_.rank(); ++rank) first += hdf5::volume(shape_of(rank));
    const std::int64_t count = hdf5::volume(stored.shape);
    if (first < 0 || count < 0 || count > hdf5::volume(entry.elements.array->shape) - first) {
      throw Error(entry_context(entry.name) + "its shapes in the file do not fit its elements");
    }
    if (auto* text = std::get_if<std::string>(&entry.value))
      text->resize(static_cast<std::size_t>(count));
    const hdf5::ArrayType expected = entry.view ? entry.view->array : array_of(entry.value);
    if (!stored.has_numbers_of(expected)) {
      throw Error(entry_context(entry.name) + "this rank's is " + hdf5::describe(stored) +
                  " in the file, expected " + hdf5::describe(expected));
    }
    if (count == 0) continue;
    slices.push_back(entry.view ? moved_to(first, entry.view->slice)
                                : flat_slice(0, first, count, bytes_of(entry.value)));
    slices.back().array = entry.elements.number;
  }
}

void RankEntries::add_values(std::map<std::string, Value>& values) {
  for (Entry& entry : entries_) {
    if (!entry.view) values[entry.name] = std::move(entry.value);
  }
}

}  // namespace fusestep::detail
