// SPDX-License-Identifier: Apache-2.0
#include "device/strided_copy.hpp"

#include "device/launch.hpp"

#include <algorithm>
#include <cstring>

namespace fusestep::detail {
namespace {

struct StridedCopyKernel {
  static constexpr const char* label = "FuseStep::Device::strided_copy";
  Strides strides;
  std::byte* origin;
  std::byte* packed;
  std::int64_t first;
  std::int64_t element_bytes;
  std::int64_t packs;

  KOKKOS_FUNCTION void operator()(std::int64_t i) const {
    std::byte* const scattered = origin + strides.offset_of(first + i) * element_bytes;
    std::byte* const dense = packed + i * element_bytes;
    for (std::int64_t k = 0; k < element_bytes; ++k) {
      (packs != 0 ? dense : scattered)[k] = (packs != 0 ? scattered : dense)[k];
    }
  }
};

/// Copies between the host and a strided array through a dense buffer on the device, a part at a
/// time.
void copy_in_parts(const Device& device, const StridedArray& array, Range range, std::byte* host,
                   bool downloads) {
  constexpr std::int64_t most = 1 << 20;
  const std::int64_t size = size_of(array.origin.type);
  const Buffer packed =
      device.allocate(StridedCopyKernel::label, std::min(most, range.size()) * size);
  for (std::int64_t index = 0; index < divide_up(range.size(), most); ++index) {
    const Range part = range.slice(index, most);
    std::byte* const on_host = host + (part.begin - range.begin) * size;
    if (!downloads) device.upload(packed.get(), on_host, part.size() * size);
    launch_each(device, part.size(),
                StridedCopyKernel{array.strides, array.origin.at<std::byte>(0), packed.get(),
                                  part.begin, size, downloads ? 1 : 0});
    if (downloads) device.download(on_host, packed.get(), part.size() * size);
  }
  device.wait(StridedCopyKernel::label);
}

}  // namespace

StridedArray StridedArray::select(const Selection& elements) const {
  const std::int64_t start = strides.offset_of(elements.first);
  StridedArray part{origin.from(start)};
  for (std::size_t axis = elements.axes; axis-- > 0;) {
    if (elements.counts[axis] == 1) continue;
    part.strides.append(elements.counts[axis],
                        strides.offset_of(elements.first + elements.strides[axis]) - start);
  }
  return part;
}

void StridedArray::download(const Device& device, Range range, void* target) const {
  const std::int64_t size = size_of(origin.type);
  if (strides.is_dense()) {
    device.download(target, origin.from(range.begin).data, range.size() * size);
  } else if (device.host_reaches_memory()) {
    device.wait(StridedCopyKernel::label);
    const void* found = gather(strides, origin.data, size, range.begin, range.size(), target);
    if (found != target) std::memcpy(target, found, range.size() * size);
  } else {
    copy_in_parts(device, *this, range, static_cast<std::byte*>(target), true);
  }
}

void StridedArray::upload(const Device& device, Range range, const void* source) const {
  const std::int64_t size = size_of(origin.type);
  if (strides.is_dense()) {
    device.upload(origin.from(range.begin).data, source, range.size() * size);
  } else if (device.host_reaches_memory()) {
    device.wait(StridedCopyKernel::label);
    scatter(strides, origin.data, size, range.begin, range.size(), source);
  } else {
    copy_in_parts(device, *this, range, static_cast<std::byte*>(const_cast<void*>(source)), false);
  }
}

}  // namespace fusestep::detail
