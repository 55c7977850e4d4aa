// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/reader.hpp"

#include "hdf5/checksum.hpp"
#include "hdf5/format/metadata.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace fusestep::detail::hdf5 {
namespace {

/// A reader also checksums and copies, so a single one could not keep up with a node's link.
constexpr std::int64_t readers_per_node = 4;

/// Runs `work`, and again if it finds damage. Only the same fault twice in a row counts as damage.
template <class Work>
void proving_damage(const InputFile& file, const Work& work) {
  std::string first;
  for (int attempt = 0; attempt < 3; ++attempt) {
    try {
      return work();
    } catch (const Damaged& error) {
      if (first == error.what()) throw;
      first = error.what();
      file.drop_from_cache();
    }
  }
  throw SystemFault("it reads differently each time; the last time, " + first);
}

}  // namespace

struct Reader::Root {
  std::optional<SourceFile> file;
  Metadata metadata;
  std::vector<const Catalog::value_type*> nodes;  // by array
};

Reader::Reader(const Channel& ranks, const std::string& path, Edits edits)
    : ranks_(ranks), edits_(edits) {
  std::string encoded = ranks.from_root([&] {
    open_on_root(path);
    return encode(root_->metadata.catalog);
  });
  const Candidates candidates(ranks);
  const std::int64_t readers =
      std::min<std::int64_t>(ranks.size(), readers_per_node * candidates.nodes);
  std::int64_t size = file_ ? file_->size() : std::numeric_limits<std::int64_t>::max();
  ranks.minimum({&size, 1});
  file_size_ = size;
  const std::int64_t domain = domain_length(file_size_, readers);
  ranks.agree([&] {
    catalog_ = EncodedCatalog(std::move(encoded));
    if (root_) place_arrays(domain);
  });
  share_arrays(ranks, arrays_);
  ranks.agree([&] {
    for (std::size_t array = 0; array < arrays_.size(); ++array) {
      if (arrays_[array].elements > 0) by_address_.push_back(array);
    }
    std::ranges::sort(by_address_, {}, [&](std::size_t array) { return arrays_[array].address; });
    const std::int64_t end = by_address_.empty() ? 0 : arrays_[by_address_.back()].bytes().end;
    domains_ = Domains(file_size_, std::max(end, file_size_), domain, candidates, readers);
    if (root_ || !domains_.is_aggregator(ranks.rank())) return;
    try {
      if (file_.emplace(path).size() == file_size_) return;
    } catch (const Damaged&) {  // NOLINT(bugprone-empty-catch): rank 0 has a regular file
    }
    throw SystemFault(
        "it is not the file that rank 0 has; a save may have replaced it, or the ranks do not "
        "share this folder");
  });
}

Reader::~Reader() = default;

std::int64_t Reader::version() const { return root_->metadata.version; }

std::uint64_t Reader::digest() const { return root_->metadata.digest; }

const std::vector<std::uint64_t>& Reader::checksums() const { return root_->metadata.checksums; }

void Reader::open_on_root(const std::string& path) {
  file_.emplace(path);
  root_ = std::make_unique<Root>();
  proving_damage(*file_,
                 [&] { root_->metadata = read_metadata(root_->file.emplace(*file_), edits_); });
  for (const auto& node : root_->metadata.catalog) {
    if (node.second.array) root_->nodes.push_back(&node);
  }
}

void Reader::place_arrays(std::int64_t domain) {
  const auto& addresses = root_->metadata.addresses;
  std::vector<std::size_t> order;
  for (const auto* node : root_->nodes) {
    const ArrayType& type = *node->second.array;
    order.push_back(arrays_.size());
    arrays_.push_back(
        {addresses[arrays_.size()].value_or(-1), volume(type.shape), size_of(type.element)});
  }
  std::ranges::stable_sort(order, {}, [&](std::size_t array) { return arrays_[array].address; });
  std::int64_t taken = 0;
  std::int64_t made_up = round_up(file_size_, domain);
  for (const std::size_t number : order) {
    StoredArray& array = arrays_[number];
    if (array.address >= taken) {  // two names may stand for one dataset
      taken = array.bytes().end;
    } else {
      array.address = made_up;
      made_up = array.bytes().end;
    }
  }
  if (made_up == round_up(file_size_, domain)) root_->file.reset();
}

std::vector<Reader::Extent> Reader::extents_in(std::int64_t domain) const {
  const Range bytes = domains_.bytes_of(domain);
  std::vector<Extent> extents;
  auto array = std::ranges::upper_bound(by_address_, bytes.begin, {}, [&](std::size_t number) {
    return arrays_[number].bytes().end;
  });
  for (; array != by_address_.end() && arrays_[*array].address < bytes.end; ++array) {
    const Range elements = arrays_[*array].starting_in(bytes);
    if (!elements.empty()) extents.push_back({*array, elements});
  }
  return extents;
}

void Reader::read_extents(std::int64_t domain, std::vector<Extent>& extents, std::byte* bytes) {
  const std::int64_t start = domains_.bytes_of(domain).begin;
  const auto bytes_of = [&](const Extent& extent) {
    return arrays_[extent.array].bytes_of(extent.elements);
  };
  std::int64_t filled = 0;
  for (auto extent = extents.begin(); extent != extents.end(); ++extent) {
    const std::int64_t begin = bytes_of(*extent).begin;
    std::byte* const place = bytes + (begin - start);
    if (start >= file_size_) {
      const auto& node = *root_->nodes[extent->array];
      SourceFile& source = *root_->file;
      proving_damage(*file_, [&] {
        source.blaming_file(
            [&] { source.read(node.first, *node.second.array, extent->elements, place); });
      });
    } else if (begin >= filled) {
      filled = begin;
      for (auto next = extent; next != extents.end() && bytes_of(*next).begin == filled; ++next) {
        filled = bytes_of(*next).end;
      }
      file_->read(begin, {place, static_cast<std::size_t>(filled - begin)});
    }
    extent->sum = checksum(place, arrays_[extent->array].element_size, extent->elements.begin,
                           extent->elements.size());
  }
}

std::vector<std::uint64_t> Reader::sum_own_domains() {
  std::vector<std::uint64_t> sums(arrays_.size());
  if (!file_) return sums;
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(domains_.length() + domain_margin);
  verified_.clear();
  for (std::int64_t domain = 0; domain < domains_.count(); ++domain) {
    if (domains_.rank_of(domain) != ranks_.rank()) continue;
    std::vector<Extent> extents = extents_in(domain);
    read_extents(domain, extents, bytes.get());
    for (const Extent& extent : extents) {
      sums[extent.array] += extent.sum;
      verified_[domain].push_back(extent.sum);
    }
  }
  return sums;
}

void Reader::prove_damage(std::size_t array, std::uint64_t found) {
  file_->drop_from_cache();
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(domains_.length() + domain_margin);
  const Range all = arrays_[array].bytes();
  std::uint64_t sum = 0;
  for (std::int64_t domain = all.begin / domains_.length(); domain * domains_.length() < all.end;
       ++domain) {
    std::vector<Extent> part{{array, arrays_[array].starting_in(domains_.bytes_of(domain))}};
    if (part[0].elements.empty()) continue;
    read_extents(domain, part, bytes.get());
    sum += part[0].sum;
  }
  if (sum != found) return;
  // The table of checksums may be what was misread.
  std::uint64_t stated = 0;
  proving_damage(*file_, [&] {
    SourceFile again(*file_);
    stated = read_metadata(again, edits_).checksums.at(array);
  });
  if (std::exchange(root_->metadata.checksums[array], stated) != stated) return;
  throw Damaged(root_->nodes[array]->first +
                ": the checksum of its data is wrong: " + std::string(altered));
}

void Reader::verify() {
  for (int attempt = 1;; ++attempt) {
    std::vector<std::uint64_t> sums;
    ranks_.agree([&] { sums = sum_own_domains(); });
    ranks_.sum(sums);
    const std::string misread = ranks_.from_root([&] {
      std::vector<std::uint64_t>& stated = root_->metadata.checksums;
      if (edits_ == Edits::accepted) stated = sums;
      const auto array =
          static_cast<std::size_t>(std::ranges::mismatch(sums, stated).in1 - sums.begin());
      if (array == sums.size()) return std::string();
      prove_damage(array, sums[array]);
      return root_->nodes[array]->first;
    });
    if (misread.empty()) return;
    if (attempt == 3) {
      throw SystemFault(misread +
                        ": it reads differently each time or on different ranks, so the file "
                        "system may be at fault");
    }
    if (file_) file_->drop_from_cache();
  }
}

void Reader::read(const std::vector<Slice>& slices) {
  std::vector<std::uint8_t> is_wanted;
  ranks_.agree([&] {
    is_wanted.resize(arrays_.size());
    for (const Slice& slice : slices) is_wanted[slice.array] = 1;
  });
  ranks_.merge_bits(is_wanted);
  Aggregation{ranks_, domains_, arrays_, slices}.scatter(
      [&](std::int64_t domain, std::byte* bytes) {
        std::vector<Extent> expected = extents_in(domain);
        for (std::size_t k = 0; k < expected.size(); ++k)
          expected[k].sum = verified_.at(domain).at(k);
        std::erase_if(expected, [&](const Extent& extent) { return is_wanted[extent.array] == 0; });
        std::vector<Extent> found = expected;
        for (int attempt = 0; attempt < 3; ++attempt) {
          read_extents(domain, found, bytes);
          if (std::ranges::equal(found, expected, {}, &Extent::sum, &Extent::sum)) return;
          file_->drop_from_cache();
        }
        throw SystemFault("its data have changed since their checksums were verified");
      });
}

}  // namespace fusestep::detail::hdf5
