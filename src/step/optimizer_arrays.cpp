// SPDX-License-Identifier: Apache-2.0
// Optimizer's state, by tensor name.

#include "formats/strided.hpp"
#include "kernels/kernels.hpp"
#include "search/search.hpp"
#include "state/replicas.hpp"
#include "state/sharing.hpp"
#include "state/state_access.hpp"
#include "step/engine.hpp"

#include <fusestep/optimizer.hpp>

#include <algorithm>
#include <array>
#include <functional>
#include <string_view>
#include <vector>

namespace fusestep {

using namespace detail;

namespace {

using HostBytes = std::vector<std::uint8_t>;

std::string name_of(State state) {
  constexpr std::array names{"first_moment", "second_moment", "max_second_moment", "master",
                             "average"};
  const auto index = static_cast<std::size_t>(state);
  return index < names.size() ? names[index] : "state " + std::to_string(index);
}

/// A checked request to copy one of a tensor's arrays to or from a View.
struct StateCopy {
  std::size_t tensor = 0;
  TensorArray array = TensorArray::master;
  ArrayRow row{};  ///< only its copy counts
  Layout layout{};
  Layout view_layout{};
  StridedArray array_in_view{};
  HostBytes values{};  ///< the whole array, in the tensor's order

  StateCopy(const OptimizerState& state, std::string_view call, std::string_view name,
            const std::string& array_name, const ViewRecord& view, bool writes_state) {
    const auto check = [&] {
      if (writes_state) state.check_between_steps(call);
      state.check_averages_are_out(call);
      tensor = state.list.find_tensor(name);
      const StateAccess access(state, tensor);
      const TensorEntry& entry = access.entry();
      const std::optional<TensorArray> found = access.find(array_name);
      if (!found && array_name == name_of(State::average)) {
        throw Error(entry.context() + "it has no average, expected a group with that option");
      }
      if (!found) {
        std::string kept;
        for (const ArrayRow& each : access.table().rows) {
          if (each.is_of_rule() && each.copy == 0)
            kept += (kept.empty() ? "; it keeps " : ", ") + each.name;
          if (each.copy > 0 && each.copy + 1 == each.copies) kept += " to " + each.name;
        }
        throw Error(entry.context() + "its rule, " +
                    std::string(state.list.group_of(entry).rule.name()) + ", keeps no " +
                    array_name + kept);
      }
      array = *found;
      if (const ArrayRow* named = access.table().find(array_name)) row = *named;
      const std::string what = entry.context() + "the array for its " + array_name;
      view_layout = layout_of(view, what);
      layout = entry.layout_of(access.extent_of(array));
      check_extents(view_layout, layout, what);
      check_type(view, access.type_of(array), what);
      if (!writes_state) check_writable(view, what);
      if (!writes_state) check_distinct(view, view_layout, what);
      check_reachable(device_for(view, state.device), view, what);
      array_in_view = {{view.data, view.type}, strides_of(view, view_layout)};
      values.resize(static_cast<std::size_t>(view_layout.size() * size_of(view.type)));
    };
    state.channel().agree(call, check, [&] { return "the " + array_name + " of " + quote(name); });
  }
};

HostBytes reordered(HostBytes values, const Layout& from, const Layout& to, DataType type) {
  if (to.is_ordered_as(from.strides())) return values;
  HostBytes result(values.size());
  PerAxis count{};
  std::ranges::copy(to.extents, count.begin());
  copy_strided(size_of(type), {reinterpret_cast<std::byte*>(result.data()), to.strides()},
               {reinterpret_cast<std::byte*>(values.data()), from.strides()}, count);
  return result;
}

bool has_negative(const HostBytes& values, DataType type) {
  const auto among = [&](const auto* first) {
    return std::ranges::any_of(std::span(first, values.size() / size_of(type)),
                               [](auto x) { return x < 0; });
  };
  return type == DataType::float64 ? among(reinterpret_cast<const double*>(values.data()))
                                   : among(reinterpret_cast<const float*>(values.data()));
}

/// Finds the tensor, and checks that all ranks give the same name and count. Collective.
std::size_t agree_on_tensor(const OptimizerState& state, std::string_view call,
                            std::string_view name, std::int64_t count) {
  std::size_t tensor = 0;
  const auto check = [&] {
    state.check_between_steps(call);
    state.check_averages_are_out(call);
    tensor = state.list.find_tensor(name);
    check_number(state.list.tensors()[tensor].context(), "the step count", count, limits::count);
  };
  state.channel().agree(
      call, check, [&] { return "the step count of " + quote(name) + " is " + to_text(count); });
  return tensor;
}

void store_step_count(const OptimizerState& state, std::size_t tensor, std::int64_t count) {
  store_on_device(state.device, &state.tables.progress.data()[tensor].steps, count);
}

}  // namespace

void Optimizer::read_state(std::string_view tensor, State state, const AnyView& destination) const {
  read_rule_state(tensor, name_of(state), destination);
}

void Optimizer::write_state(std::string_view tensor, State state, const AnyView& source) {
  write_rule_state(tensor, name_of(state), source);
}

void Optimizer::read_rule_state(std::string_view tensor, std::string_view array,
                                const AnyView& destination) const {
  const OptimizerState& state = impl_engine().state;
  const ViewRecord& view = destination.impl_record();
  StateCopy copy(state, "read_state", tensor, std::string(array), view, false);
  const StateAccess access = StateAccess(state, copy.tensor).at(copy.row);
  if (!access.is_moment(copy.array)) access.follow_weight();
  const Range owned = access.owned(copy.array);
  access.read(copy.array, owned, copy.values.data() + owned.begin * size_of(view.type));
  if (is_sharded(access.extent_of(copy.array)))
    gather_state(state, copy.tensor, view.type, copy.values);
  const HostBytes values =
      reordered(std::move(copy.values), copy.layout, copy.view_layout, view.type);
  const Device copier = device_for(view, state.device);
  ViewOwner(view).use(true);
  copy.array_in_view.upload(copier, {.end = copy.view_layout.size()}, values.data());
  copier.wait("FuseStep::Optimizer::read_state");
}

void Optimizer::write_rule_state(std::string_view tensor, std::string_view array,
                                 const AnyView& source) {
  const OptimizerState& state = impl_engine().state;
  const ViewRecord& view = source.impl_record();
  StateCopy copy(state, "write_state", tensor, std::string(array), view, true);
  const StateAccess access = StateAccess(state, copy.tensor).at(copy.row);
  ViewOwner(view).use(false);
  copy.array_in_view.download(device_for(view, state.device), {.end = copy.view_layout.size()},
                              copy.values.data());
  const HostBytes values =
      reordered(std::move(copy.values), copy.view_layout, copy.layout, view.type);
  if (access.is_moment(copy.array) &&
      !access.table().form->state[static_cast<std::size_t>(copy.array)].can_be_negative) {
    state.channel().agree([&] {
      if (!has_negative(values, view.type)) return;
      throw Error("write_state: " + access.entry().context() + "the " + std::string(array) +
                  " has a negative number, expected none");
    });
  }
  if (state.channel().size() > 1) {
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size());
    if (!replicas_agree(state, copy.tensor, access.extent_of(copy.array),
                        std::hash<std::string_view>()(bytes))) {
      state.channel().from_root([&]() -> std::string {
        throw Error("write_state: " + access.entry().context() + "the " + std::string(array) +
                    " differs between the ranks that hold it, expected the same values on all");
      });
    }
  }
  access.entry().weight_owner.use(copy.array == TensorArray::master);
  const Range range = copy.array == TensorArray::master ? Range{.end = copy.view_layout.size()}
                                                        : access.owned(copy.array);
  access.stop_following(copy.array);
  access.write(copy.array, range, values.data() + range.begin * size_of(view.type));
  if (state.search) state.search->start_again();
}

std::int64_t Optimizer::step_count(std::string_view tensor) const {
  const OptimizerState& state = impl_engine().state;
  return state.tables.progress.read(state.device, state.list.find_tensor(tensor)).steps;
}

void Optimizer::set_step_count(std::string_view tensor, std::int64_t count) {
  const OptimizerState& state = impl_engine().state;
  store_step_count(state, agree_on_tensor(state, "set_step_count", tensor, count), count);
}

void Optimizer::reset_state(std::string_view tensor) {
  const OptimizerState& state = impl_engine().state;
  const std::size_t index = agree_on_tensor(state, "reset_state", tensor, 0);
  const StateAccess access(state, index);
  for (const ArrayRow& row : access.table().rows) {
    if (row.is_of_rule()) access.at(row).zero(row.array);
  }
  access.follow_again();
  store_step_count(state, index, 0);
  if (state.search) state.search->start_again();
}

void Optimizer::refresh_masters() {
  const OptimizerState& state = impl_engine().state;
  state.check_between_steps("refresh_masters");
  state.check_averages_are_out("refresh_masters");
  wait_for_own_weights(state);
  state.list.use_views(Use::reads_weights);
  const Range chunks{.end = state.tables.owned_chunks()};
  launch_refresh_masters(state.device, state.tables.owned(), chunks);
}

void Optimizer::refresh_master(std::string_view tensor) {
  const OptimizerState& state = impl_engine().state;
  state.check_between_steps("refresh_master");
  state.check_averages_are_out("refresh_master");
  const StateAccess access(state, state.list.find_tensor(tensor));
  access.refresh_master();
}

}  // namespace fusestep
