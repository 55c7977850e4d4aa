// SPDX-License-Identifier: Apache-2.0
#include "hdf5/background.hpp"

#include "device/huge_pages.hpp"
#include "plan/range.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <cstring>
#include <system_error>
#include <utility>

namespace fusestep::detail {

using hdf5::Slice;

namespace {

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

std::string BackgroundWriter::start(hdf5::Writer writer, std::vector<Slice> slices) {
  const auto bytes_of = [&](const Slice& slice) {
    return slice.range.size() * writer.element_size(slice);
  };
  constexpr std::int64_t cache_line = 64;

  try {
    writer.ranks().agree([&] {
      if (!writer.ranks().allows_threads())
        throw Error("MPI was not started with MPI_THREAD_MULTIPLE");
      std::int64_t total = 0;
      for (const Slice& slice : slices) total += round_up(bytes_of(slice), cache_line);
      reserve(total);
    });
  } catch (const Error& obstacle) {
    writer.write(std::move(slices));
    return obstacle.what();
  }

  writer.ranks().agree([&] {
    std::byte* next = copy_.get();
    for (Slice& slice : slices) {
      if (slice.data != nullptr) {
        copy_past_cache(next, slice.data, bytes_of(slice));
      } else {
        slice.copy(Selection::of(slice.range), next);
      }
      slice.data = next;
      slice.copy = nullptr;
      next += round_up(bytes_of(slice), cache_line);
    }
  });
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

void BackgroundWriter::wait() {
  if (done_.valid()) done_.get();
}

}  // namespace fusestep::detail
