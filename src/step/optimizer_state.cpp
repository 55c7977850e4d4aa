// SPDX-License-Identifier: Apache-2.0
// Optimizer's state, by tensor name.

#include "step/engine.hpp"
#include "step/state_access.hpp"
#include "storage/strided.hpp"

#include <fusestep/optimizer.hpp>

#include <algorithm>
#include <array>
#include <vector>

namespace fusestep {

using namespace detail;

namespace {

using HostBytes = std::vector<std::uint8_t>;

std::string name_of(State state) {
  constexpr std::array names{"first_moment", "second_moment", "max_second_moment", "master"};
  const auto index = static_cast<std::size_t>(state);
  return index < names.size() ? names[index] : "state " + std::to_string(index);
}

/// A checked request to copy one of a tensor's arrays to or from a View.
struct StateCopy {
  std::size_t tensor = 0;
  Shape view_shape{};
  HostBytes values{};  ///< the whole array, in the tensor's order

  StateCopy(const Engine& engine, std::string_view call, std::string_view name, State state,
            const ViewRecord& view, bool writes_state) {
    const auto check = [&] {
      if (writes_state) engine.check_between_steps(call);
      tensor = engine.catalog().find_tensor(name);
      const StateAccess access(engine, tensor);
      const TensorEntry& entry = access.entry();
      if (state > State::master ||
          (state != State::master && !access.keeps(static_cast<Array>(state)))) {
        throw Error(entry.context() + "its rule, " +
                    std::string(engine.catalog().group_of(entry).rule.name()) + ", keeps no " +
                    name_of(state));
      }
      const std::string what = entry.context() + "the View for its " + name_of(state);
      view_shape = shape_of(view, what);
      check_extents(view_shape, entry.shape, what);
      check_type(view, arithmetic_type(entry.weight_type), what);
      if (!writes_state) check_writable(view, what);
      check_reachable(device_for(view, engine.device()), view, what);
      values.resize(static_cast<std::size_t>(view_shape.size() * size_of(view.type)));
    };
    engine.agree(call, check, [&] { return "the " + name_of(state) + " of " + quote(name); });
  }
};

HostBytes reordered(HostBytes values, const Shape& from, const Shape& to, DataType type) {
  if (to.is_ordered_as(from.strides())) return values;
  HostBytes result(values.size());
  PerAxis count{};
  std::ranges::copy(to.extents, count.begin());
  copy_strided(size_of(type), {reinterpret_cast<std::byte*>(result.data()), to.strides()},
               {reinterpret_cast<std::byte*>(values.data()), from.strides()}, count);
  return result;
}

/// Finds the tensor on all ranks at once.
std::size_t agree_on_tensor(const Engine& engine, std::string_view call, std::string_view name,
                            std::int64_t count) {
  std::size_t tensor = 0;
  const auto check = [&] {
    engine.check_between_steps(call);
    tensor = engine.catalog().find_tensor(name);
    check_number(engine.catalog().tensors()[tensor].context(), "the step count", count,
                 limits::count);
  };
  engine.agree(call, check,
               [&] { return "the step count of " + quote(name) + " is " + to_text(count); });
  return tensor;
}

void store_step_count(const Engine& engine, std::size_t tensor, std::int64_t count) {
  store_on_device(engine.device(), &engine.tables().progress.data()[tensor].steps, count);
}

}  // namespace

void Optimizer::read_state(std::string_view tensor, State state, const AnyView& destination) const {
  const Engine& engine = impl_engine();
  const ViewRecord& view = destination.impl_record();
  StateCopy copy(engine, "read_state", tensor, state, view, false);
  const StateAccess access(engine, copy.tensor);
  access.read(static_cast<Array>(state), access.owned(),
              copy.values.data() + access.owned().begin * size_of(view.type));
  // What a rank does not own is zero, and replicas are equal, so merging bits gathers the whole.
  if (engine.exchange() != nullptr && !access.entry().piece) {
    engine.exchange()->merge_bits(copy.values);
  }
  const HostBytes values =
      reordered(std::move(copy.values), access.entry().shape, copy.view_shape, view.type);
  const Device copier = device_for(view, engine.device());
  copier.upload(view.data, values.data(), std::ssize(values));
  copier.wait("FuseStep::Optimizer::read_state");
}

void Optimizer::write_state(std::string_view tensor, State state, const AnyView& source) {
  const Engine& engine = impl_engine();
  const ViewRecord& view = source.impl_record();
  StateCopy copy(engine, "write_state", tensor, state, view, true);
  const StateAccess access(engine, copy.tensor);
  device_for(view, engine.device())
      .download(copy.values.data(), view.data, std::ssize(copy.values));
  const HostBytes values =
      reordered(std::move(copy.values), copy.view_shape, access.entry().shape, view.type);
  const Range range =
      state == State::master ? Range{.end = copy.view_shape.size()} : access.owned();
  access.write(static_cast<Array>(state), range, values.data() + range.begin * size_of(view.type));
}

std::int64_t Optimizer::step_count(std::string_view tensor) const {
  const Engine& engine = impl_engine();
  return engine.tables().progress.read(engine.device(), engine.catalog().find_tensor(tensor)).steps;
}

void Optimizer::set_step_count(std::string_view tensor, std::int64_t count) {
  const Engine& engine = impl_engine();
  store_step_count(engine, agree_on_tensor(engine, "set_step_count", tensor, count), count);
}

void Optimizer::reset_state(std::string_view tensor) {
  const Engine& engine = impl_engine();
  const std::size_t index = agree_on_tensor(engine, "reset_state", tensor, 0);
  StateAccess(engine, index).zero_moments();
  store_step_count(engine, index, 0);
}

void Optimizer::refresh_masters() {
  const Engine& engine = impl_engine();
  engine.check_between_steps("refresh_masters");
  launch_refresh_masters(engine.device(), engine.tables().owned(),
                         {.end = engine.tables().owned_chunks()});
}

void Optimizer::refresh_master(std::string_view tensor) {
  const Engine& engine = impl_engine();
  engine.check_between_steps("refresh_master");
  StateAccess(engine, engine.catalog().find_tensor(tensor)).refresh_master();
}

}  // namespace fusestep
