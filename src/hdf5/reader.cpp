// SPDX-License-Identifier: Apache-2.0
#include "hdf5/reader.hpp"

#include "hdf5/hdf5.hpp"
#include "hdf5/metadata.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <system_error>

namespace fusestep::detail::hdf5 {
namespace {

/// Gives a plainer cause than HDF5 would, and keeps it from blocking on a pipe.
void require_readable(const std::string& path) {
  if (access(path.c_str(), R_OK) < 0) {
    throw SystemFault("cannot read it: " + std::generic_category().message(errno));
  }
  if (!std::filesystem::is_regular_file(path)) throw Damaged("it is not a regular file");
}

/// Runs `work`, and takes any failure but the machine's for the file's fault.
template <class Work>
auto blaming_file(const std::string& place, const Work& work) try {
  return work();
} catch (const SystemFault&) {
  throw;
} catch (const Error& error) {
  throw Damaged(place + (place.empty() ? "" : ": ") + error.what());
}

}  // namespace

struct Reader::Open {
  Silence silence;
  std::optional<SharedFile> file;
};

Reader::Reader(const Channel& ranks, const std::string& path)
    : ranks_(ranks), open_(std::make_unique<Open>()) {
  std::optional<SharedFile>& file = open_->file;
  // Rank 0 alone meets metadata that may be corrupt, since a collective call that fails on some
  // ranks hangs the others.
  const std::string catalog = ranks.from_root([&] {
    require_readable(path);
    version_ = blaming_file(
        "", [&] { return read_version(file.emplace(path, H5F_ACC_RDONLY, Channel())); });
    if (version_ > newest_format_version) {
      throw Error("its format has version " + std::to_string(version_) +
                  ", newer than this FuseStep's, which is " +
                  std::to_string(newest_format_version));
    }
    Metadata found = blaming_file("", [&] { return read_metadata(*file); });
    catalog_ = std::move(found.catalog);
    checksums_ = std::move(found.checksums);
    return ranks.size() > 1 ? encode(catalog_) : std::string();
  });
  ranks.agree([&] {
    if (!ranks.is_root()) catalog_ = decode(catalog);
    arrays_ = list_arrays(catalog_);
    checksums_.resize(arrays_.size());
  });
  ranks.sum(checksums_);
  if (ranks.size() == 1) return;
  ranks.agree([&] { require_readable(path); });
  ranks.agree([&] { file.emplace(path, H5F_ACC_RDONLY, ranks); });
}

Reader::~Reader() = default;

void Reader::verify() const {
  std::vector<Slice> slices;
  ranks_.agree([&] { slices = even_share(); });
  read(slices);
}

std::vector<Slice> Reader::even_share() const {
  std::int64_t total = 0;
  for (const auto& [path, array] : arrays_) total += array.bytes();
  const std::int64_t share = total / ranks_.size() + 1;

  std::vector<Slice> slices;
  std::int64_t before = 0;
  for (const auto& entry : arrays_) {
    const std::string& path = entry.first;
    const auto& array = entry.second;  // not a structured binding, which OpenMP cannot capture
    const auto edge = [&](int rank) {
      return std::clamp<std::int64_t>(rank * share - before, 0, array.bytes()) /
             size_of(array.element);
    };
    Slice slice{.path = path,
                .shape = array.shape,
                .begin = edge(ranks_.rank()),
                .end = edge(ranks_.rank() + 1),
                .copy = [](std::int64_t, std::int64_t, std::byte*) {}};
    if (slice.begin < slice.end) slices.push_back(std::move(slice));
    before += array.bytes();
  }
  return slices;
}

void Reader::read(const std::vector<Slice>& slices) const {
  const SharedFile& file = *open_->file;
  std::vector<std::uint64_t> sums;
  std::vector<std::uint64_t> elements_read;
  ranks_.agree([&] {
    sums.resize(arrays_.size());
    elements_read.resize(arrays_.size());
    Tiler tiler;
    for (const Slice& slice : slices) {
      if (slice.begin >= slice.end) continue;
      const ListedArray& array = arrays_.at(slice.path);
      blaming_file(slice.path, [&] {
        const Handle dataset = file.open(slice.path);
        if (ranks_.size() > 1) require_array(file, *dataset, array);  // not the checked handle
        sums[array.index] += tiler.load(slice, array, [&](const Box& box, std::byte* elements) {
          file.read(*dataset, array, box, elements);
        });
      });
      elements_read[array.index] += slice.end - slice.begin;
    }
  });
  ranks_.sum(sums);
  ranks_.sum(elements_read);
  for (const auto& [path, array] : arrays_) {
    if (elements_read[array.index] == 0) continue;
    const std::uint64_t copies = elements_read[array.index] / volume(array.shape);
    if (sums[array.index] != copies * checksums_[array.index]) {
      throw Damaged(path + ": the checksum of its data is wrong: the file was altered");
    }
  }
}

}  // namespace fusestep::detail::hdf5
