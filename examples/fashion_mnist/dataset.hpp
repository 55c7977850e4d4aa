// SPDX-License-Identifier: Apache-2.0
// Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace example {

inline constexpr int image_side = 28;
inline constexpr int image_size = image_side * image_side;
inline constexpr int class_count = 10;

struct Dataset {
  std::vector<std::uint8_t> pixels;  // image after image
  std::vector<std::uint8_t> labels;
};

/// Reads the IDX files of one part, "train" or "t10k", gzipped or not. Throws if one is missing,
/// damaged or of another kind.
Dataset read_dataset(const std::filesystem::path& folder, const std::string& part);

}  // namespace example
