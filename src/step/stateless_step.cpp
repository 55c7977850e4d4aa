// SPDX-License-Identifier: Apache-2.0
#include "step/stateless_step.hpp"

#include "device/launch.hpp"
#include "kernels/kernels.hpp"
#include "step/passes.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace fusestep::detail {
namespace {

/// What the host sends, followed by the StatelessTensors.
struct StatelessHeader {
  Control control;
  GroupRecord group;
};

/// Work item i writes the records of tensor i and of chunk i, where those exist.
struct ExpandKernel {
  static constexpr const char* label = "FuseStep::multi_tensor::expand";
  const StatelessTensor* given;
  TensorRecord* tensors;
  BindingRecord* bindings;
  Progress* progress;
  Chunk* chunks;
  std::int32_t* members;
  std::int64_t tensor_count;
  std::int64_t chunk_count;
  std::int64_t chunk_size;
  std::int64_t steps_before;

  KOKKOS_FUNCTION void operator()(std::int64_t index) const {
    if (index < tensor_count) write_records(index);
    if (index < chunk_count) write_chunk(index);
  }

  KOKKOS_FUNCTION void write_records(std::int64_t index) const {
    const StatelessTensor& tensor = given[index];
    TensorRecord record;
    record.owned = {0, tensor.size};
    record.arrays[0] = tensor.moments[0];
    record.arrays[1] = tensor.moments[1];
    record.weight_type = tensor.weight_type;
    record.gradient_type = tensor.gradient_type;
    record.moment_type = tensor.moment_type;
    tensors[index] = record;
    bindings[index] = {.weight = tensor.weight, .gradient = tensor.gradient, .has_gradient = 1};
    progress[index] = {.steps = steps_before};
    members[index] = static_cast<std::int32_t>(index);
  }

  KOKKOS_FUNCTION void write_chunk(std::int64_t index) const {
    std::int64_t owner = 0;  // the last tensor that starts at or before the chunk
    for (std::int64_t past = tensor_count; past - owner > 1;) {
      const std::int64_t middle = (owner + past) / 2;
      (given[middle].first_chunk <= index ? owner : past) = middle;
    }
    const StatelessTensor& tensor = given[owner];
    const std::int64_t so_far = index - tensor.first_chunk + 1;
    const std::int64_t begin = (so_far - 1) * chunk_size;
    const std::int64_t end = Kokkos::min(tensor.size, begin + chunk_size);
    chunks[index] = {.begin = begin,
                     .work_end = tensor.work_before + end + so_far * chunk_overhead,
                     .tensor = static_cast<std::int32_t>(owner),
                     .count = static_cast<std::int32_t>(end - begin)};
  }
};

/// Takes `count` records from the front of `memory`.
template <class T>
T* take_records(std::byte*& memory, std::size_t count) {
  return reinterpret_cast<T*>(std::exchange(memory, memory + count * sizeof(T)));
}

}  // namespace

StatelessStep::StatelessStep(const Device& device, const GroupEntry& group,
                             std::vector<StatelessTensor> tensors)
    : device_(device),
      group_(group),
      form_(group.kind().form_for(group.rule.impl_settings(), {})),
      tensors_(std::move(tensors)) {
  const auto arithmetic_of = [](const StatelessTensor& tensor) {
    return arithmetic_type(tensor.weight_type);
  };
  std::ranges::stable_sort(tensors_, {}, arithmetic_of);
  std::int64_t work = 0;
  for (std::int64_t index = 0; StatelessTensor& tensor : tensors_) {
    if (batches_.empty() || batches_.back().arithmetic != arithmetic_of(tensor)) {
      batches_.push_back({.form = &form_,
                          .arithmetic = arithmetic_of(tensor),
                          .members = {.begin = index},
                          .chunks = {.begin = chunks_}});
    }
    const std::int64_t chunks = divide_up(tensor.size, device.tuning().chunk_size);
    tensor.work_before = work;
    tensor.first_chunk = static_cast<std::int32_t>(chunks_);
    work += tensor.size + chunks * chunk_overhead;
    chunks_ += chunks;
    batches_.back().members.end = ++index;
    batches_.back().chunks.end = chunks_;
  }
}

std::int64_t StatelessStep::bytes() const {
  constexpr std::size_t per_tensor = sizeof(StatelessTensor) + sizeof(TensorRecord) +
                                     sizeof(BindingRecord) + sizeof(Progress) +
                                     sizeof(std::int32_t);
  const auto step_bytes = static_cast<std::size_t>(form_.step_bytes);
  return static_cast<std::int64_t>(sizeof(StatelessHeader) +
                                   tensors_.size() * (per_tensor + step_bytes) +
                                   static_cast<std::size_t>(chunks_) * sizeof(Chunk));
}

void StatelessStep::enqueue(std::byte* memory, std::int64_t step, DeviceScalar noop_flag) const {
  const std::size_t count = tensors_.size();
  if (count == 0) return;
  const StatelessHeader header{.control = {.settings = step_settings_of({})},
                               .group = group_.record()};
  std::vector<std::byte> sent(sizeof(header) + count * sizeof(StatelessTensor));
  std::memcpy(sent.data(), &header, sizeof(header));
  std::memcpy(sent.data() + sizeof(header), tensors_.data(), count * sizeof(StatelessTensor));
  device_.store(memory, sent.data(), std::ssize(sent));

  auto* on_device = take_records<StatelessHeader>(memory, 1);
  const auto* given = take_records<StatelessTensor>(memory, count);
  const std::int64_t step_bytes = form_.step_bytes;
  auto* step_constants =
      take_records<std::byte>(memory, count * static_cast<std::size_t>(step_bytes));
  const ExpandKernel expand{
      .given = given,
      .tensors = take_records<TensorRecord>(memory, count),
      .bindings = take_records<BindingRecord>(memory, count),
      .progress = take_records<Progress>(memory, count),
      .chunks = take_records<Chunk>(memory, static_cast<std::size_t>(chunks_)),
      .members = take_records<std::int32_t>(memory, count),
      .tensor_count = std::ssize(tensors_),
      .chunk_count = chunks_,
      .chunk_size = device_.tuning().chunk_size,
      .steps_before = step - 1};
  launch_each(device_, std::max(expand.tensor_count, chunks_), expand);

  const Tables tables{.control = &on_device->control,
                      .groups = {&on_device->group, 1},
                      .tensors = {expand.tensors, expand.tensor_count},
                      .bindings = {expand.bindings, expand.tensor_count},
                      .progress = {expand.progress, expand.tensor_count},
                      .members = {expand.members, expand.tensor_count},
                      .chunks = {expand.chunks, chunks_},
                      .step_constants = {step_constants, expand.tensor_count * step_bytes},
                      .step_stride = step_bytes,
                      .all_are_regular = 1};
  launch_open_and_decide(device_, tables.control, {.overflow = noop_flag});
  for (const Batch& batch : batches_) {
    form_.prepare(device_, tables, batch);
    run_passes(device_, tables, batch);
  }
}

}  // namespace fusestep::detail
