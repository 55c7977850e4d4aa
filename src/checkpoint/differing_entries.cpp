// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/differing_entries.hpp"

#include "checkpoint/entries.hpp"
#include "checkpoint/rank_entries.hpp"
#include "formats/hash.hpp"
#include "hdf5/checksum.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <string_view>
#include <utility>

namespace fusestep::detail {
namespace {

using Values = std::map<std::string, Value>;

/// A line for each value: its kind, its name and its text or bits, escaped and parted by "/".
std::string encode_values(const Values& values) {
  std::string text;
  for (const auto& [name, value] : values) {
    const auto* string = std::get_if<std::string>(&value);
    const auto* real = std::get_if<double>(&value);
    text += std::to_string(value.index()) + '/' + hdf5::escape(name) + '/';
    text += string != nullptr ? hdf5::escape(*string)
                              : to_text(real != nullptr ? std::bit_cast<std::int64_t>(*real)
                                                        : std::get<std::int64_t>(value));
    text += '\n';
  }
  return text;
}

Values decode_values(std::string_view text) {
  const auto take_until = [&](char separator) {
    const std::string_view field = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), field.size() + 1));
    return field;
  };
  Values values;
  while (!text.empty()) {
    const std::string_view kind = take_until('/');
    Value& value = values[hdf5::unescape(take_until('/'))];
    const std::string_view rest = take_until('\n');
    std::int64_t bits = 0;
    std::from_chars(rest.data(), rest.data() + rest.size(), bits);
    value = kind == "0"   ? Value(bits)
            : kind == "1" ? Value(std::bit_cast<double>(bits))
                          : Value(hdf5::unescape(rest));
  }
  return values;
}

/// The checksum that the View would have in a file, whatever its layout.
std::uint64_t checksum_of(const EntryView& entry) {
  constexpr std::int64_t batch = 1 << 18;
  const std::int64_t size = size_of(entry.array.element);
  const Range all = entry.slice.range;
  std::vector<std::byte> packed(static_cast<std::size_t>(std::min(batch, all.size()) * size));
  std::vector<std::byte> spare(packed.size());
  std::uint64_t sum = 0;
  for (std::int64_t index = 0; index < divide_up(all.size(), batch); ++index) {
    hdf5::Tile::cover(entry.slice, all.slice(index, batch), [&](const hdf5::Tile& tile) {
      tile.pack(size, packed.data(), spare.data());
      tile.in_file().for_each_run([&](Range run, std::int64_t done) {
        sum += hdf5::checksum(&packed[done * size], size, run.begin, run.size());
      });
    });
  }
  return sum;
}

/// For each digest, whether it differs between the ranks.
std::vector<bool> differences(const Channel& ranks, const std::vector<std::uint64_t>& digests) {
  std::vector<std::int64_t> least;
  for (const std::uint64_t digest : digests) {
    least.insert(least.end(),
                 {std::bit_cast<std::int64_t>(digest), std::bit_cast<std::int64_t>(~digest)});
  }
  ranks.minimum(least);
  std::vector<bool> differ(digests.size());
  for (std::size_t k = 0; k < differ.size(); ++k) differ[k] = least[2 * k] != ~least[2 * k + 1];
  return differ;
}

}  // namespace

void add_differing_entries(const Channel& ranks, const Optimizers& optimizers,
                           const SaveOptions& options, Contents& contents) {
  if (ranks.size() == 1) return;
  Values values;
  std::vector<std::string> names;
  std::vector<std::uint64_t> digests;
  ranks.agree([&] {
    for (const auto& [name, view] : options.views) {
      if (options.per_rank.contains(name) || options.pieces.contains(name) ||
          options.impl_of_first_rank.contains(name))
        continue;
      names.push_back(name);
      digests.push_back(checksum_of(EntryView(optimizers, name, view, {}, false)));
    }
    values = options.values;
    for (const std::string& name : options.per_rank) values.erase(name);
    digests.push_back(hash_text(encode_values(values)));
  });
  const std::vector<bool> differ = differences(ranks, digests);

  SaveOptions own{.views = options.views};
  for (std::size_t k = 0; k < names.size(); ++k) {
    if (differ[k]) own.per_rank.insert(names[k]);
  }
  if (differ.back()) {
    const Values first = decode_values(ranks.text_of(0, encode_values(values)));
    std::erase_if(values, [&](const auto& value) {
      const auto same = first.find(value.first);
      return same != first.end() && encode_values({*same}) == encode_values({value});
    });
    own.values[own_values_entry] = encode_values(values);
    own.per_rank.insert(own_values_entry);
  }
  add_rank_entries(ranks, optimizers, own, contents);
}

DifferingEntries::DifferingEntries(const Channel& ranks, const hdf5::EncodedCatalog& file,
                                   LoadOptions options)
    : ranks_(ranks), options_(std::move(options)) {
  const auto ranks_that_saved = [&](const std::string& name) -> std::int64_t {
    const auto shapes = file.array(hdf5::child_path(hdf5::rank_entries_path, name) + "/shapes");
    return shapes && !shapes->array->shape.empty() ? shapes->array->shape[0] : 0;
  };
  for (const auto& [name, view] : options_.views) {
    const std::int64_t saved = ranks_that_saved(name);
    if (saved == 0 || options_.per_rank.contains(name) ||
        !file.array(hdf5::child_path(hdf5::entries_path, name)))
      continue;
    if (saved == ranks.size() && !options_.pieces.contains(name)) {
      options_.per_rank.insert(name);
    } else {
      from_first_rank_.push_back(name);
    }
  }
  const std::int64_t saved = ranks_that_saved(own_values_entry);
  if (saved == ranks.size()) {
    options_.per_rank.insert(own_values_entry);
  } else if (saved > 0) {
    others_ = file.array(hdf5::child_path(hdf5::rank_entries_path, own_values_entry) + "/elements");
  }
}

void DifferingEntries::add_slices(std::vector<hdf5::Slice>& slices) {
  if (!others_ || !ranks_.is_root() || others_->array->bytes() == 0) return;
  bytes_of_others_.resize(static_cast<std::size_t>(others_->array->bytes()));
  slices.push_back(
      hdf5::Slice::flat(others_->number, {0, hdf5::volume(others_->array->shape)}, {}));
  slices.back().data = reinterpret_cast<std::byte*>(bytes_of_others_.data());
}

void DifferingEntries::complete(LoadResult& result) const {
  result.from_first_rank = from_first_rank_;
  if (const auto own = result.values.extract(own_values_entry)) {
    const auto* text = std::get_if<std::string>(&own.mapped());
    for (auto& [name, value] : decode_values(text != nullptr ? *text : ""))
      result.values[name] = std::move(value);
  }
  if (!others_) return;
  Values names = decode_values(bytes_of_others_);
  for (auto& [name, value] : names) value = std::int64_t{0};
  for (const auto& [name, value] : decode_values(ranks_.text_of(0, encode_values(names)))) {
    result.from_first_rank.push_back(name);
  }
}

}  // namespace fusestep::detail
