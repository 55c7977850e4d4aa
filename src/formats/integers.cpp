// SPDX-License-Identifier: Apache-2.0
#include "formats/integers.hpp"

#include "backend/instruction_sets.hpp"

#include <cstdint>

namespace fusestep::detail {

template <class Real>
void widen_integers(DataType type, const void* integers, int n, bool logical, Real* values) {
  const auto widen_as = [&]<class T>(T /*kind*/) {
    with_widest_vectors([from = static_cast<const T*>(integers), n, logical, values] {
      Real* __restrict to = values;
      if (logical) {
        for (int i = 0, end = n; i < end; ++i) to[i] = Real(T(from[i] != 0));
      } else {
        for (int i = 0, end = n; i < end; ++i) to[i] = Real(from[i]);
      }
    });
  };
  switch (type) {
    case DataType::int8: return widen_as(std::int8_t{});
    case DataType::uint8: return widen_as(std::uint8_t{});
    case DataType::int16: return widen_as(std::int16_t{});
    case DataType::uint16: return widen_as(std::uint16_t{});
    case DataType::int32: return widen_as(std::int32_t{});
    case DataType::uint32: return widen_as(std::uint32_t{});
    case DataType::int64: return widen_as(std::int64_t{});
    default: return widen_as(std::uint64_t{});
  }
}

template void widen_integers(DataType, const void*, int, bool, float*);
template void widen_integers(DataType, const void*, int, bool, double*);

}  // namespace fusestep::detail
