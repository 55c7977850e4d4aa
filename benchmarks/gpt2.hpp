// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "plan/range.hpp"

#include <cstdint>
#include <vector>

namespace bench {

using Sizes = std::vector<std::int64_t>;

/// GPT-2 small: 148 tensors, 124M weights unless each is `shrink` times smaller.
inline Sizes gpt2_small(int shrink = 1) {
  constexpr std::int64_t width = 768;
  Sizes sizes{50257 * width, 1024 * width};
  for (int layer = 0; layer < 12; ++layer) {
    sizes.insert(sizes.end(),
                 {width, width, 3 * width * width, 3 * width, width * width, width, width, width,
                  4 * width * width, 4 * width, 4 * width * width, width});
  }
  sizes.insert(sizes.end(), {width, width});
  for (std::int64_t& size : sizes) size = fusestep::detail::divide_up(size, shrink);
  return sizes;
}

}  // namespace bench
