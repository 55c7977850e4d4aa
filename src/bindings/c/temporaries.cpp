// SPDX-License-Identifier: Apache-2.0
#include "bindings/c/temporaries.hpp"

#include "formats/data_type.hpp"
#include "settings/fields.hpp"

#include <fusestep/error.hpp>

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

namespace fusestep::detail {
namespace {

[[noreturn]] void refuse(const NamedArray& array) {
  throw Error(array.what +
              " has been freed, expected an array that outlives the optimizer. In Fortran it may "
              "have been a temporary copy of a section: declare the argument that receives it "
              "with `target` and an assumed shape, as in w(:, :), and without `contiguous`");
}

bool is_unmapped(std::uintptr_t address) {
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  return msync(reinterpret_cast<void*>(address / page * page), 1, MS_ASYNC) < 0 && errno == ENOMEM;
}

/// The part of this thread's stack that no call is using.
std::pair<std::uintptr_t, std::uintptr_t> free_stack() {
  void* lowest = nullptr;
  std::size_t size = 0;
#ifdef __linux__
  if (pthread_attr_t thread; pthread_getattr_np(pthread_self(), &thread) == 0) {
    pthread_attr_getstack(&thread, &lowest, &size);
    pthread_attr_destroy(&thread);
  }
#endif
  const auto frame = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
  const auto begin = reinterpret_cast<std::uintptr_t>(lowest);
  // Without a limit on its size, the stack is said to reach down to the heap, which grows into
  // that.
  constexpr std::uintptr_t deepest = std::uintptr_t{1} << 32U;
  return {frame - begin > deepest ? frame - deepest : begin, frame - begin < size ? frame : 0};
}

/// If the allocator hands out memory that an array has, that array was freed.
const NamedArray* find_on_free_heap(const NamedArrays& arrays) {
  // Larger arrays were mapped for themselves, and so are unmapped once freed.
  const auto allocate = [](const NamedArray& array) {
    const std::size_t bytes = std::min(array.bytes, std::size_t{32} << 20U);
    return std::pair(std::malloc(bytes), bytes);
  };
  const auto first = allocate(arrays[0]);  // before the list could take its place
  std::vector blocks(arrays.size(), first);
  std::transform(arrays.begin() + 1, arrays.end(), blocks.begin() + 1, allocate);
  std::ranges::sort(blocks);
  const auto end_of = [](const auto& block) {
    return block.first == nullptr ? 0
                                  : reinterpret_cast<std::uintptr_t>(block.first) + block.second;
  };
  const auto freed = std::ranges::find_if(arrays, [&](const NamedArray& array) {
    const auto block = std::ranges::upper_bound(blocks, array.begin, {}, end_of);
    return block != blocks.end() &&
           reinterpret_cast<std::uintptr_t>(block->first) < array.begin + array.bytes;
  });
  for (const auto& block : blocks) std::free(block.first);
  return freed == arrays.end() ? nullptr : &*freed;
}

}  // namespace

void note_array(NamedArrays& arrays, const AnyView& view, const std::string& what) {
  const ViewRecord& record = view.impl_record();
  std::int64_t count = 1;
  std::int64_t last = 0;
  for (int axis = 0; axis < record.rank; ++axis) {
    count *= record.strides[axis] == 0 ? std::min<std::int64_t>(record.extents[axis], 1)
                                       : record.extents[axis];
    last += (record.extents[axis] - 1) * std::max<std::int64_t>(record.strides[axis], 0);
  }
  if (record.data == nullptr || record.on_device || count == 0 || count != last + 1) return;
  arrays.push_back({what, reinterpret_cast<std::uintptr_t>(record.data),
                    static_cast<std::size_t>(count * size_of(record.type))});
}

void note_arrays(NamedArrays& arrays, const GroupDescription::Tensor& tensor) {
  const std::string context = "tensor " + quote(tensor.name) + ": the ";
  note_array(arrays, tensor.weight, context + "weight");
  note_array(arrays, tensor.gradient, context + "gradient");
  note_array(arrays, tensor.options.lower_bound, context + "lower_bound");
  note_array(arrays, tensor.options.upper_bound, context + "upper_bound");
  note_array(arrays, tensor.options.step_factor, context + "step_factor");
}

void refuse_freed(const NamedArrays& arrays) {
  if (arrays.empty()) return;
  if (const NamedArray* array = find_on_free_heap(arrays)) refuse(*array);
  const auto [begin, end] = free_stack();
  for (const NamedArray& array : arrays) {
    if (is_unmapped(array.begin) || (begin <= array.begin && array.begin < end)) refuse(array);
  }
}

}  // namespace fusestep::detail
