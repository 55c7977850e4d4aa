// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "device/device.hpp"

#include <fusestep/flat_storage.hpp>

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep::detail {

/// The memory behind a FlatStorage: for each pair of types, one run of weights and one of
/// gradients.
class FlatBuffers {
 public:
  /// Where one tensor lies.
  struct Slot {
    FlatTensor tensor;
    std::size_t index = 0;  ///< in the layout
    std::int64_t size = 0;
    std::int64_t padded_size = 0;
    std::byte* weight = nullptr;
    std::byte* gradient = nullptr;
  };

  FlatBuffers(const Device& device, const std::vector<FlatTensor>& tensors, std::int64_t alignment);

  [[nodiscard]] bool is_on_host() const { return on_host_; }
  /// By name.
  [[nodiscard]] const auto& slots() const { return slots_; }
  /// The alignment, in elements, of tensors whose weights have this type.
  [[nodiscard]] std::int64_t alignment_of(DataType weight_type) const;
  [[nodiscard]] ViewRecord find(std::string_view name, bool gradient,
                                const ViewRecord& wanted) const;
  /// The slot whose whole weight or gradient this array is, or null.
  [[nodiscard]] const Slot* slot_at(const void* data, std::int64_t size, DataType type) const;

 private:
  std::int64_t alignment_;
  bool on_host_;
  std::vector<Buffer> buffers_;
  std::map<std::string, Slot, std::less<>> slots_;
  std::map<const void*, const Slot*> by_address_;
};

}  // namespace fusestep::detail
