// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/execution.hpp>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <utility>
#include <vector>

/// @file
/// Steps without an Optimizer, for callers who own their moments. The arguments are those of
/// DeepSpeed's and Apex's functions of the same names. A call allocates only if its lists are
/// larger than any before.
///
/// `chunk_size` must be above 0, but no result depends on it. `noop_flag` is `{}`, or one int32,
/// float or double that the execution space can read; if it is not 0, the step changes nothing.
/// Gradients and moments have the weights' type, or may be fp32 for 16-bit weights.

namespace fusestep {

/// A parameter type that accepts a list of Views.
class ViewList {
 public:
  /// From a braced list.
  ViewList(std::initializer_list<AnyView> views) : views_(views) {}
  /// From a vector.
  template <class View>
  ViewList(const std::vector<View>& views) : views_(views.begin(), views.end()) {}

  // Serves the library and is not part of the interface.
  [[nodiscard]] const std::vector<AnyView>& impl_views() const { return views_; }

 private:
  std::vector<AnyView> views_;
};

/// Takes one Adam step, and waits for it. `lists` is {gradients, weights, first moments, second
/// moments}. `step` counts from 1. `mode` is 0 for L2 and 1 for decoupled weight decay.
/// `bias_correction` is 0 or 1.
void multi_tensor_adam(const Execution& execution, std::int64_t chunk_size,
                       const AnyView& noop_flag, const std::vector<ViewList>& lists, double lr,
                       double beta1, double beta2, double eps, std::int64_t step, int mode,
                       int bias_correction, double weight_decay);

/// Takes one Lion step, and waits for it. `lists` is {gradients, weights, moments}. `step` counts
/// from 1 and does not affect the result.
void multi_tensor_lion(const Execution& execution, std::int64_t chunk_size,
                       const AnyView& noop_flag, const std::vector<ViewList>& lists, double lr,
                       double beta1, double beta2, std::int64_t step, double weight_decay);

/// Holds the device memory that `enqueue_multi_tensor_adam` and `enqueue_multi_tensor_lion` need
/// until their step has run. One thread at a time may use it. It must outlive any graph that has
/// captured such a step, and be destroyed before Kokkos is finalised.
class MultiTensorWorkspace {
 public:
  /// Makes a workspace whose steps run on this instance of an execution space.
  explicit MultiTensorWorkspace(const Execution& execution);
  MultiTensorWorkspace(MultiTensorWorkspace&&) = default;
  MultiTensorWorkspace& operator=(MultiTensorWorkspace&&) = default;
  MultiTensorWorkspace(const MultiTensorWorkspace&) = delete;
  MultiTensorWorkspace& operator=(const MultiTensorWorkspace&) = delete;
  ~MultiTensorWorkspace() = default;

  // The members below serve the library and are not part of the interface.
  [[nodiscard]] static MultiTensorWorkspace impl_from(
      Execution execution, std::function<std::byte*(std::int64_t)> reserve) {
    return {std::move(execution), std::move(reserve)};
  }
  [[nodiscard]] const Execution& impl_execution() const { return execution_; }
  [[nodiscard]] std::byte* impl_reserve(std::int64_t bytes);

 private:
  MultiTensorWorkspace(Execution execution, std::function<std::byte*(std::int64_t)> reserve)
      : execution_(std::move(execution)), reserve_(std::move(reserve)) {}

  Execution execution_;
  std::function<std::byte*(std::int64_t bytes)> reserve_;
};

/// Enqueues `multi_tensor_adam` on the workspace's execution space, and returns at once. The Views
/// must stay alive until the step has run.
void enqueue_multi_tensor_adam(MultiTensorWorkspace& workspace, std::int64_t chunk_size,
                               const AnyView& noop_flag, const std::vector<ViewList>& lists,
                               double lr, double beta1, double beta2, double eps, std::int64_t step,
                               int mode, int bias_correction, double weight_decay);

/// Enqueues `multi_tensor_lion` on the workspace's execution space, and returns at once. The Views
/// must stay alive until the step has run.
void enqueue_multi_tensor_lion(MultiTensorWorkspace& workspace, std::int64_t chunk_size,
                               const AnyView& noop_flag, const std::vector<ViewList>& lists,
                               double lr, double beta1, double beta2, std::int64_t step,
                               double weight_decay);

}  // namespace fusestep
