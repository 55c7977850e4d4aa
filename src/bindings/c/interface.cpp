// SPDX-License-Identifier: Apache-2.0
// The functions of fusestep.h that make and destroy its handles, and its errors.

#include "bindings/c/arrays.hpp"
#include "bindings/c/calls.hpp"
#include "bindings/c/settings.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

using namespace fusestep;
using namespace fusestep::detail;

namespace {

// The buffer has a fixed size, because the failure to report may be a lack of memory.
thread_local std::array<char, 4096> last_error{};

Target target_of(const fusestep_options& caller) {
  check_number("", "device_id", caller.device_id, {-1, 1 << 20, "-1 or the number of a GPU"});
  Target target{.on_device = caller.on_device};
  if (caller.device_id >= 0) target.gpu = static_cast<int>(caller.device_id);
  if (caller.stream != 0) target.stream = static_cast<backend::Stream>(caller.stream);
  return target;
}

PlacedOptimizer make_optimizer(const std::vector<Group>& groups,
                               const fusestep_options* given_options,
                               const fusestep_sharding* given_sharding) {
  const Target target = target_of(checked(given_options));
  const auto options = from_c<Options>(given_options);
  if (given_sharding == nullptr) return {target, groups, options};
#if FUSESTEP_HAS_MPI
  auto sharding = from_c<Sharding>(given_sharding);
  sharding.comm = communicator_of(given_sharding->comm);
  return {target, groups, options, sharding};
#else
  throw Unsupported("sharding", "MPI");
#endif
}

std::optional<Piece> piece_of(const fusestep_tensor_options& caller, const fusestep_array& weight,
                              const std::string& context) {
  if (caller.piece_axes != 0) {
    check_number(context, "piece_axes", caller.piece_axes, {1, max_rank, "0 to 8"});
    if (caller.piece_global_extent != 0) {
      throw Error(context + "piece_axes and piece_global_extent are both set, expected one");
    }
    const auto axes = [&](const auto& all) {
      return std::vector<std::int64_t>(all, all + caller.piece_axes);
    };
    return Piece{axes(caller.piece_global_shape), caller.piece_offset, axes(caller.piece_offsets)};
  }
  if (caller.piece_global_shape[0] != 0) {
    throw Error(context + "piece_global_shape is set, expected piece_axes with it");
  }
  if (caller.piece_global_extent == 0) return std::nullopt;
  std::vector<std::int64_t> shape{caller.piece_global_extent};
  for (int axis = 1; axis < weight.rank; ++axis) shape.push_back(weight.shape[axis]);
  return Piece{.global_shape = shape, .offset = caller.piece_offset};
}

}  // namespace

fusestep_status detail::fail(fusestep_status status, std::string_view text) {
  last_error[text.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

const char* fusestep_last_error() { return last_error.data(); }
const char* fusestep_version() { return version(); }

const char* fusestep_build_info() {
  const char* text = version();  // if there is no memory for more
  guarded([&] { text = build_info(); });
  return text;
}

fusestep_status fusestep_finalize() {
  return guarded([] {
    if (const std::size_t live = all_optimizers().size() + all_snapshots().size(); live > 0) {
      throw Error("fusestep_finalize: the number of live optimizers and snapshots is " +
                  std::to_string(live) + ", expected 0; destroy them first");
    }
    finalise_kokkos();
  });
}

fusestep_status fusestep_group_create(fusestep_group** group, const char* name, const void* rule,
                                      const fusestep_group_options* options) {
  return guarded([&] {
    fusestep_group*& result = *given(group, "the place for the group");
    result = all_groups().add(std::make_unique<CallersGroup>(
        CallersGroup{Group(given(name, "the group's name"), rule_from_c(given(rule, "the rule")),
                           from_c<GroupOptions>(options))}));
  });
}

fusestep_status fusestep_group_add(fusestep_group* group, const char* name,
                                   const fusestep_array* weight, const fusestep_array* gradient,
                                   const fusestep_tensor_options* options) {
  return guarded([&] {
    given(name, "the tensor's name");
    const AnyView weight_view = view_of(given(weight, "the weight"), name, "the weight");
    const fusestep_tensor_options caller = checked(options);
    auto settings = from_c<TensorOptions>(options);
    settings.piece = piece_of(caller, *weight, "tensor " + quote(name) + ": ");
    const auto cells = [&](const fusestep_array* array, const char* role) {
      return view_of_cells(array, *weight, settings.piece.has_value(),
                           "tensor " + quote(name) + ": the " + role);
    };
    settings.lower_bound = cells(caller.lower_bound, "lower_bound");
    settings.upper_bound = cells(caller.upper_bound, "upper_bound");
    settings.step_factor = cells(caller.step_factor, "step_factor");
    CallersGroup& own = all_groups().at(group);
    own.group.add(name, weight_view, view_of(gradient, name, "the gradient"), settings);
    note_arrays(own.arrays, own.group.impl_description().tensors.back());
  });
}

void fusestep_group_destroy(fusestep_group* group) { all_groups().destroy(group); }

fusestep_status fusestep_create(fusestep_optimizer** optimizer, fusestep_group* const* groups,
                                size_t group_count, const fusestep_options* options,
                                const fusestep_sharding* sharding) {
  const auto create = [&] {
    fusestep_optimizer*& result = *given(optimizer, "the place for the optimizer");
    std::vector<Group> list;
    NamedArrays arrays;
    for (std::size_t index = 0; index < group_count; ++index) {
      const CallersGroup& group = all_groups().at(given(groups, "the list of groups")[index]);
      refuse_freed(group.arrays);
      list.push_back(group.group);
      arrays.insert(arrays.end(), group.arrays.begin(), group.arrays.end());
    }
    // NOLINTBEGIN(modernize-make-unique): the optimizer cannot be moved
    result = all_optimizers().add(std::unique_ptr<CallersOptimizer>(
        new CallersOptimizer{make_optimizer(list, options, sharding), std::move(arrays)}));
    // NOLINTEND(modernize-make-unique)
  };
  const auto announce = [&](const char* text) {
    if (sharding == nullptr || kind_in(sharding) != fusestep_default_sharding().impl_kind) return;
    agree_without_optimizer(*mpi_channel_of(sharding->comm), "", text);
  };
  return guarded([&] { raising_on_all(create, announce); });
}

void fusestep_destroy(fusestep_optimizer* optimizer) { all_optimizers().destroy(optimizer); }

fusestep_status fusestep_take_snapshot(fusestep_optimizer* optimizer,
                                       fusestep_snapshot** snapshot) {
  return collective(optimizer, [&](Optimizer& self) {
    fusestep_snapshot*& handle = *given(snapshot, "the place for the snapshot");
    if (handle != nullptr) return self.snapshot(*all_snapshots().at(handle));
    auto fresh = std::make_unique<CallersSnapshot>();
    self.snapshot(**fresh);
    handle = all_snapshots().add(std::move(fresh));
  });
}

fusestep_status fusestep_restore(fusestep_optimizer* optimizer, const fusestep_snapshot* snapshot) {
  return collective(optimizer,
                    [&](Optimizer& self) { self.restore(*all_snapshots().at(snapshot)); });
}

void fusestep_snapshot_destroy(fusestep_snapshot* snapshot) { all_snapshots().destroy(snapshot); }
