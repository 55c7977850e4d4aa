// SPDX-License-Identifier: Apache-2.0
// Optimizer::snapshot and Optimizer::restore. They copy the state as it is stored, and so serve any
// rule and format.

#include "device/region.hpp"
#include "search/search.hpp"
#include "state/replicas.hpp"
#include "state/sharing.hpp"
#include "step/engine.hpp"
#include "step/guards.hpp"

#include <fusestep/optimizer.hpp>

#include <memory>
#include <utility>
#include <vector>

namespace fusestep {
namespace detail {

struct SnapshotData {
  /// The arrays of one StateBuffers. The last two count only in an open window.
  struct Arrays {
    Buffer state{}, window{}, reduced{};
  };

  std::weak_ptr<const void> optimizer{};
  std::int64_t number = 0;  ///< among that optimizer's snapshots; the same on all ranks
  std::size_t groups = 0;
  WeightCopy weights{};
  std::vector<Arrays> arrays{};
  std::vector<Progress> progress{};
  Control control{};
  Window window{};
  SearchNumbers search{};
  double window_loss = 0;
  std::vector<Buffer> search_arrays{};

  [[nodiscard]] bool is_of(const Engine& engine) const {
    return optimizer.lock() == engine.snapshots;
  }
};

namespace {

void check_can_copy(const OptimizerState& state, std::string_view call) {
  state.check_between_steps(call);
  state.exchange->check_is_sound(call);
  state.check_averages_are_out(call);
  state.device.wait("FuseStep::Optimizer::snapshot");
  state.check_replays();
}

/// Calls `visit(live, copy, bytes)` for each array that a snapshot with these counters holds.
template <class Data, class Visit>
void for_each_array(const OptimizerState& state, const Counters& counters, Data& data,
                    const Visit& visit) {
  for (std::size_t index = 0; const StateBuffers& buffers : state.buffers) {
    auto& copies = data.arrays[index++];
    if (buffers.state) visit(buffers.state, copies.state, buffers.state_bytes);
    if (counters.window_calls == 0) continue;
    if (buffers.window) visit(buffers.window, copies.window, buffers.window_bytes());
    if (buffers.reduced) visit(buffers.reduced, copies.reduced, buffers.reduced_bytes());
  }
}

std::int64_t bytes_of(const SearchArray& array) {
  return array.owned.size() * std::int64_t{sizeof(double)};
}

std::vector<SearchArray> search_arrays_of(const OptimizerState& state) {
  return state.search ? state.search->arrays() : std::vector<SearchArray>();
}

void take_search(const OptimizerState& state, SnapshotData& data) {
  if (!state.search) return;
  data.search = state.search->numbers;
  data.window_loss = state.search->window_loss;
  for (auto copy = data.search_arrays.begin(); const SearchArray& array : state.search->arrays()) {
    const auto transfer = array.is_divided ? &Device::copy : &Device::upload;
    (state.device.*transfer)(copy++->get(), array.data, bytes_of(array));
  }
}

void put_search_back(const OptimizerState& state, const SnapshotData& data) {
  if (!state.search) return;
  state.search->numbers = data.search;
  state.search->window_loss = data.window_loss;
  for (auto copy = data.search_arrays.begin(); const SearchArray& array : state.search->arrays()) {
    const auto transfer = array.is_divided ? &Device::copy : &Device::download;
    (state.device.*transfer)(array.data, copy++->get(), bytes_of(array));
  }
}

std::unique_ptr<SnapshotData> make_room(const Engine& engine) {
  const OptimizerState& state = engine.state;
  auto data = std::make_unique<SnapshotData>(
      SnapshotData{.optimizer = engine.snapshots,
                   .groups = state.list.groups().size(),
                   .weights = {state, false, [](const TensorEntry&) { return true; }},
                   .arrays = std::vector<SnapshotData::Arrays>(state.buffers.size())});
  for (const SearchArray& array : search_arrays_of(state))
    data->search_arrays.push_back(
        state.device.allocate("FuseStep::Snapshot::search", bytes_of(array)));
  return data;
}

}  // namespace
}  // namespace detail

using namespace detail;

Snapshot::Snapshot() = default;
Snapshot::Snapshot(Snapshot&&) noexcept = default;
Snapshot& Snapshot::operator=(Snapshot&&) noexcept = default;
Snapshot::~Snapshot() = default;

Snapshot Optimizer::snapshot() {
  Snapshot fresh;
  snapshot(fresh);
  return fresh;
}

void Optimizer::snapshot(Snapshot& overwritten) {
  FUSESTEP_REGION("snapshot");
  Engine& engine = impl_engine();
  OptimizerState& state = engine.state;
  std::unique_ptr<SnapshotData> fresh;
  Control control;
  const auto prepare = [&] {
    state.check_undamaged("snapshot");
    check_can_copy(state, "snapshot");
    control = state.read_control();
    const SnapshotData* old = overwritten.data_.get();
    if (old == nullptr || !old->is_of(engine) || old->groups != state.list.groups().size())
      fresh = make_room(engine);
    for_each_array(state, control.counters, fresh ? *fresh : *overwritten.data_,
                   [&](const Buffer& /*live*/, Buffer& copy, std::int64_t bytes) {
                     if (!copy) copy = state.device.allocate("FuseStep::Snapshot::arrays", bytes);
                   });
  };
  state.channel().agree("snapshot", prepare, [&] {
    return "the number of calls in the window is " + to_text(control.counters.window_calls);
  });
  compare_replicas(state, "snapshot");
  settle_jobs(state);

  if (fresh) overwritten.data_ = std::move(fresh);
  SnapshotData& data = *overwritten.data_;
  data.number = ++*engine.snapshots;
  data.control = control;
  data.window = state.window;
  data.progress = state.tables.progress.read(state.device);
  state.list.use_views(Use::reads_weights);
  data.weights.take(state);
  take_search(state, data);
  for_each_array(state, control.counters, data,
                 [&](const Buffer& live, const Buffer& copy, std::int64_t bytes) {
                   state.device.copy(copy.get(), live.get(), bytes);
                 });
  state.device.wait("FuseStep::Optimizer::snapshot");
}

void Optimizer::restore(const Snapshot& snapshot) {
  FUSESTEP_REGION("restore");
  Engine& engine = impl_engine();
  OptimizerState& state = engine.state;
  const SnapshotData* data = snapshot.data_.get();
  const auto check = [&] {
    check_can_copy(state, "restore");
    if (data == nullptr) throw Error("restore: the snapshot is empty, expected one that was taken");
    if (!data->is_of(engine)) {
      throw Error(
          "restore: the snapshot is of another optimizer, expected one of this one; use save and "
          "load to move state between them");
    }
    if (data->groups != state.list.groups().size()) {
      throw Error(
          "restore: a group was added after the snapshot was taken, expected a later snapshot");
    }
  };
  state.channel().agree("restore", check,
                        [&] { return "the snapshot's number is " + to_text(data->number); });
  settle_jobs(state);

  Control control = state.read_control();
  control.counters = data->control.counters;
  control.call = data->control.call;
  control.call.takes_tensor_norms = false;  // those are not kept
  control.next = data->control.next;
  state.tables.control.write(state.device, 0, std::span(&control, 1));
  state.tables.progress.write(state.device, 0, data->progress);
  const bool has_window = state.window.exists;
  state.window = data->window;
  state.window.exists = has_window;
  for_each_array(state, control.counters, *data,
                 [&](const Buffer& live, const Buffer& copy, std::int64_t bytes) {
                   state.device.copy(live.get(), copy.get(), bytes);
                 });
  state.list.use_views(Use::writes_weights);
  data->weights.put_back(state);
  put_search_back(state, *data);
  share_weights(state);
  state.device.wait("FuseStep::Optimizer::restore");
  forget_alarms(state);
  state.is_damaged = false;
}

}  // namespace fusestep
