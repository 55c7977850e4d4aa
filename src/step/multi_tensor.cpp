// SPDX-License-Identifier: Apache-2.0
// The stateless entries: their arguments, and the memory for their tables.

#include "backend/runtime.hpp"
#include "state/address_map.hpp"
#include "state/settings.hpp"
#include "state/view_checks.hpp"
#include "step/stateless_step.hpp"

#include <fusestep/multi_tensor.hpp>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

namespace fusestep {
namespace detail {
namespace {

constexpr std::array list_roles{"gradient", "weight", "first moment", "second moment"};

void check_lists(const std::string& context, const std::vector<ViewList>& lists,
                 std::size_t expected) {
  if (lists.size() != expected) {
    throw Error(context + "there are " + std::to_string(lists.size()) + " lists, expected " +
                std::to_string(expected));
  }
  for (std::size_t list = 1; list < expected; ++list) {
    if (lists[list].impl_views().size() != lists[0].impl_views().size()) {
      throw Error(context + "the " + list_roles.at(list) + " list has " +
                  std::to_string(lists[list].impl_views().size()) + " tensors, expected " +
                  std::to_string(lists[0].impl_views().size()) + " as in the gradient list");
    }
  }
}

std::vector<StatelessTensor> checked_tensors(const Device& device, const std::string& context,
                                             const std::vector<ViewList>& lists) {
  std::vector<StatelessTensor> tensors;
  const std::size_t count = lists[0].impl_views().size();
  const auto view_at = [&](std::size_t list, std::size_t tensor) -> const ViewRecord& {
    return lists[list].impl_views()[tensor].impl_record();
  };
  const auto name_at = [&](std::size_t list, std::size_t tensor) {
    return std::string(list_roles.at(list)) + " " + std::to_string(tensor);
  };
  AddressMap written;
  const auto check_apart = [&](std::size_t list, std::size_t tensor) {
    const ViewRecord& view = view_at(list, tensor);
    const Footprint array{view.data, size_of(view.type), tensors[tensor].size};
    if (const auto other = written.overlap(array)) {
      const auto index = static_cast<std::size_t>(*other);
      throw Error(context + name_at(list, tensor) + " overlaps " +
                  name_at(index / count, index % count) + ", expected separate memory");
    }
    if (list > 0) written.insert(array, static_cast<std::int32_t>(list * count + tensor));
  };

  for (std::size_t tensor = 0; tensor < count; ++tensor) {
    const ViewRecord& weight = view_at(1, tensor);
    const Layout shape = check_weight(device, weight, context + name_at(1, tensor));
    StatelessTensor& record =
        tensors.emplace_back(StatelessTensor{.weight = weight.data,
                                             .gradient = view_at(0, tensor).data,
                                             .size = shape.size(),
                                             .weight_type = weight.type,
                                             .gradient_type = view_at(0, tensor).type,
                                             .moment_type = view_at(2, tensor).type});
    for (std::size_t list = 0; list < lists.size(); ++list) {
      const ViewRecord& view = view_at(list, tensor);
      const std::string what = context + name_at(list, tensor);
      check_alike(device, view, shape, what);
      check_contiguous(view, shape, what);
      check_companion_type(view, weight.type, what);
      if (list > 0) check_apart(list, tensor);
      if (list < 2) continue;
      check_writable(view, what);
      check_type(view, record.moment_type, what);
      record.moments[list - 2] = view.data;
    }
  }
  for (std::size_t tensor = 0; tensor < count; ++tensor) check_apart(0, tensor);
  return tensors;
}

void enqueue(const std::string& context, MultiTensorWorkspace& workspace, std::int64_t chunk_size,
             const AnyView& noop_flag, const std::vector<ViewList>& lists, const Rule& rule,
             std::int64_t step) {
  const Device device(workspace.impl_execution());
  const GroupEntry group{.name = {}, .rule = rule, .options = {}};
  check_number(context, "chunk_size", chunk_size, limits::positive_count);
  check_number(context, "step", step, limits::positive_count);
  check_fields(context, group.kind().fields, &rule.impl_settings());
  check_scalar(device, noop_flag.impl_record(), true, context + "noop_flag");
  check_lists(context, lists, 2 + group.kind().form_for(rule.impl_settings(), {}).state.size());

  StatelessStep plan(device, group, checked_tensors(device, context, lists));
  ViewOwner(noop_flag.impl_record()).use(false);
  for (const ViewList& list : lists) {
    for (const AnyView& view : list.impl_views()) {
      ViewOwner(view.impl_record()).use(&list != &lists.front());
    }
  }
  plan.enqueue(workspace.impl_reserve(plan.bytes()), step, DeviceScalar::of(noop_flag));
}

/// Room for tables, which only grows.
class TableMemory {
 public:
  std::byte* reserve(const Execution& execution, std::int64_t bytes) {
    if (bytes > bytes_) {
      // Growing by half keeps all the outgrown buffers together within twice the latest.
      const std::int64_t larger = std::max(bytes, bytes_ + bytes_ / 2);
      buffers_.push_back(Device(execution).allocate("FuseStep::multi_tensor::tables", larger));
      bytes_ = larger;
    }
    return buffers_.back().get();
  }

 private:
  std::vector<Buffer> buffers_;  // a graph may still use the outgrown ones
  std::int64_t bytes_ = 0;
};

/// Keeps the table memory of the blocking multi_tensor functions between calls. It is freed when
/// Kokkos is finalised.
class IdleMemory {
 public:
  /// Identifies a device's memory. It is empty for the host.
  using Place = std::optional<std::size_t>;

  static IdleMemory& instance() {
    static IdleMemory* const idle = [] {
      Kokkos::push_finalize_hook([] { instance().memory_.clear(); });
      return new IdleMemory;  // never destroyed, as that could be after Kokkos has ended
    }();
    return *idle;
  }

  TableMemory take(Place place) {
    const std::scoped_lock lock(mutex_);
    auto found = memory_.extract(place);
    return found ? std::move(found.mapped()) : TableMemory();
  }

  void give(Place place, TableMemory memory) {
    const std::scoped_lock lock(mutex_);
    memory_.emplace(place, std::move(memory));
  }

 private:
  std::mutex mutex_;
  std::multimap<Place, TableMemory> memory_;
};

/// Calls `enqueue_on(workspace)`, and waits.
template <class Enqueue>
void run_and_wait(const Execution& execution, const Enqueue& enqueue_on) {
  const Device device(execution);
  if (device.is_capturing()) {
    throw Error(
        "a graph is being captured, and cannot hold a multi_tensor function that waits; use "
        "enqueue_multi_tensor_adam or enqueue_multi_tensor_lion");
  }
  IdleMemory::Place place;
  if (!device.is_host()) {
    place = backend::memory_id(std::get<backend::Space>(execution.impl_instance()));
  }
  // Taken only once the arguments have passed, so that a refused call does not lose it.
  TableMemory memory;
  auto workspace = MultiTensorWorkspace::impl_from(execution, [&](std::int64_t bytes) {
    memory = IdleMemory::instance().take(place);
    return memory.reserve(execution, bytes);
  });
  enqueue_on(workspace);
  device.wait("FuseStep::multi_tensor::step");
  IdleMemory::instance().give(place, std::move(memory));
}

}  // namespace
}  // namespace detail

MultiTensorWorkspace::MultiTensorWorkspace(const Execution& execution)
    : MultiTensorWorkspace(execution,
                           [execution, memory = detail::TableMemory()](std::int64_t bytes) mutable {
                             return memory.reserve(execution, bytes);
                           }) {}

std::byte* MultiTensorWorkspace::impl_reserve(std::int64_t bytes) {
  if (!reserve_) throw Error("the workspace was moved from, expected a live one");
  return reserve_(bytes);
}

void enqueue_multi_tensor_adam(MultiTensorWorkspace& workspace, std::int64_t chunk_size,
                               const AnyView& noop_flag, const std::vector<ViewList>& lists,
                               double lr, double beta1, double beta2, double eps, std::int64_t step,
                               int mode, int bias_correction, double weight_decay) {
  const std::string context = "multi_tensor_adam: ";
  detail::check_number(context, "mode", std::int64_t{mode}, limits::flag);
  detail::check_number(context, "bias_correction", std::int64_t{bias_correction}, limits::flag);
  if (bias_correction == 1 && detail::Device(workspace.impl_execution()).is_capturing()) {
    throw Error(context +
                "a graph is being captured, and each replay would repeat the bias correction of "
                "this step; use an optimizer, which counts its steps on the device");
  }
  const Adam adam{.lr = lr,
                  .beta1 = beta1,
                  .beta2 = beta2,
                  .eps = eps,
                  .weight_decay = weight_decay,
                  .decoupled_decay = mode == 1,
                  .bias_correction = bias_correction == 1};
  detail::enqueue(context, workspace, chunk_size, noop_flag, lists, adam, step);
}

void enqueue_multi_tensor_lion(MultiTensorWorkspace& workspace, std::int64_t chunk_size,
                               const AnyView& noop_flag, const std::vector<ViewList>& lists,
                               double lr, double beta1, double beta2, std::int64_t step,
                               double weight_decay) {
  const Lion lion{.lr = lr, .beta1 = beta1, .beta2 = beta2, .weight_decay = weight_decay};
  detail::enqueue("multi_tensor_lion: ", workspace, chunk_size, noop_flag, lists, lion, step);
}

void multi_tensor_adam(const Execution& execution, std::int64_t chunk_size,
                       const AnyView& noop_flag, const std::vector<ViewList>& lists, double lr,
                       double beta1, double beta2, double eps, std::int64_t step, int mode,
                       int bias_correction, double weight_decay) {
  detail::run_and_wait(execution, [&](MultiTensorWorkspace& workspace) {
    enqueue_multi_tensor_adam(workspace, chunk_size, noop_flag, lists, lr, beta1, beta2, eps, step,
                              mode, bias_correction, weight_decay);
  });
}

void multi_tensor_lion(const Execution& execution, std::int64_t chunk_size,
                       const AnyView& noop_flag, const std::vector<ViewList>& lists, double lr,
                       double beta1, double beta2, std::int64_t step, double weight_decay) {
  detail::run_and_wait(execution, [&](MultiTensorWorkspace& workspace) {
    enqueue_multi_tensor_lion(workspace, chunk_size, noop_flag, lists, lr, beta1, beta2, step,
                              weight_decay);
  });
}

}  // namespace fusestep
