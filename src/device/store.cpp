// SPDX-License-Identifier: Apache-2.0
// Device::store. The bytes travel as a kernel's arguments, which the launch copies.

#include "device/launch.hpp"

#include <algorithm>
#include <cstring>

namespace fusestep::detail {
namespace {

template <std::int64_t capacity>
struct StoreKernel {
  static constexpr const char* label = "FuseStep::Device::store";
  std::byte* target;
  std::byte bytes[capacity];

  KOKKOS_FUNCTION void operator()(std::int64_t i) const { target[i] = bytes[i]; }
};

template <std::int64_t capacity>
void store_by(const Device& device, std::byte* target, const std::byte* source,
              std::int64_t bytes) {
  for (std::int64_t done = 0; done < bytes; done += capacity) {
    StoreKernel<capacity> kernel{.target = target + done, .bytes = {}};
    const std::int64_t size = std::min(bytes - done, capacity);
    std::memcpy(kernel.bytes, source + done, static_cast<std::size_t>(size));
    launch_each(device, size, kernel);
  }
}

}  // namespace

void Device::store(void* target, const void* source, std::int64_t bytes) const {
  if (host_reaches_memory() && !tuning_.launcher) {  // the host's kernels have ended on return
    std::memcpy(target, source, static_cast<std::size_t>(bytes));
    return;
  }
  constexpr std::int64_t few_bytes = 192;
  constexpr std::int64_t many_bytes = 1536;
  (bytes <= few_bytes ? store_by<few_bytes>
                      : store_by<many_bytes>)(*this, static_cast<std::byte*>(target),
                                              static_cast<const std::byte*>(source), bytes);
}

}  // namespace fusestep::detail
