// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/writer.hpp"

#include "hdf5/bytes/aggregation.hpp"
#include "hdf5/checksum.hpp"
#include "hdf5/files/folder.hpp"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <span>

namespace fusestep::detail::hdf5 {

namespace fs = std::filesystem;

Writer::Writer(std::shared_ptr<const Channel> ranks, Catalog catalog,
               const Destination& destination)
    : ranks_(std::move(ranks)),
      keep_(destination.keep),
      lineage_(destination.lineage),
      path_(destination.path) {
  ranks_->agree([&] {
    if (!ranks_->is_root()) return;
    image_ = build_file_image(std::move(catalog));
    image_.arrays.push_back({.elements = image_.bytes.size});
  });
  share_arrays(*ranks_, image_.arrays);

  const Candidates candidates(*ranks_);
  const std::int64_t size = image_.arrays.back().elements;
  const std::int64_t wanted =
      destination.writers > 0
          ? destination.writers
          : number_among(destination.hints, "cb_nodes").value_or(candidates.nodes);
  const std::int64_t writers = std::min<std::int64_t>(wanted, ranks_->size());
  std::int64_t domain = domain_length(size, writers);
  constexpr std::int64_t smallest_page = 1 << 12;
  constexpr std::int64_t largest_page = 1 << 16;
  constexpr std::int64_t largest_domain = 1 << 30;  // MPI counts its bytes in an int
  if (const auto stripe = number_among(destination.hints, "striping_unit");
      stripe && *stripe % smallest_page == 0 && std::lcm(*stripe, largest_page) <= largest_domain) {
    domain = round_up(domain, std::lcm(*stripe, largest_page));
  }
  domains_ = Domains(size, size, domain, candidates, writers);

  try {
    partial_path_ = ranks_->from_root([&] {
      create(destination);
      return replacement_->path().string();
    });
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error& error) {
    fail(error);
  }
  path_ = ranks_->text_of(0, path_);
}

void Writer::fail(const Error& error) const {
  throw Error("saving " + path_ + ": " + error.what());
}

void Writer::create(const Destination& destination) {
  if (!keep_) {
    replacement_ = std::make_unique<Replacement>(path_, destination.hints);
    return;
  }
  replacement_ = start_checkpoint_in(fs::absolute(path_), destination.hints, *lineage_);
  path_ = path_ / replacement_->target().filename();
}

/// The metadata are the bytes between the arrays. The table of checksums is among them, as zeros.
void Writer::add_metadata(std::vector<Slice>& slices) {
  std::vector<Range> taken;
  taken.reserve(image_.listed.size() + 1);
  for (const std::size_t array : image_.listed) taken.push_back(image_.arrays[array].bytes());
  taken.push_back({image_.bytes.size, image_.bytes.size});
  std::ranges::sort(taken, {}, &Range::begin);
  const auto copy = [this](const Selection& bytes, std::byte* host) {
    image_.bytes.read(bytes.first, {host, static_cast<std::size_t>(bytes.size())});
  };
  std::int64_t end = 0;
  for (const Range& range : taken) {
    if (range.begin > end)
      slices.push_back(Slice::flat(image_.arrays.size() - 1, {end, range.begin}, copy));
    end = std::max(end, range.end);
  }
}

/// Each of the table's bytes is written by the rank that has written its page.
std::uint64_t Writer::write_checksums(const OutputFile* file,
                                      const std::vector<std::uint64_t>& sums) const {
  const std::string table = ranks_->from_root([&] {
    std::string bytes;
    for (const std::size_t array : image_.listed) {
      // Adding the catalog's checksum makes a file fail if its data and table are all lost to
      // zeros.
      const std::uint64_t entry = sums[array] + image_.catalog_checksum;
      bytes.append(reinterpret_cast<const char*>(&entry), sizeof(entry));
    }
    return bytes;
  });
  ranks_->agree([&] {
    const Range all = image_.arrays[image_.arrays.size() - 2].bytes();
    for (std::int64_t domain = all.begin / domains_.length(); domain * domains_.length() < all.end;
         ++domain) {
      if (domains_.rank_of(domain) != ranks_->rank()) continue;
      const Range part = all.within(domains_.bytes_of(domain));
      file->write(part.begin,
                  std::as_bytes(std::span(table)).subspan(part.begin - all.begin, part.size()));
    }
    if (file != nullptr) file->sync();
  });
  return digest_of(image_.catalog_checksum, table);
}

void Writer::write(std::vector<Slice> slices) try {
  const std::unique_ptr<Replacement> replacement = std::move(replacement_);
  const OutputFile* file = replacement ? &replacement->file() : nullptr;
  ranks_->agree([&] {
    if (!ranks_->is_root()) return;
    add_metadata(slices);
    file->reserve(image_.bytes.size);
    if (domains_.aggregators() > 1) file->sync();  // other machines are about to open it
  });
  std::optional<OutputFile> own;
  ranks_->agree([&] {
    if (ranks_->is_root() || !domains_.is_aggregator(ranks_->rank())) return;
    file = &own.emplace(partial_path_, OutputFile::Mode::existing);
  });

  std::vector<std::uint64_t> sums = Aggregation{*ranks_, domains_, image_.arrays, slices}.gather(
      [&](std::int64_t domain, const std::byte* bytes) {
        const Range range = domains_.bytes_of(domain);
        file->write(range.begin, {bytes, static_cast<std::size_t>(range.size())});
      });
  sums.push_back(0);
  for (const Slice& slice : slices) sums.back() += slice.infinities;
  ranks_->sum(sums);
  const std::uint64_t digest = write_checksums(file, sums);
  own.reset();
  ranks_->agree([&] {
    if (!ranks_->is_root()) return;
    if (keep_) return commit_checkpoint(*replacement, {digest, sums.back()}, *keep_, *lineage_);
    replacement->commit();
  });
} catch (const Error& error) {
  fail(error);
}

}  // namespace fusestep::detail::hdf5
