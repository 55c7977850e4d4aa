// SPDX-License-Identifier: Apache-2.0
#include "hdf5/checksum.hpp"

#include "backend/instruction_sets.hpp"
#include "formats/hash.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace fusestep::detail::hdf5 {
namespace {

constexpr std::int64_t block_words = 1024;

/// Output n of SplitMix64 with seed 0, made odd so that a product with it loses no bit.
constexpr std::uint64_t key(std::int64_t n) {
  return scramble(static_cast<std::uint64_t>(n) * splitmix_increment) | 1;
}

constexpr auto word_keys = [] {
  std::array<std::uint32_t, block_words> keys{};
  for (std::int64_t j = 0; j < block_words; ++j) keys[j] = static_cast<std::uint32_t>(key(j));
  return keys;
}();

template <class Word>
std::uint64_t sum_words(const std::byte* words, std::int64_t first, std::int64_t count) {
  std::uint64_t total = 0;
  while (count > 0) {
    const std::int64_t length = std::min(count, block_words - first % block_words);
    const std::uint32_t* keys = &word_keys[first % block_words];
    std::uint64_t sum = 0;
    for (std::int64_t j = 0; j < length; ++j) {
      Word word;
      std::memcpy(&word, words + j * sizeof(Word), sizeof(Word));
      sum += std::uint64_t{word} * keys[j];
    }
    total += sum * key(block_words + first / block_words);
    words += length * sizeof(Word);
    first += length;
    count -= length;
  }
  return total;
}

}  // namespace

std::uint64_t checksum(const std::byte* elements, std::int64_t element_size, std::int64_t first,
                       std::int64_t count) {
  std::uint64_t sum = 0;
  with_widest_vectors([&] {
    const std::int64_t words = element_size / 4;
    sum = element_size == 1   ? sum_words<std::uint8_t>(elements, first, count)
          : element_size == 2 ? sum_words<std::uint16_t>(elements, first, count)
                              : sum_words<std::uint32_t>(elements, first * words, count * words);
  });
  return sum;
}

}  // namespace fusestep::detail::hdf5
