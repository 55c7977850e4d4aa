// SPDX-License-Identifier: Apache-2.0
// The functions of fusestep.h.

#include "bindings/c/settings.hpp"
#include "bindings/placed_optimizer.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <limits>
#include <map>
#include <string>
#include <utility>
#include <vector>

using namespace fusestep;
using namespace fusestep::detail;

// NOLINTBEGIN(readability-identifier-naming): C's names
struct fusestep_group {
  Group group;
};

struct fusestep_optimizer {
  PlacedOptimizer optimizer;
  std::map<std::string, AnyView> attached{};
};
// NOLINTEND(readability-identifier-naming)

namespace {

// Of fixed size, as the failure to report may be a lack of memory.
thread_local std::array<char, 4096> last_error{};

fusestep_status fail(fusestep_status status, std::string_view text) {
  last_error[text.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

template <class Body>
fusestep_status guarded(const Body& body) noexcept {
  try {
    body();
    return FUSESTEP_OK;
  } catch (const Unsupported& error) {
    return fail(FUSESTEP_UNSUPPORTED, error.what());
  } catch (const Error& error) {
    return fail(FUSESTEP_ERROR, error.what());
  } catch (const std::exception& error) {
    return fail(FUSESTEP_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(FUSESTEP_INTERNAL_ERROR, "an exception of unknown type");
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(std::string(name) + " is null, expected one");
  return pointer;
}

std::vector<std::string> names_in(const char* const* tensors, std::size_t count) {
  std::vector<std::string> names;
  names.reserve(count);
  for (std::size_t index = 0; index < count; ++index) {
    names.emplace_back(given(given(tensors, "the list of tensors")[index], "a tensor's name"));
  }
  return names;
}

std::atomic<std::int64_t> live_optimizers = 0;

/// Runs `body(optimizer)`.
template <class Body>
fusestep_status guarded(fusestep_optimizer* handle, const Body& body) noexcept {
  return guarded([&] { given(handle, "the optimizer")->optimizer.call(body); });
}

/// Runs `body`. Other ranks may be waiting in the same call, so `announce` gets the text of any
/// error that they have not raised too.
template <class Body, class Announce>
void raising_on_all(const Body& body, const Announce& announce) {
  const std::int64_t before = failed_agreements();
  try {
    body();
  } catch (const std::exception& error) {
    if (failed_agreements() == before) guarded([&] { announce(error.what()); });
    throw;
  }
}

/// As `guarded`, for a collective call.
template <class Body>
fusestep_status collective(fusestep_optimizer* handle, const Body& body) noexcept {
  return guarded([&] {
    PlacedOptimizer& optimizer = given(handle, "the optimizer")->optimizer;
    raising_on_all([&] { optimizer.call(body); },
                   [&](const char* text) { optimizer.announce_error(text); });
  });
}

/// The Fortran module describes an array that is not contiguous by this rank.
constexpr int not_contiguous = -1;

AnyView view_of(const fusestep_array* array, const char* tensor, const char* role) {
  if (array == nullptr) return {};
  const auto refuse = [&](const std::string& fault) {
    throw Error("tensor \"" + std::string(tensor) + "\": " + role + " " + fault);
  };
  constexpr std::array types{DataType::float32,  DataType::float64, DataType::float16,
                             DataType::bfloat16, DataType::int32,   DataType::int64};
  if (array->rank == not_contiguous) refuse("is not a contiguous array in memory, expected one");
  if (array->rank < 0 || array->rank > FUSESTEP_MAX_RANK) {
    refuse("has rank " + std::to_string(array->rank) + ", expected 0 to " +
           std::to_string(FUSESTEP_MAX_RANK));
  }
  if (array->type < 0 || array->type >= std::ssize(types)) {
    refuse("has type " + std::to_string(array->type) + ", expected one such as FUSESTEP_FLOAT32");
  }
  if (std::ranges::count(array->reserved, 0) != std::ssize(array->reserved)) {
    refuse("has reserved fields that are set, expected zeros; give the struct an initialiser");
  }
  ViewRecord record = record_in(array->on_device);
  record.data = array->data;
  if (record.on_device) record.gpu = backend::gpu_holding(array->data).value_or(-1);
  record.type = types[array->type];
  record.rank = array->rank;
  constexpr std::int64_t most_elements = std::numeric_limits<std::int64_t>::max() / 16;
  std::int64_t stride = 1;
  for (int place = 0; place < array->rank; ++place) {
    const int axis = array->column_major ? place : array->rank - 1 - place;
    const std::int64_t extent = array->shape[axis];
    if (extent < 0 || extent > most_elements / stride) {
      refuse("has extent " + std::to_string(extent) + ", expected a size that memory can hold");
    }
    record.extents[axis] = extent;
    record.strides[axis] = stride;
    stride *= std::max<std::int64_t>(extent, 1);
  }
  return AnyView(std::move(record));
}

Target target_of(const CallerOptions& caller) {
  check_number("", "device_id", caller.device_id, {-1, 1 << 20, "-1 or the number of a GPU"});
  Target target{.on_device = caller.on_device};
  if (caller.device_id >= 0) target.gpu = static_cast<int>(caller.device_id);
  if (caller.stream != 0) target.stream = static_cast<backend::Stream>(caller.stream);
  return target;
}

PlacedOptimizer make_optimizer(const std::vector<Group>& groups,
                               const fusestep_options* given_options,
                               const fusestep_sharding* given_sharding) {
  CallerOptions caller = COptions::read(given_options);
  if (caller.clip_norm != 0) caller.options.clip_norm = caller.clip_norm;
  if (caller.scales_loss) caller.options.loss_scaling = caller.scaling;
  if (given_sharding == nullptr) return {target_of(caller), groups, caller.options};
#if FUSESTEP_HAS_MPI
  CallerSharding sharding = CSharding::read(given_sharding);
  sharding.comm = communicator_of(sharding.handle);
  check_number("sharding: ", "gpu_aware_mpi", sharding.mpi_takes_device_memory,
               {-1, 1, "-1, 0 or 1"});
  if (sharding.mpi_takes_device_memory >= 0) {
    sharding.gpu_aware_mpi = sharding.mpi_takes_device_memory == 1;
  }
  return {target_of(caller), groups, caller.options, sharding};
#else
  throw Unsupported("sharding", "MPI");
#endif
}

#if FUSESTEP_HAS_HDF5
Location location_of(const char* path, const CallerCheckpointOptions& options) {
  if (!options.folder) return given(path, "the path");
  return Folder{.path = given(path, "the path"), .keep = options.keep};
}
#endif

}  // namespace

const char* fusestep_last_error() { return last_error.data(); }
const char* fusestep_version() { return version(); }

fusestep_status fusestep_finalize() {
  return guarded([] {
    if (const std::int64_t live = live_optimizers; live > 0) {
      throw Error("fusestep_finalize: the number of live optimizers is " + std::to_string(live) +
                  ", expected 0; destroy them first");
    }
    finalise_kokkos();
  });
}

fusestep_status fusestep_fill_defaults(void* settings) {
  return guarded([&] { fill_defaults(given(settings, "the struct")); });
}

fusestep_status fusestep_group_create(fusestep_group** group, const char* name, const void* rule,
                                      const fusestep_group_options* options) {
  return guarded([&] {
    fusestep_group*& result = *given(group, "the place for the group");
    result = new fusestep_group{Group(given(name, "the group's name"),
                                      rule_from_c(given(rule, "the rule")),
                                      CGroupOptions::read(options).as_options())};
  });
}

fusestep_status fusestep_group_add(fusestep_group* group, const char* name,
                                   const fusestep_array* weight, const fusestep_array* gradient,
                                   const fusestep_tensor_options* options) {
  return guarded([&] {
    given(name, "the tensor's name");
    const AnyView weight_view = view_of(given(weight, "the weight"), name, "the weight");
    CallerTensorOptions caller = CTensorOptions::read(options);
    if (caller.piece_global_extent != 0) {
      std::vector<std::int64_t> shape{caller.piece_global_extent};
      for (int axis = 1; axis < weight->rank; ++axis) shape.push_back(weight->shape[axis]);
      caller.options.piece = Piece{.global_shape = shape, .offset = caller.piece_offset};
    }
    given(group, "the group")
        ->group.add(name, weight_view, view_of(gradient, name, "the gradient"), caller.options);
  });
}

void fusestep_group_destroy(fusestep_group* group) { delete group; }

fusestep_status fusestep_create(fusestep_optimizer** optimizer, fusestep_group* const* groups,
                                size_t group_count, const fusestep_options* options,
                                const fusestep_sharding* sharding) {
  const auto create = [&] {
    fusestep_optimizer*& result = *given(optimizer, "the place for the optimizer");
    std::vector<Group> list;
    list.reserve(group_count);
    for (std::size_t index = 0; index < group_count; ++index) {
      list.push_back(given(given(groups, "the list of groups")[index], "a group")->group);
    }
    result = new fusestep_optimizer{make_optimizer(list, options, sharding)};
    ++live_optimizers;
  };
  const auto announce = [&](const char* text) {
    if (sharding == nullptr || kind_in(sharding) != FUSESTEP_SHARDING) return;
    agree_without_optimizer(*mpi_channel_of(sharding->comm), "", text);
  };
  return guarded([&] { raising_on_all(create, announce); });
}

void fusestep_destroy(fusestep_optimizer* optimizer) {
  if (optimizer != nullptr) --live_optimizers;
  delete optimizer;
}

fusestep_status fusestep_step(fusestep_optimizer* optimizer, const fusestep_step_options* options) {
  return guarded([&] {
    PlacedOptimizer& placed = given(optimizer, "the optimizer")->optimizer;
    StepOptions settings;
    raising_on_all([&] { settings = CStepOptions::read(options); },
                   [&](const char* text) {
                     if (placed.step_is_collective(false)) placed.announce_error(text);
                   });
    placed.call(&Optimizer::step, settings);
  });
}

fusestep_status fusestep_zero_grad(fusestep_optimizer* optimizer) {
  return guarded(optimizer, [&](Optimizer& self) { self.zero_grad(); });
}

fusestep_status fusestep_wait(fusestep_optimizer* optimizer) {
  return guarded(optimizer, [](Optimizer& self) {
    self.wait_for_weights();
    self.impl_engine().state.device.wait("FuseStep::wait");
  });
}

fusestep_status fusestep_get_report(fusestep_optimizer* optimizer, fusestep_report* report) {
  return guarded(optimizer, [&](Optimizer& self) {
    CReport::write(self.report(), given(report, "the report"));
  });
}

fusestep_status fusestep_get_tensor_norms(fusestep_optimizer* optimizer, const char* tensor,
                                          fusestep_tensor_norms* norms) {
  return guarded(optimizer, [&](Optimizer& self) {
    const Engine& engine = self.impl_engine();
    const auto index = static_cast<std::int64_t>(
        engine.state.list.find_tensor(given(tensor, "the tensor's name")));
    const auto found = engine.updater.read_norms(engine.state, {.begin = index, .end = index + 1});
    if (found.empty()) {
      throw Error(
          "the latest step took no norms, expected one with tensor_norms that closed its window");
    }
    CTensorNorms::write(found.front(), given(norms, "the place for the norms"));
  });
}

fusestep_status fusestep_gradients_ready(fusestep_optimizer* optimizer, const char* const* tensors,
                                         size_t tensor_count) {
  return guarded(optimizer,
                 [&](Optimizer& self) { self.gradients_ready(names_in(tensors, tensor_count)); });
}

fusestep_status fusestep_wait_for_weights(fusestep_optimizer* optimizer, const char* const* tensors,
                                          size_t tensor_count) {
  return guarded(optimizer, [&](Optimizer& self) {
    if (tensors == nullptr) return self.wait_for_weights();
    self.wait_for_weights(names_in(tensors, tensor_count));
  });
}

fusestep_status fusestep_add_group(fusestep_optimizer* optimizer, const fusestep_group* group) {
  return collective(optimizer,
                    [&](Optimizer& self) { self.add_group(given(group, "the group")->group); });
}

fusestep_status fusestep_set_has_gradient(fusestep_optimizer* optimizer, const char* tensor,
                                          bool has_gradient) {
  return guarded(optimizer, [&](Optimizer& self) {
    self.set_has_gradient(given(tensor, "the tensor's name"), has_gradient);
  });
}

fusestep_status fusestep_rebind(fusestep_optimizer* optimizer, const char* tensor,
                                const fusestep_array* weight, const fusestep_array* gradient) {
  return guarded(optimizer, [&](Optimizer& self) {
    given(tensor, "the tensor's name");
    self.rebind(tensor, view_of(weight, tensor, "the weight"),
                view_of(gradient, tensor, "the gradient"));
  });
}

fusestep_status fusestep_set_rule(fusestep_optimizer* optimizer, const char* group,
                                  const void* rule) {
  return collective(optimizer, [&](Optimizer& self) {
    self.set_rule(given(group, "the group's name"), rule_from_c(given(rule, "the rule")));
  });
}

fusestep_status fusestep_set_learning_rate(fusestep_optimizer* optimizer, const char* group,
                                           double lr) {
  return collective(optimizer, [&](Optimizer& self) {
    self.set_learning_rate(given(group, "the group's name"), lr);
  });
}

fusestep_status fusestep_set_clip_norm(fusestep_optimizer* optimizer, double clip_norm) {
  return collective(optimizer, [&](Optimizer& self) { self.set_clip_norm(clip_norm); });
}

fusestep_status fusestep_set_loss_scale(fusestep_optimizer* optimizer, double scale) {
  return collective(optimizer, [&](Optimizer& self) { self.set_loss_scale(scale); });
}

fusestep_status fusestep_read_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                    const fusestep_array* destination) {
  return collective(optimizer, [&](Optimizer& self) {
    given(tensor, "the tensor's name");
    self.read_state(tensor, enumerator_from<State>(state, "state"),
                    view_of(destination, tensor, "the destination"));
  });
}

fusestep_status fusestep_write_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                     const fusestep_array* source) {
  return collective(optimizer, [&](Optimizer& self) {
    given(tensor, "the tensor's name");
    self.write_state(tensor, enumerator_from<State>(state, "state"),
                     view_of(source, tensor, "the source"));
  });
}

fusestep_status fusestep_refresh_masters(fusestep_optimizer* optimizer) {
  return guarded(optimizer, [&](Optimizer& self) { self.refresh_masters(); });
}

fusestep_status fusestep_swap_averages(fusestep_optimizer* optimizer) {
  return collective(optimizer, [](Optimizer& self) { self.swap_averages(); });
}

fusestep_status fusestep_attach(fusestep_optimizer* optimizer, const char* name,
                                const fusestep_array* array) {
  return guarded([&] {
    auto& attached = given(optimizer, "the optimizer")->attached;
    given(name, "the array's name");
    if (array == nullptr) {
      attached.erase(name);
    } else {
      attached.insert_or_assign(name, view_of(array, name, "the array"));
    }
  });
}

#if FUSESTEP_HAS_HDF5
fusestep_status fusestep_save(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options) {
  return collective(optimizer, [&](Optimizer& self) {
    save(self, location_of(path, CCheckpointOptions::read(options)),
         {.views = optimizer->attached});
  });
}

fusestep_status fusestep_load(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options,
                              fusestep_load_result* result) {
  return collective(optimizer, [&](Optimizer& self) {
    CallerCheckpointOptions caller = CCheckpointOptions::read(options);
    if (caller.restore != Restore::weights) caller.views = optimizer->attached;
    if (result != nullptr) CLoadResult::write_defaults(result);  // refuses a bad struct in time
    const LoadResult loaded = load(self, location_of(path, caller), caller);
    if (result != nullptr) CLoadResult::write(loaded, result);
  });
}
#else
fusestep_status fusestep_save(fusestep_optimizer*, const char*,
                              const fusestep_checkpoint_options*) {
  return guarded([] { throw Unsupported("fusestep_save", "HDF5"); });
}

fusestep_status fusestep_load(fusestep_optimizer*, const char*, const fusestep_checkpoint_options*,
                              fusestep_load_result*) {
  return guarded([] { throw Unsupported("fusestep_load", "HDF5"); });
}
#endif
