// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "copy.hpp"
#include "model.hpp"

#include "backend/backend.hpp"
#include "device/device.hpp"
#include "plan/chunks.hpp"

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace bench {

/// What one pass over the weights reads and writes.
enum class Pass : std::uint8_t {
  measure,         ///< reads the gradient
  one_moment,      ///< reads the gradient; reads and writes the weight and a moment
  two_moments,     ///< the same with two
  three_moments,   ///< the same with three, as two moments and an average are
  cell_limits,     ///< as two_moments, and reads two bounds and a mask
  lamb_direction,  ///< reads the gradient and the weight; reads and writes two moments
  lamb_update      ///< reads two moments; reads and writes the weight
};

/// The processor decides which of these is the fastest.
enum class Prefetching : std::uint32_t { none, second_level, first_level };

/// Measures the speed of memory with loops that move a step's bytes and compute next to nothing.
/// They run on the model's own Views, with the library's allocation, instruction set and threads.
/// On a device such a loop would share any inefficiency of the library's kernels, so the runtime
/// copies as many bytes instead.
class Limit {
 public:
  static constexpr const char* name =
      fusestep::detail::backend::has_device ? "the runtime's copy" : "the limit";

  static constexpr std::array ways{Prefetching::none, Prefetching::second_level,
                                   Prefetching::first_level};

  struct Arrays {
    void* gradient;
    void* weight;
    void* master_data;
    void* moments[3];
    void* bounds[2];
    void* mask;
  };

  explicit Limit(const Model& model, fusestep::Master master = fusestep::Master::none,
                 Pass widest = Pass::two_moments);

  /// Returns a run of each pass in each of the `ways`, as any of them may be the fastest.
  /// They leave the weights as they are, unless those have fp32 masters.
  [[nodiscard]] std::vector<std::function<void()>> variants(const std::vector<Pass>& passes) const;

 private:
  void run(Pass pass, Prefetching prefetching) const;
  /// The bytes that `pass` reads and writes for each weight.
  [[nodiscard]] std::int64_t bytes_of(Pass pass) const;

  fusestep::detail::Device device_;
  std::int64_t weights_;
  bool is_16_bit_;
  fusestep::Master master_;
  std::optional<Copy> copy_;
  std::vector<fusestep::detail::Buffer> state_;
  fusestep::detail::DeviceArray<Arrays> arrays_;
  fusestep::detail::DeviceArray<fusestep::detail::Chunk> chunks_;
};

}  // namespace bench
