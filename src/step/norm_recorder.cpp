// SPDX-License-Identifier: Apache-2.0
#include "step/norm_recorder.hpp"

#include "state/sharing.hpp"

#include <algorithm>
#include <cmath>

namespace fusestep::detail {
namespace {

/// On a CPU a slice stays in the cache. A GPU needs a chunk for each team that it can hold.
std::int64_t preferred_slice(const Device& device) {
  return device.is_host() ? std::int64_t{8} * device.concurrency() : 1024;
}

std::int64_t widest_arithmetic(const TensorList& list) {
  const bool has_doubles =
      std::ranges::count(list.tensors(), DataType::float64, &TensorEntry::weight_type) > 0;
  return size_of(has_doubles ? DataType::float64 : DataType::float32);
}

}  // namespace

NormRecorder::NormRecorder(const OptimizerState& state)
    : slice_(std::max(std::int64_t{1},
                      std::min(preferred_slice(state.device), state.tables.owned_chunks()))),
      chunk_bytes_(state.device.tuning().chunk_size * widest_arithmetic(state.list)),
      copies_(state.device.allocate("FuseStep::TensorNorms::weights", slice_ * chunk_bytes_)),
      of_weights_(state.device, "FuseStep::TensorNorms::sums", state.list.tensors().size()),
      of_gradients_(state.device, "FuseStep::TensorNorms::sums", state.list.tensors().size()) {}

void NormRecorder::around(const OptimizerState& state, Range chunks,
                          const std::function<void()>& update) const {
  const WeightCopies copies{copies_.get(), chunk_bytes_};
  launch_copy_weights(state.device, state.tables.owned(), chunks, copies);
  update();
  launch_measure_change(state.device, state.tables.owned(), chunks, copies);
}

void NormRecorder::finish(const OptimizerState& state) const {
  const Device& device = state.device;
  const std::int64_t chunks = state.tables.owned_chunks();
  const auto add_up = [&](const DeviceArray<SumPair>& sums) {
    launch_sum_tensors(device, state.tables.owned(), chunks, std::ssize(state.list.tensors()),
                       sums.data());
    add_over_ranks(state, span_of<SumPair>(sums));
  };
  add_up(of_weights_);
  launch_measure_applied_gradient(device, state.tables.owned(), chunks);
  add_up(of_gradients_);
}

std::vector<TensorNorms> NormRecorder::read(const OptimizerState& state, Range tensors) const {
  const auto download = [&](const DeviceArray<SumPair>& sums) {
    std::vector<SumPair> part(static_cast<std::size_t>(tensors.size()));
    state.device.download(part.data(), sums.data() + tensors.begin,
                          tensors.size() * std::int64_t{sizeof(SumPair)});
    return part;
  };
  const double unscale = std::abs(state.read_control().call.unscale);
  const std::vector<SumPair> weights = download(of_weights_);
  const std::vector<SumPair> gradients = download(of_gradients_);
  std::vector<TensorNorms> norms;
  norms.reserve(weights.size());
  for (std::size_t k = 0; k < weights.size(); ++k) {
    norms.push_back({.tensor = state.list.tensors()[tensors.begin + k].name,
                     .gradient = std::sqrt(gradients[k].first.value()) * unscale,
                     .weight = std::sqrt(weights[k].first.value()),
                     .update = std::sqrt(weights[k].second.value()),
                     .lost_elements = std::llround(gradients[k].second.value())});
  }
  return norms;
}

}  // namespace fusestep::detail
