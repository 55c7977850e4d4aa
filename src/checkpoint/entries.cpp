// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/entries.hpp"

#include "checkpoint/differing_entries.hpp"
#include "checkpoint/parts.hpp"
#include "checkpoint/value_kind.hpp"
#include "state/block_cover.hpp"

#include <algorithm>
#include <set>

namespace fusestep::detail {
namespace {

template <class Options>
std::string describe_views(const Optimizers& optimizers, const Options& options, bool are_loaded) {
  std::string lines;
  for (const std::string& name : options.per_rank)
    lines += entry_context(name) + "it is per_rank\n";
  for (const auto& [name, piece] : options.pieces) {
    if (options.views.contains(name) && !options.per_rank.contains(name)) continue;
    throw Error(entry_context(name) +
                "it is listed in pieces, expected the name of an array that is not per_rank");
  }
  for (const auto& [name, view] : options.views) {
    const EntryView entry(optimizers, name, view, options.pieces, are_loaded);
    lines += entry_context(name) + (entry.piece ? "the array is a piece of " : "the array is ") +
             (options.per_rank.contains(name)
                  ? entry.array.element_name() + " with " +
                        std::to_string(entry.array.stored_shape().size()) + " axes"
                  : hdf5::describe(entry.array)) +
             '\n';
  }
  if (!options.views.empty()) Kokkos::fence("FuseStep::checkpoint::entries");
  return lines;
}

void check_limits(const SaveOptions& options) {
  constexpr std::size_t max_entries = 100'000;
  constexpr std::size_t max_string_bytes = std::size_t{16} << 20U;
  if (const std::size_t count = options.values.size() + options.views.size(); count > max_entries) {
    throw Error("there are " + std::to_string(count) + " entries, expected at most " +
                std::to_string(max_entries));
  }
  if (options.values.contains(own_values_entry) || options.views.contains(own_values_entry)) {
    throw Error(entry_context(own_values_entry) + "FuseStep uses this name, expected another");
  }
  for (const auto& [name, view] : options.views) check_name_length("entry", name);
  std::size_t string_bytes = 0;
  for (const auto& [name, value] : options.values) {
    check_name_length("entry", name);
    if (options.views.contains(name)) {
      throw Error("entry " + quote(name) + " is given twice, as a value and as an array");
    }
    if (const auto* text = std::get_if<std::string>(&value)) string_bytes += text->size();
    if (string_bytes > max_string_bytes) {
      throw Error("entry " + quote(name) + " brings the strings to " +
                  std::to_string(string_bytes) + " bytes, expected at most " +
                  std::to_string(max_string_bytes) + " in all; save large data as an array");
    }
  }
}

/// Whether this is the first rank that has its block. Throws on all ranks unless the blocks cover
/// the array once.
bool saves_piece(const Channel& ranks, const std::string& name, const EntryView& entry) {
  const std::vector<Block> all = ranks.gather(Block(entry.layout.extents, entry.piece->offsets));
  bool is_first = false;
  ranks.agree([&] {
    std::vector<std::uint64_t> identities(all.size());
    std::ranges::transform(all, identities.begin(), &Block::fingerprint);
    const HeldBlocks held(all, identities);
    const auto fault =
        held.fault(Block(entry.array.shape), hdf5::describe(entry.array), entry.array.is_complex);
    if (fault) throw Error(entry_context(name) + *fault);
    is_first = held.is_first_holder(ranks.rank());
  });
  return is_first;
}

}  // namespace

EntryView::EntryView(const Optimizers& optimizers, const std::string& name, const AnyView& view,
                     const std::map<std::string, Piece>& pieces, bool is_loaded)
    : layout(layout_of(view.impl_record(), entry_context(name) + "the array")) {
  const std::string what = entry_context(name) + "the array";
  const ViewRecord& record = view.impl_record();
  const Device device =
      device_for(record, optimizers.impl_list().front().optimizer.get().impl_engine().state.device);
  check_reachable(device, record, what);
  if (is_loaded) check_writable(record, what);
  if (is_loaded) check_distinct(record, layout, what);
  ViewOwner(record).use(is_loaded);
  if (const auto found = pieces.find(name); found != pieces.end()) {
    piece = checked_piece(layout, found->second, entry_context(name));
  }
  array = {.element = record.type,
           .shape = piece ? piece->global_shape : layout.extents,
           .is_complex = layout.is_complex};
  slice.block_layout = block_layout_of(layout, piece ? &*piece : nullptr);
  slice.range = {0, layout.size()};
  const StridedArray all{{record.data, record.type}, strides_of(record, layout)};
  slice.copy = [device, is_loaded, all](const Selection& elements, std::byte* host) {
    const StridedArray part = elements.is_range() ? all : all.select(elements);
    const Range range = elements.is_range() ? elements.span() : Range{0, elements.size()};
    if (!is_loaded) return part.download(device, range, host);
    part.upload(device, range, host);
    device.wait("FuseStep::load");
  };
}

std::string describe_entries(const Optimizers& optimizers, const SaveOptions& options) {
  check_limits(options);
  std::string lines;
  for (const std::string& name : options.per_rank) {
    if (options.views.contains(name)) continue;
    if (!options.values.contains(name)) {
      throw Error(entry_context(name) +
                  "it is listed in per_rank, expected the name of a value or an array");
    }
    lines += entry_context(name) + "it is " + kind_text(options.values.at(name)) + '\n';
  }
  return lines + describe_views(optimizers, options, false);
}

std::string describe_entries(const Optimizers& optimizers, const LoadOptions& options) {
  return describe_views(optimizers, options, true);
}

void add_entries(const Channel& ranks, const Optimizers& optimizers, const SaveOptions& options,
                 Contents& contents) {
  std::set<std::string_view> saved_pieces;
  for (const auto& [name, piece] : options.pieces) {
    const EntryView entry(optimizers, name, options.views.at(name), options.pieces, false);
    if (saves_piece(ranks, name, entry)) saved_pieces.insert(name);
  }
  ranks.agree([&] {
    hdf5::Attributes values = options.values;
    for (const std::string& name : options.per_rank) values.erase(name);
    if (!values.empty()) contents.add_group(hdf5::entries_path, std::move(values));
    for (const auto& [name, view] : options.views) {
      if (options.per_rank.contains(name)) continue;
      const EntryView entry(optimizers, name, view, options.pieces, false);
      const bool saves = entry.piece ? saved_pieces.contains(name) : ranks.is_root();
      contents.add_array(hdf5::child_path(hdf5::entries_path, name), entry.array,
                         saves ? entry.slice : hdf5::Slice{});
    }
  });
}

std::vector<hdf5::Slice> entry_slices(const Optimizers& optimizers,
                                      const hdf5::EncodedCatalog& file,
                                      const LoadOptions& options) {
  std::vector<hdf5::Slice> slices;
  for (const auto& [name, view] : options.views) {
    if (options.per_rank.contains(name)) continue;
    EntryView entry(optimizers, name, view, options.pieces, true);
    const auto node = file.array(hdf5::child_path(hdf5::entries_path, name));
    if (!node && file.contains(hdf5::child_path(hdf5::rank_entries_path, name))) {
      throw Error(entry_context(name) + "the file has one for each rank, expected it in per_rank");
    }
    if (!node) throw Error(entry_context(name) + "the file has no array of this name");
    if (!node->array->has_numbers_of(entry.array)) {
      throw Error(entry_context(name) + "it is " + hdf5::describe(*node->array) +
                  " in the file, expected " + hdf5::describe(entry.array));
    }
    entry.slice.array = node->number;
    if (!entry.slice.range.empty()) slices.push_back(std::move(entry.slice));
  }
  return slices;
}

}  // namespace fusestep::detail
