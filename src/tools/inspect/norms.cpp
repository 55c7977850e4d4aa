// SPDX-License-Identifier: Apache-2.0
#include "tools/inspect/norms.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

namespace fusestep::detail::hdf5 {
namespace {

// The library's own two-byte types would bring Kokkos into this program.
float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

float size_of_float16(std::uint16_t bits) {
  const std::uint32_t size = bits & 0x7FFFU;
  if (size == 0x7C00) return std::numeric_limits<float>::infinity();
  if (size > 0x7C00) return std::numeric_limits<float>::quiet_NaN();
  return std::bit_cast<float>(size << 13) * 0x1p112F;
}

template <class Stored, class Widen = std::identity>
long double squares(const std::byte* elements, std::int64_t count, const Widen& widen = {}) {
  // The square of a double may not fit a double.
  std::conditional_t<std::is_same_v<Stored, double>, long double, double> sum = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    Stored stored;
    std::memcpy(&stored, elements + i * sizeof(Stored), sizeof(Stored));
    const auto value = static_cast<decltype(sum)>(widen(stored));
    sum += value * value;
  }
  return sum;
}

long double squares(DataType element, const std::byte* elements, std::int64_t count) {
  switch (element) {
    case DataType::float32: return squares<float>(elements, count);
    case DataType::float64: return squares<double>(elements, count);
    case DataType::float16: return squares<std::uint16_t>(elements, count, size_of_float16);
    case DataType::bfloat16: return squares<std::uint16_t>(elements, count, from_bfloat16);
    case DataType::int8: return squares<std::int8_t>(elements, count);
    case DataType::uint8: return squares<std::uint8_t>(elements, count);
    case DataType::int16: return squares<std::int16_t>(elements, count);
    case DataType::uint16: return squares<std::uint16_t>(elements, count);
    case DataType::int32: return squares<std::int32_t>(elements, count);
    case DataType::uint32: return squares<std::uint32_t>(elements, count);
    case DataType::int64: return squares<std::int64_t>(elements, count);
    default: return squares<std::uint64_t>(elements, count);
  }
}

}  // namespace

Norms read_norms(Reader& reader, const Catalog& catalog) {
  std::map<std::string, long double> sums;
  std::vector<Slice> slices;
  for (const auto& [path, node] : catalog) {
    if (!node.array) continue;
    slices.push_back(Slice::flat(node.number, {0, volume(node.array->shape)},
                                 [sum = &sums[path], element = node.array->element](
                                     const Selection& elements, std::byte* host) {
                                   *sum += squares(element, host, elements.size());
                                 }));
  }
  reader.read(slices);
  Norms norms;
  for (const auto& [path, sum] : sums) norms[path] = static_cast<double>(std::sqrt(sum));
  return norms;
}

}  // namespace fusestep::detail::hdf5
