// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../backend/blas.hpp"
#include "tuning.hpp"

#include <fusestep/any_view.hpp>
#include <fusestep/execution.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace fusestep::detail {

/// Memory that a View holds.
using Buffer = std::shared_ptr<std::byte>;

/// A point in the work on a device's stream. An empty one has been passed already.
struct Mark {
  std::shared_ptr<void> event{};

  /// Any thread may ask. On SYCL the question waits for the answer to be yes.
  [[nodiscard]] bool is_passed() const;
};

/// An execution space instance and its memory, with the space's type hidden, so that only the
/// kernels are compiled once per space. device/launch.hpp runs them.
class Device {
 public:
  explicit Device(Execution execution, Tuning tuning = default_tuning());

  [[nodiscard]] const Execution& execution() const { return execution_; }
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }
  [[nodiscard]] const char* name() const;
  [[nodiscard]] int concurrency() const;
  [[nodiscard]] bool is_host() const { return execution_.impl_instance().index() == 0; }
  /// The runtime's number for the GPU. It is empty on the host.
  [[nodiscard]] std::optional<int> gpu() const { return gpu_; }
  /// The instance's stream, as backend::instance_on takes it; 0 on the host.
  [[nodiscard]] std::uintptr_t stream() const;
  [[nodiscard]] bool walks_as_cpu() const {
    return is_host() && (!host_has_gpu_walk || tuning_.gpu_walk_team == 0);
  }
  [[nodiscard]] bool host_reaches_memory() const { return is_host() && !tuning_.memory_is_remote; }
  [[nodiscard]] bool reaches(const ViewRecord& view) const {
    return is_host() ? view.host_reaches : view.device_reaches;
  }

  /// The GPU vendor's BLAS, or null. The first call sets it up, which a graph cannot capture.
  [[nodiscard]] backend::Blas* blas() const;
  /// Runs `call` while this GPU is the thread's current one.
  void on_own_gpu(const std::function<void()>& call) const;

  [[nodiscard]] bool can_capture() const;
  /// Whether launches go into a graph. Whatever allocates or waits then throws before it starts.
  [[nodiscard]] bool is_capturing() const;

  /// Moves to another instance of the same space and GPU, whose work then follows that on the
  /// present one. A capture cannot follow it, and leaves that to whoever replays the graph.
  void use(const Execution& execution);
  void wait(const std::string& why) const;

  /// Returns a Device on the same memory, whose work runs beside this one's. On a GPU it has a
  /// stream of its own. On the host the calling thread runs each kernel itself, without Kokkos,
  /// whose threads belong to the program.
  [[nodiscard]] Device beside() const;
  [[nodiscard]] bool stays_on_thread() const { return stays_on_thread_; }
  /// Marks the end of the work that has been enqueued so far.
  [[nodiscard]] Mark mark_work() const;
  /// Later work starts only once the mark is passed. The host does not wait.
  void follow(const Mark& mark) const;

  /// The memory is zeroed by the threads that will work on it, so that its pages lie near them.
  [[nodiscard]] Buffer allocate(const std::string& label, std::int64_t bytes) const;
  /// From now on, large arrays come from the caller, such as a framework with its own pool.
  void allocate_with(std::function<Buffer(std::int64_t bytes)> allocator) {
    allocator_ = std::move(allocator);
  }
  /// Host memory that the device copies to and from at full speed.
  [[nodiscard]] static Buffer allocate_pinned(const std::string& label, std::int64_t bytes);

  /// Zeroed host memory that kernels can write, and that the host can read without waiting.
  [[nodiscard]] Buffer allocate_mailbox(const std::string& label, std::int64_t bytes) const;

  void zero(void* target, std::int64_t bytes) const;
  /// Both arrays are in the device's memory.
  void copy(void* target, const void* source, std::int64_t bytes) const;
  /// The caller may reuse `source` on return. On a GPU, the call therefore waits for the copy.
  void upload(void* target, const void* source, std::int64_t bytes) const;
  /// Copies small records to the device without waiting. The caller may reuse `source` on return,
  /// and a captured graph keeps its own copy of the bytes.
  void store(void* target, const void* source, std::int64_t bytes) const;
  /// Never waits, so `source` must stay as it is until the next wait.
  void start_upload(void* target, const void* source, std::int64_t bytes) const;
  /// Waits until the bytes have arrived.
  void download(void* target, const void* source, std::int64_t bytes) const;

 private:
  void check_not_capturing(const char* action) const;

  std::shared_ptr<const void> own_stream_;
  Execution execution_;
  Tuning tuning_;
  std::optional<int> gpu_;
  bool stays_on_thread_ = false;
  std::function<Buffer(std::int64_t)> allocator_;
  mutable std::shared_ptr<backend::Blas> blas_;
};

template <class T>
void store_on_device(const Device& device, T* target, const T& value) {
  device.store(target, &value, sizeof(T));
}

/// A table of plain records in device memory.
template <class T>
class DeviceArray {
 public:
  DeviceArray() = default;
  DeviceArray(const Device& device, const std::string& label, std::size_t size)
      : buffer_(device.allocate(label, bytes(size))), size_(size) {}
  DeviceArray(const Device& device, const std::string& label, std::span<const T> values)
      : DeviceArray(device, label, values.size()) {
    write(device, 0, values);
  }

  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(buffer_.get()); }
  [[nodiscard]] std::size_t size() const { return size_; }

  void write(const Device& device, std::size_t first, std::span<const T> values) const {
    device.upload(buffer_.get() + bytes(first), std::as_bytes(values).data(), bytes(values.size()));
  }
  [[nodiscard]] std::vector<T> read(const Device& device) const {
    std::vector<T> values(size_);
    device.download(values.data(), data(), bytes(size_));
    return values;
  }
  [[nodiscard]] T read(const Device& device, std::size_t index) const {
    T value{};
    device.download(&value, data() + index, bytes(1));
    return value;
  }

 private:
  static std::int64_t bytes(std::size_t size) {
    return static_cast<std::int64_t>(size * sizeof(T));
  }

  Buffer buffer_{};
  std::size_t size_ = 0;
};

}  // namespace fusestep::detail
