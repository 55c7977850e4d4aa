// SPDX-License-Identifier: Apache-2.0
#include "hdf5/writer.hpp"

#include "hdf5/folder.hpp"
#include "hdf5/hdf5.hpp"

#include <algorithm>
#include <filesystem>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

void write_image(const SparseImage& image, const DiskFile& file) {
  file.reserve(image.size);
  std::vector<std::byte> run;  // neighbouring pages
  std::int64_t run_address = 0;
  for (const auto& [address, page] : image.pages) {
    if (address >= image.size) break;
    if (address != run_address + std::ssize(run)) {
      file.write(run_address, run);
      run.clear();
      run_address = address;
    }
    const std::int64_t length = std::min<std::int64_t>(std::ssize(page), image.size - address);
    run.insert(run.end(), page.begin(), page.begin() + length);
  }
  file.write(run_address, run);
}

}  // namespace

Writer::Writer(std::shared_ptr<const Channel> ranks, const Catalog& catalog, std::int64_t version,
               const Destination& destination)
    : ranks_(std::move(ranks)), keep_(destination.keep) {
  path_ = ranks_->from_root([&] {
    std::string path = keep_ ? next_checkpoint(destination.path) : destination.path;
    absolute_path_ = fs::absolute(path);
    image_ = build_file_image(catalog, version);
    return path;
  });
  ranks_->agree([&] {
    arrays_ = list_arrays(catalog);
    image_.addresses.resize(arrays_.size() + 1);
  });
  ranks_->sum(image_.addresses);
}

void Writer::write(const std::vector<Slice>& slices) const {
  replace_file([&](const std::string& partial, const DiskFile& file) {
    if (uses_mpi_io(*ranks_, partial)) return fill_through_hdf5(slices, partial, file);
    ranks_->agree([&] {
      if (!needs_mpi_io()) return;
      throw Error(
          "on NFS, ranks need MPI-IO, which needs an MPI communicator, and a folder whose path has "
          "at most 180 "
          "bytes and no colon");
    });
    fill_directly(slices, file);
  });
}

bool Writer::needs_mpi_io() const {
  return ranks_->size() > 1 && ranks_->is_root() && is_on_nfs(absolute_path_);
}

void Writer::require_threads() const {
  if (!ranks_->allows_threads()) throw Error("MPI was not started with MPI_THREAD_MULTIPLE");
  if (needs_mpi_io()) {
    throw Error("ranks share a file on NFS only through parallel HDF5, which is not thread-safe");
  }
}

void Writer::write_without_hdf5(const std::vector<Slice>& slices) const {
  replace_file(
      [&](const std::string& /*partial*/, const DiskFile& file) { fill_directly(slices, file); });
}

void Writer::fill_through_hdf5(const std::vector<Slice>& slices, const std::string& partial,
                               const DiskFile& plain) const {
  const Silence silence;
  std::optional<SharedFile> file;
  ranks_->agree([&] { file.emplace(partial, H5F_ACC_RDWR, *ranks_); });
  store_all(slices, [&](const std::string& path, const ListedArray& array) {
    const auto dataset = std::make_shared<Handle>(file->open(path));
    return [&, dataset](const Box& box, const std::byte* elements) {
      file->write(**dataset, array, box, elements);
      for_each_run(array.shape, box, [&](auto first, auto count, auto /*done*/) {
        plain.start_sync(address_of(array, first), count * size_of(array.element));
      });
    };
  });
  ranks_->agree([&] { file->close(); });
}

void Writer::fill_directly(const std::vector<Slice>& slices, const DiskFile& file) const {
  store_all(slices, [&](const std::string& /*path*/, const ListedArray& array) {
    return [&](const Box& box, const std::byte* elements) {
      const std::int64_t size = size_of(array.element);
      for_each_run(array.shape, box, [&](auto first, auto count, auto done) {
        file.write(address_of(array, first),
                   {elements + done * size, static_cast<std::size_t>(count * size)});
      });
    };
  });
}

void Writer::replace_file(
    const std::function<void(const std::string&, const DiskFile&)>& fill) const try {
  const fs::path folder = fs::path(absolute_path_).parent_path();
  std::optional<Replacement> replacement;
  const std::string partial = ranks_->from_root([&] {
    if (keep_) make_folder(folder);
    replacement.emplace(absolute_path_);
    write_image(image_.bytes, replacement->file());
    if (ranks_->size() > 1) replacement->file().sync();  // other machines are about to read it
    return replacement->path().string();
  });
  // Every rank opens the file itself: HDF5's collective open may hang if only some can see it, and
  // so may its flush if that fails on some.
  std::optional<DiskFile> file;
  ranks_->agree([&] { file.emplace(partial, DiskFile::Mode::existing); });
  fill(partial, *file);
  ranks_->agree([&] { file->sync(); });
  ranks_->agree([&] {
    if (!ranks_->is_root()) return;
    replacement->commit();
    if (keep_) prune_checkpoints(folder, *keep_);
  });
} catch (const Error& error) {
  throw Error("saving " + path_ + ": " + error.what());
}

void Writer::store_all(const std::vector<Slice>& slices, const ArrayWriter& store) const {
  // Starting from the catalog's checksum, so that a file whose data are all lost to zeros fails.
  std::vector<std::uint64_t> sums;
  ranks_->agree([&] {
    sums.assign(arrays_.size(), image_.catalog_checksum);
    Tiler tiler;
    for (const Slice& slice : slices) {
      if (slice.begin >= slice.end) continue;
      const ListedArray& array = arrays_.at(slice.path);
      sums[array.index] += tiler.save(slice, array, store(slice.path, array));
    }
  });
  ranks_->sum(sums);
  ranks_->agree([&] {
    if (!ranks_->is_root() || sums.empty()) return;
    const ListedArray table{checksum_table(sums.size()), sums.size()};
    store(checksums_path, table)(whole(table.shape), reinterpret_cast<std::byte*>(sums.data()));
  });
}

}  // namespace fusestep::detail::hdf5
