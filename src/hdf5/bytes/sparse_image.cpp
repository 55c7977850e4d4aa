// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/sparse_image.hpp"

#include "plan/range.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace fusestep::detail::hdf5 {
namespace {

/// Calls `visit(page, offset in the page, offset in the range, length)`.
template <class Visit>
void for_each_page(std::int64_t page_size, std::int64_t address, std::int64_t size,
                   const Visit& visit) {
  for (std::int64_t done = 0, length = 0; done < size; done += length) {
    const std::int64_t offset = (address + done) % page_size;
    length = std::min(size - done, page_size - offset);
    visit((address + done) / page_size, offset, done, length);
  }
}

/// A page is about a thousandth of the file. It is kept small because any array data that share a
/// page with metadata are read one extra time.
std::int64_t page_size_for(std::int64_t file_size) {
  const auto share = std::bit_floor(static_cast<std::uint64_t>(file_size / 1024));
  return std::clamp<std::int64_t>(static_cast<std::int64_t>(share), 512, 1 << 18);
}

}  // namespace

SparseImage::SparseImage(InputFile* source)
    : source_(source),
      end_(source != nullptr ? source->size() : 0),
      page_size_(source != nullptr ? page_size_for(end_) : 4096) {}

void SparseImage::read_source(std::int64_t address, std::span<std::byte> bytes) const {
  const auto stored = static_cast<std::size_t>(
      source_ == nullptr
          ? 0
          : Range{address, address + std::ssize(bytes)}.within({0, source_->size()}).size());
  if (stored > 0) source_->read(address, bytes.first(stored));
  std::ranges::fill(bytes.subspan(stored), std::byte{});
}

std::byte* SparseImage::page_at(std::int64_t number) {
  auto found = pages_.find(number);
  if (found == pages_.end()) {
    std::vector<std::byte> page(static_cast<std::size_t>(page_size_));
    read_source(number * page_size_, page);
    found = pages_.emplace(number, std::move(page)).first;
  }
  return found->second.data();
}

void SparseImage::read(std::int64_t address, std::span<std::byte> bytes, bool keeps) {
  std::int64_t filled = 0;
  const auto fill_from_source = [&](std::int64_t stop) {
    read_source(address + filled, bytes.subspan(filled, stop - filled));
  };
  for_each_page(page_size_, address, std::ssize(bytes),
                [&](auto page, auto offset, auto done, auto length) {
                  if (!(keeps && source_ != nullptr) && !pages_.contains(page)) return;
                  fill_from_source(done);
                  std::memcpy(&bytes[done], page_at(page) + offset, length);
                  filled = done + length;
                });
  fill_from_source(std::ssize(bytes));
}

void SparseImage::write(std::int64_t address, std::span<const std::byte> bytes) {
  for_each_page(page_size_, address, std::ssize(bytes),
                [&](auto page, auto offset, auto done, auto length) {
                  std::memcpy(page_at(page) + offset, &bytes[done], length);
                });
  end_ = std::max<std::int64_t>(end_, address + std::ssize(bytes));
}

}  // namespace fusestep::detail::hdf5
