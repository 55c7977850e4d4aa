// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/background.hpp"

#include "device/huge_pages.hpp"
#include "hdf5/files/lost_saves.hpp"
#include "plan/range.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

namespace fusestep::detail {

using hdf5::Slice;

namespace {

constexpr std::int64_t cache_line = 64;

/// Copies without filling the cache; `to` must be aligned. memcpy does so only for huge arrays. For
/// others it would read the target first, and evict what training is about to use.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t line = 64;
  for (; done + line <= bytes; done += line) {
    for (std::size_t at = 0; at < line; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done + at)));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

void BackgroundWriter::reserve(std::int64_t bytes) {
  if (bytes <= capacity_) return;
  copy_.reset();
  capacity_ = 0;
  bytes = round_up(bytes, huge_page);
  copy_.reset(static_cast<std::byte*>(std::aligned_alloc(huge_page, bytes)));
  if (!copy_) throw Error("no memory for a copy of " + std::to_string(bytes) + " bytes");
  capacity_ = bytes;
  prefer_huge_pages(copy_.get(), bytes);
}

void BackgroundWriter::copy(const hdf5::Writer& writer, std::vector<Slice>& slices) {
  constexpr std::int64_t block = 1 << 13;  // elements that stay in the cache for their check
  std::byte* next = copy_.get();
  for (Slice& slice : slices) {
    const std::int64_t size = writer.element_size(slice);
    const std::int64_t count = slice.range.size();
    if (slice.data == nullptr) slice.copy(Selection::of(slice.range), next);
    const std::byte* const source = slice.data != nullptr ? slice.data : next;
    for (std::int64_t done = 0; done < count; done += block) {
      const std::int64_t part = std::min(block, count - done);
      if (source != next) copy_past_cache(next + done * size, source + done * size, part * size);
      slice.inspect(source + done * size, part);
    }
    slice = {.array = slice.array,
             .block_layout = slice.block_layout,
             .range = slice.range,
             .data = next,
             .infinities = slice.infinities};
    next += round_up(count * size, cache_line);
  }
}

std::string BackgroundWriter::start(hdf5::Writer writer, std::vector<Slice> slices) {
  try {
    writer.ranks().agree([&] {
      if (!writer.ranks().allows_threads())
        throw Error("MPI was not started with MPI_THREAD_MULTIPLE");
      std::int64_t total = 0;
      for (const Slice& slice : slices)
        total += round_up(slice.range.size() * writer.element_size(slice), cache_line);
      reserve(total);
    });
  } catch (const Error& obstacle) {
    writer.write(std::move(slices));
    return obstacle.what();
  }

  try {
    writer.ranks().agree([&] { copy(writer, slices); });
  } catch (const Error& error) {
    writer.fail(error);
  }
  ends_before_mpi_ = writer.ranks().at_finalize([this] {
    if (done_.valid()) done_.wait();
  });
  if (!ends_before_exit_) ends_before_exit_ = finish_at_exit([this] { finish(); });
  writer_.emplace(std::move(writer));
  slices_ = std::move(slices);
  const auto write = [this] { std::exchange(writer_, std::nullopt)->write(std::move(slices_)); };
  try {
    done_ = std::async(std::launch::async, write);
  } catch (const std::system_error& error) {
    write();  // other ranks' threads are waiting for this one
    return std::string("no thread could be started: ") + error.what();
  }
  return {};
}

void BackgroundWriter::finish() noexcept {
  try {
    wait();
  } catch (const std::exception& error) {
    report_lost_save(error.what());
  }
}

BackgroundWriter::~BackgroundWriter() {
  ends_before_exit_.reset();
  finish();
}

void BackgroundWriter::wait() {
  if (done_.valid()) done_.get();
}

}  // namespace fusestep::detail
