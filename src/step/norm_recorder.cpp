// SPDX-License-Identifier: Apache-2.0
#include "step/norm_recorder.hpp"

#include "device/launch.hpp"
#include "state/sharing.hpp"

#include <algorithm>
#include <cmath>

namespace fusestep::detail {
namespace {

/// A GPU needs a chunk for each team that it can hold.
std::int64_t most_in_slice(const Device& device) { return device.walks_as_cpu() ? 8 : 1024; }

std::int64_t widest_arithmetic(const TensorList& list) {
  const bool has_doubles =
      std::ranges::count(list.tensors(), DataType::float64, &TensorEntry::weight_type) > 0;
  return size_of(has_doubles ? DataType::float64 : DataType::float32);
}

}  // namespace

struct NormRecorder::OnThreads {
  static constexpr const char* label = "FuseStep::Optimizer::update";
  const NormRecorder* recorder;
  Tables tables;
  const Batch* batch;
  const PassKind* kind;

  static void run(const void* kernel, Range items, int thread) {
    const auto& [recorder, tables, batch, kind] = *static_cast<const OnThreads*>(kernel);
    const std::int64_t enough = recorder->on_thread_->tuning().chunk_size;
    const std::int64_t end = batch->chunks.begin + items.end;
    Batch slice = *batch;
    slice.lead.of_all = static_cast<std::int32_t>(enough);
    Range& chunks = slice.chunks;
    for (chunks.end = batch->chunks.begin + items.begin; chunks.end < end;) {
      chunks.begin = chunks.end;
      for (std::int64_t size = 0;
           size < enough && chunks.end < end && chunks.size() < recorder->slice_;) {
        size += tables.chunks[chunks.end++].count;
      }
      recorder->sweep_slice(*recorder->on_thread_, tables, slice, *kind, thread);
    }
  }
};

NormRecorder::Findings::Findings(const OptimizerState& state)
    : of_chunks(state.device, "FuseStep::TensorNorms::partials",
                static_cast<std::size_t>(2 * state.tables.owned_chunks())),
      of_tensors(state.device, "FuseStep::TensorNorms::sums", state.list.tensors().size()) {}

Tables NormRecorder::Findings::within(Tables tables) const {
  tables.partials = span_of<double>(of_chunks);
  return tables;
}

NormRecorder::NormRecorder(const OptimizerState& state)
    : slice_(std::clamp(state.tables.owned_chunks(), std::int64_t{1}, most_in_slice(state.device))),
      chunk_bytes_(state.device.tuning().chunk_size * widest_arithmetic(state.list)),
      rooms_(state.device.walks_as_cpu() ? state.device.concurrency() : 1),
      copies_(
          state.device.allocate("FuseStep::TensorNorms::weights", rooms_ * slice_ * chunk_bytes_)),
      before_(state),
      after_(state) {
  if (state.device.walks_as_cpu()) on_thread_ = state.device.beside();
}

void NormRecorder::sweep(const Device& device, const Tables& tables, const Batch& batch,
                         const PassKind& kind) const {
  if (on_thread_) {
    const OnThreads kernel{this, tables, &batch, &kind};
    Launch launch = launch_of(kernel, batch.chunks.size(), &OnThreads::run);
    launch.chunks = tables.chunks.data + batch.chunks.begin;
    launch.most_threads = rooms_;
    return submit(device, launch);
  }
  Batch slice = batch;
  for (std::int64_t index = 0; index * slice_ < batch.chunks.size(); ++index) {
    slice.chunks = batch.chunks.slice(index, slice_);
    sweep_slice(device, tables, slice, kind, 0);
  }
}

void NormRecorder::sweep_slice(const Device& device, const Tables& tables, const Batch& slice,
                               const PassKind& kind, int room) const {
  const WeightCopies copies{copies_.get() + room * slice_ * chunk_bytes_, chunk_bytes_};
  launch_measure_before(device, before_.within(tables), slice.chunks, copies);
  kind.apply(device, tables, slice);
  launch_measure_after(device, after_.within(tables), slice.chunks, copies);
}

void NormRecorder::finish(const OptimizerState& state) const {
  for (const Findings* findings : {&before_, &after_}) {
    launch_sum_tensors(state.device, findings->within(state.tables.owned()),
                       state.tables.owned_chunks(), std::ssize(state.list.tensors()),
                       findings->of_tensors.data());
    add_over_ranks(state, span_of<SumPair>(findings->of_tensors));
  }
}

std::vector<TensorNorms> NormRecorder::read(const OptimizerState& state, Range tensors) const {
  const auto download = [&](const DeviceArray<SumPair>& sums) {
    std::vector<SumPair> part(static_cast<std::size_t>(tensors.size()));
    state.device.download(part.data(), sums.data() + tensors.begin,
                          tensors.size() * std::int64_t{sizeof(SumPair)});
    return part;
  };
  const double unscale = std::abs(state.read_control().call.unscale);
  const std::vector<SumPair> before = download(before_.of_tensors);
  const std::vector<SumPair> after = download(after_.of_tensors);
  std::vector<TensorNorms> norms;
  norms.reserve(before.size());
  for (std::size_t k = 0; k < before.size(); ++k) {
    norms.push_back({.tensor = state.list.tensors()[tensors.begin + k].name,
                     .gradient = std::sqrt(before[k].second.value()) * unscale,
                     .weight = std::sqrt(before[k].first.value()),
                     .update = std::sqrt(after[k].first.value()),
                     .lost_elements = std::llround(after[k].second.value())});
  }
  return norms;
}

}  // namespace fusestep::detail
