// SPDX-License-Identifier: Apache-2.0
#include "device/device.hpp"

#include "backend/runtime.hpp"
#include "device/huge_pages.hpp"
#include "plan/range.hpp"

#include <fusestep/error.hpp>

#include <Kokkos_Core.hpp>

#include <cstring>
#include <exception>
#include <variant>

namespace fusestep::detail {
namespace {

template <class Space>
using Bytes = Kokkos::View<unsigned char*, Space, Kokkos::MemoryUnmanaged>;

template <class Space>
Bytes<Space> bytes_at(const void* address, std::int64_t count) {
  return Bytes<Space>(static_cast<unsigned char*>(const_cast<void*>(address)),
                      static_cast<std::size_t>(count));
}

/// `place` is either empty or the execution space instance that is to use the memory.
template <class Memory, class... Place>
Buffer allocate_in(const std::string& label, std::int64_t bytes, const Memory& memory,
                   const Place&... place) {
  if (bytes == 0) return {};
  try {
    const auto view = std::make_shared<Kokkos::View<unsigned char*, Memory>>(
        Kokkos::view_alloc(Kokkos::WithoutInitializing, label, memory, place...),
        static_cast<std::size_t>(bytes));
    return {view, reinterpret_cast<std::byte*>(view->data())};
  } catch (const std::exception& failure) {
    throw Error("out of memory: " + std::to_string(bytes) + " bytes of " + Memory::name() +
                " memory for " + label + " (" + failure.what() + ")");
  }
}

/// Fences all GPUs before the buffer is freed. Kokkos itself may wait only for the GPU that it was
/// started on, and a caller's allocator for none.
Buffer fenced_before_freeing(const Buffer& buffer) {
  return {buffer.get(), [buffer](std::byte*) { Kokkos::fence("FuseStep::Device::free"); }};
}

/// For a device that is not the host.
const backend::Space& space_of(const Execution& execution) {
  return std::get<backend::Space>(execution.impl_instance());
}

/// Copies, or zeroes if `source` is null. On a host space Kokkos::deep_copy would fence, and would
/// put all pages next to one thread.
struct HostFill {
  static constexpr std::int64_t tile = 1 << 16;
  std::byte* target;
  const std::byte* source;
  std::int64_t bytes;

  void operator()(std::int64_t index) const {
    const Range part = Range{.end = bytes}.slice(index, tile);
    const auto count = static_cast<std::size_t>(part.size());
    if (source == nullptr) {
      std::memset(target + part.begin, 0, count);
    } else {
      std::memcpy(target + part.begin, source + part.begin, count);
    }
  }
};

void fill_on_thread(void* target, const void* source, std::int64_t bytes) {
  const HostFill fill{static_cast<std::byte*>(target), static_cast<const std::byte*>(source),
                      bytes};
  for (std::int64_t index = 0; index < divide_up(bytes, HostFill::tile); ++index) fill(index);
}

template <class Space>
void fill(const Space& space, void* target, const void* source, std::int64_t bytes) {
  if (bytes == 0) return;
  using Memory = typename Space::memory_space;
  if constexpr (std::is_same_v<Space, Kokkos::DefaultHostExecutionSpace>) {
    using Policy = Kokkos::RangePolicy<Space, Kokkos::IndexType<std::int64_t>>;
    static const std::string label = "FuseStep::Device::fill";
    Kokkos::parallel_for(label, Policy(space, 0, divide_up(bytes, HostFill::tile)),
                         HostFill{.target = static_cast<std::byte*>(target),
                                  .source = static_cast<const std::byte*>(source),
                                  .bytes = bytes});
  } else if (source == nullptr) {
    Kokkos::deep_copy(space, bytes_at<Memory>(target, bytes), 0);
  } else {
    Kokkos::deep_copy(space, bytes_at<Memory>(target, bytes),
                      bytes_at<Kokkos::HostSpace>(source, bytes));
  }
}

}  // namespace

bool Mark::is_passed() const { return !event || backend::has_happened(event); }

Device::Device(Execution execution, Tuning tuning)
    : execution_(std::move(execution)), tuning_(std::move(tuning)) {
  if (!is_host()) gpu_ = backend::gpu_of(space_of(execution_));
}

const char* Device::name() const {
  return std::visit([](const auto& space) { return space.name(); }, execution_.impl_instance());
}

int Device::concurrency() const {
  return std::visit([](const auto& space) { return space.concurrency(); },
                    execution_.impl_instance());
}

std::uintptr_t Device::stream() const {
  return is_host() ? 0 : backend::stream_of(space_of(execution_));
}

bool Device::can_capture() const { return !is_host() || tuning_.is_capturing; }

bool Device::is_capturing() const {
  if (tuning_.is_capturing) return tuning_.is_capturing();
  return !is_host() && backend::is_capturing(space_of(execution_));
}

void Device::check_not_capturing(const char* action) const {
  if (!is_capturing()) return;
  throw Error(std::string("a graph is being captured, and cannot hold a call that ") + action +
              "; make this call before or after the capture");
}

void Device::use(const Execution& execution) {
  if (execution.impl_instance() == execution_.impl_instance()) return;
  const Device next(execution, tuning_);
  if (next.is_host() != is_host()) {
    throw Error(std::string("execution is an instance of ") + next.name() + ", expected one of " +
                name());
  }
  if (next.gpu_ != gpu_) {
    throw Error("execution is an instance on GPU " + std::to_string(next.gpu_.value_or(0)) +
                ", expected one on GPU " + std::to_string(gpu_.value_or(0)) +
                ", which holds the state");
  }
  if (!next.is_capturing()) next.follow(mark_work());
  execution_ = execution;
}

backend::Blas* Device::blas() const {
  if (!blas_ && !is_host() && backend::blas_name() != nullptr) {
    check_not_capturing("sets up the BLAS");
    on_own_gpu([&] { blas_ = backend::make_blas(); });
  }
  return blas_.get();
}

void Device::on_own_gpu(const std::function<void()>& call) const {
  const std::optional<int> former = backend::current_gpu();
  if (!former || !gpu_ || former == gpu_) return call();
  backend::set_current_gpu(*gpu_);
  try {
    call();
  } catch (...) {
    backend::set_current_gpu(*former);
    throw;
  }
  backend::set_current_gpu(*former);
}

Device Device::beside() const {
  Device second(execution_,
                {.chunk_size = tuning_.chunk_size, .instruction_set = tuning_.instruction_set});
  second.stays_on_thread_ = is_host();
  if (!is_host()) {
    const auto instance = backend::instance_beside(space_of(execution_));
    second.own_stream_ = instance;
    second.execution_ = *instance;
  }
  return second;
}

Mark Device::mark_work() const {
  if (is_host()) {
    wait("FuseStep::Device::mark_work");
    return {};
  }
  check_not_capturing("waits for the device");
  return {backend::record_event(space_of(execution_))};
}

void Device::follow(const Mark& mark) const {
  if (mark.event) backend::await_event(space_of(execution_), mark.event);
}

void Device::wait(const std::string& why) const {
  if (stays_on_thread_) return;
  check_not_capturing("waits for the device");
  std::visit([&](const auto& space) { space.fence(why); }, execution_.impl_instance());
}

Buffer Device::allocate(const std::string& label, std::int64_t bytes) const {
  check_not_capturing("allocates memory");
  constexpr std::int64_t large = 1 << 20;
  Buffer buffer = allocator_ && bytes >= large ? allocator_(bytes) : Buffer();
  if (is_host()) {
    if (!buffer)
      buffer = allocate_in(label, bytes, Kokkos::DefaultHostExecutionSpace::memory_space());
    prefer_huge_pages(buffer.get(), bytes);
  } else if (buffer) {
    buffer = fenced_before_freeing(buffer);
  } else {
    const backend::Space& space = space_of(execution_);
    buffer = allocate_in(label, bytes, backend::memory_of(space), space);
    if (buffer && gpu_ != backend::gpu_of(backend::Space())) buffer = fenced_before_freeing(buffer);
  }
  zero(buffer.get(), bytes);
  return buffer;
}

Buffer Device::allocate_pinned(const std::string& label, std::int64_t bytes) {
  return allocate_in(label, bytes, Kokkos::SharedHostPinnedSpace());
}

Buffer Device::allocate_mailbox(const std::string& label, std::int64_t bytes) const {
  check_not_capturing("allocates memory");
  if (is_host()) {
    const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
    return {memory, memory->data()};
  }
  const Buffer pinned = allocate_pinned(label, bytes);
  std::fill_n(pinned.get(), bytes, std::byte{});
  return pinned;
}

void Device::zero(void* target, std::int64_t bytes) const { start_upload(target, nullptr, bytes); }

void Device::copy(void* target, const void* source, std::int64_t bytes) const {
  if (is_host()) return start_upload(target, source, bytes);
  using Memory = backend::Space::memory_space;
  Kokkos::deep_copy(space_of(execution_), bytes_at<Memory>(target, bytes),
                    bytes_at<Memory>(source, bytes));
}

void Device::upload(void* target, const void* source, std::int64_t bytes) const {
  check_not_capturing("waits for the device");
  start_upload(target, source, bytes);
  if (!is_host()) wait("FuseStep::Device::upload");
}

void Device::start_upload(void* target, const void* source, std::int64_t bytes) const {
  if (stays_on_thread_) return fill_on_thread(target, source, bytes);
  std::visit([&](const auto& space) { fill(space, target, source, bytes); },
             execution_.impl_instance());
}

void Device::download(void* target, const void* source, std::int64_t bytes) const {
  if (stays_on_thread_) return fill_on_thread(target, source, bytes);
  check_not_capturing("waits for the device");
  std::visit(
      [&]<class Space>(const Space& space) {
        Kokkos::deep_copy(space, bytes_at<Kokkos::HostSpace>(target, bytes),
                          bytes_at<typename Space::memory_space>(source, bytes));
      },
      execution_.impl_instance());
  wait("FuseStep::Device::download");
}

}  // namespace fusestep::detail
