// SPDX-License-Identifier: Apache-2.0
// The stages of a step that involve other ranks.

#include "step/engine.hpp"
#include "step/flat_buffers.hpp"

#include <algorithm>
#include <cmath>

namespace fusestep::detail {
namespace {

std::string text_of_scalar(const Device& device, const ViewRecord& scalar) {
  if (!scalar.given) return "not given";
  double wide = 0;
  float narrow = 0;
  const bool is_wide = scalar.type == DataType::float64;
  device.download(is_wide ? static_cast<void*>(&wide) : &narrow, scalar.data, size_of(scalar.type));
  return to_text(is_wide ? wide : narrow);
}

}  // namespace

bool Engine::is_collective_call(const StepOptions& options, bool takes_gradients) const {
  if (!takes_gradients || options.last_in_window || !has_windows_) return true;
  const Control control = read_control();
  return control.next.last_in_window != 0 ||
         control.counters.window_calls + 1 >= settings_.accumulation.calls;
}

std::string Engine::describe_step(const StepOptions& options, bool takes_gradients) const {
  const Control control = read_control();
  return "gradient_multiplier is " +
         to_text(options.gradient_multiplier * control.next.gradient_multiplier) +
         "\nloss_scale is " + text_of_scalar(device_, options.loss_scale.impl_record()) +
         "\nthe number of calls in the window is " +
         to_text(control.counters.window_calls + (takes_gradients ? 1 : 0)) + '\n';
}

FlatArray Engine::callers_arrays(const Store& store, bool gradients) const {
  FlatArray array{.type = gradients ? store.gradient_type : store.weight_type, .segments = {}};
  for (std::size_t k = 0; k < store.tensors.size(); ++k) {
    const BindingRecord& binding = catalog_.bindings()[store.tensors[k]];
    const std::int64_t size = store.partition.size(k);
    if (size == 0 || (gradients && binding.has_gradient == 0)) continue;
    void* data = gradients ? binding.gradient : binding.weight;
    const auto* slot =
        role_.storage ? role_.storage->impl_buffers().slot_at(data, size, array.type) : nullptr;
    // Matrices are not padded as their storage is.
    const std::int64_t room = store.partition.position(k + 1) - store.partition.position(k);
    array.segments.push_back({.data = data,
                              .position = store.partition.position(k),
                              .size = size,
                              .reach = slot == nullptr ? size : std::min(slot->padded_size, room)});
  }
  return array;
}

std::vector<std::uint8_t> Engine::present_anywhere(std::vector<std::uint8_t> has_own) const {
  for (std::size_t tensor = 0; tensor < folded_.size(); ++tensor)
    has_own[tensor] |= folded_[tensor];
  if (exchange_) exchange_->merge_bits(has_own);
  return has_own;
}

void Engine::reduce_gradients(const std::vector<std::uint8_t>& has_own, double factor) {
  const Contribution contribution{
      .factor = role_.averages_gradients ? factor / role_.ranks : factor,
      .factors_differ = role_.clips_before_reduction,
      .onto_earlier_sum = !folded_.empty()};
  for (const Store& store : stores_) {
    if (!is_reduced(store)) continue;
    FlatArray gradients{.type = store.window_type, .segments = {}};
    if (!has_windows_) gradients = callers_arrays(store, true);
    for (std::size_t k = 0; k < store.tensors.size() && has_windows_; ++k) {
      if (has_own[store.tensors[k]] == 0 || store.partition.size(k) == 0) continue;
      const std::int64_t position = store.partition.position(k);
      gradients.segments.push_back(
          {.data = Numbers{store.window.get(), store.window_type}.from(position).data,
           .position = position,
           .size = store.partition.size(k),
           .reach = store.partition.position(k + 1) - position});
    }
    exchange_->reduce(device_, store.partition, gradients, contribution, store.reduced.get());
  }
}

/// Paddle's formula. Gradients that are summed count as already divided by the number of ranks.
double Engine::own_clip_factor() const {
  launch_measure(device_, tables_.whole(), tables_.whole_chunks(), true);
  launch_total(device_, tables_.whole(), tables_.whole_chunks(), true);
  const Call call = read_control().call;
  const double scaled_norm =
      std::sqrt(call.gradient.first.value()) * (role_.averages_gradients ? 1 : role_.ranks);
  const double factor = settings_.clip_norm / std::abs(call.unscale) / (scaled_norm + 1e-6);
  return std::isfinite(scaled_norm) && factor < 1 ? factor : 1;
}

void Engine::exchange_and_measure(bool measures) {
  const Control opened = read_control();
  if (!opened.call.closes_window) return;

  const std::size_t count = catalog_.tensors().size();
  const std::vector<Progress> progress =
      has_windows_ ? tables_.progress.read(device_) : std::vector<Progress>(count);
  std::vector<std::uint8_t> has_own(count + 1);  // the caller's overflow flag rides along
  for (std::size_t tensor = 0; tensor < count; ++tensor) {
    const bool in_call =
        opened.call.takes_gradients && catalog_.bindings()[tensor].has_gradient != 0;
    has_own[tensor] = in_call || progress[tensor].in_window ? 1 : 0;
  }
  has_own.back() = opened.counters.window_overflow ? 1 : 0;
  const std::vector<std::uint8_t> present = present_anywhere(has_own);
  tables_.present_elsewhere.write(device_, 0, std::span(present).first(count));
  store_on_device(device_, &tables_.control.data()->counters.window_overflow, present.back() != 0);

  reduce_gradients(has_own, role_.clips_before_reduction ? own_clip_factor() : 1);
  folded_.clear();
  if (!measures) return;
  launch_measure(device_, tables_.owned(), tables_.owned_chunks(), false);
  launch_total(device_, tables_.owned(), tables_.owned_chunks(), false);
  Tally total = read_control().call.gradient;
  exchange_->add({&total, 1});
  store_on_device(device_, &tables_.control.data()->call.gradient, total);
}

void Engine::share_weights() {
  if (!exchange_) return;
  for (const Store& store : stores_) {
    if (store.replicated) exchange_->share(device_, store.partition, callers_arrays(store, false));
  }
  device_.wait("FuseStep::Optimizer::weights_shared");
}

std::vector<std::uint8_t> Engine::fold_window() {
  const Counters counters = read_control().counters;
  const std::size_t count = catalog_.tensors().size();
  std::vector<std::uint8_t> has_own(count);
  if (counters.window_calls == 0) return has_own;
  if (role_.clips_before_reduction) {
    throw Error(
        "an accumulation window is open, expected none with clip_before_reduction: each rank's sum "
        "must stay its own until it is clipped");
  }

  std::vector<Progress> progress = tables_.progress.read(device_);
  for (std::size_t tensor = 0; tensor < count; ++tensor) {
    has_own[tensor] = progress[tensor].in_window ? 1 : 0;
  }
  has_own.push_back(counters.window_overflow ? 1 : 0);
  std::vector<std::uint8_t> present = present_anywhere(has_own);
  store_on_device(device_, &tables_.control.data()->counters.window_overflow, present.back() != 0);
  present.pop_back();

  reduce_gradients(has_own, 1);
  if (role_.reduces_gradients) folded_ = present;
  for (const Store& store : stores_) {
    for (std::size_t k = 0; k < store.tensors.size(); ++k) {
      const std::size_t tensor = store.tensors[k];
      const bool stays_here = !is_reduced(store) && present[tensor] != 0;
      if (stays_here && has_own[tensor] == 0) {
        const Numbers window{store.window.get(), store.window_type};
        device_.zero(window.from(store.partition.position(k)).data,
                     store.partition.size(k) * size_of(window.type));
      }
      progress[tensor].in_window = stays_here;
    }
  }
  tables_.progress.write(device_, 0, progress);
  return present;
}

}  // namespace fusestep::detail
