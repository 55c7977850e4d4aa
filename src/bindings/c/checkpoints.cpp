// SPDX-License-Identifier: Apache-2.0
// The checkpoints of fusestep.h.

#include "bindings/c/arrays.hpp"
#include "bindings/c/calls.hpp"
#include "bindings/c/settings.hpp"
#include "checkpoint/value_kind.hpp"

#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

using namespace fusestep;
using namespace fusestep::detail;

namespace {

const char* const only_name = "optimizer";

#if FUSESTEP_HAS_HDF5
Location location_of(const char* path, const fusestep_checkpoint_options& options) {
  if (!options.folder) return given(path, "the path");
  auto folder = from_c<Folder>(&options);
  folder.path = given(path, "the path");
  return folder;
}

/// Runs `body(first, all)`, a collective call on the optimizers of one file.
template <class Body>
fusestep_status with_optimizers(fusestep_optimizer* const* handles, const char* const* names,
                                std::size_t count, const Body& body) {
  if (count == 0 || handles == nullptr)
    return fail(FUSESTEP_ERROR, "the list of optimizers is empty, expected one");
  return collective(handles[0], [&](Optimizer& /*first*/) {
    std::vector<Optimizers::Named> list;
    for (const std::string& name : names_in(names, count)) {
      PlacedOptimizer& placed = all_optimizers().at(handles[list.size()]).optimizer;
      list.push_back({name, *placed.call([](Optimizer& each) { return &each; })});
    }
    CallersOptimizer& first = all_optimizers().at(handles[0]);
    NamedArrays attached;
    for (const auto& [name, view] : first.attached)
      note_array(attached, view, "the attached array " + quote(name));
    refuse_freed(attached);
    refuse_freed(first.unused);
    first.saver.wait();
    body(first, Optimizers(std::move(list)));
  });
}

void keep_texts(CallersOptimizer& handle, std::string_view name, const LoadResult& result) {
  handle.texts.clear();
  if (result.loaded) handle.texts[FUSESTEP_TEXT_PATH] = {result.path};
  const auto keep = [&](int list, const std::vector<LoadResult::Tensor>& tensors) {
    for (const LoadResult::Tensor& tensor : tensors) {
      if (tensor.optimizer == name) handle.texts[list].push_back(tensor.name);
    }
  };
  keep(FUSESTEP_TEXT_MISSING, result.missing);
  keep(FUSESTEP_TEXT_EXTRA, result.extra);
  keep(FUSESTEP_TEXT_ENCODED_AGAIN, result.encoded_again);
  handle.texts[FUSESTEP_TEXT_REPLACED_SETTING] = result.replaced_settings;
  handle.texts[FUSESTEP_TEXT_FROM_FIRST_RANK] = result.from_first_rank;
  for (const auto& [path, reason] : result.passed_over) {
    handle.texts[FUSESTEP_TEXT_PASSED_OVER_PATH].push_back(path);
    handle.texts[FUSESTEP_TEXT_PASSED_OVER_REASON].push_back(reason);
  }
}

template <class T, class Given>
fusestep_status set_value(fusestep_optimizer* optimizer, const char* name, Given value) {
  return guarded([&] {
    if constexpr (std::is_pointer_v<Given>) given(value, "the string");
    all_optimizers().at(optimizer).values.insert_or_assign(given(name, "the value's name"),
                                                           T(value));
  });
}

template <class T, class Result>
fusestep_status get_value(fusestep_optimizer* optimizer, const char* name, Result* result) {
  return guarded([&] {
    const auto& values = all_optimizers().at(optimizer).values;
    const auto found = values.find(given(name, "the value's name"));
    if (found == values.end()) throw Error("no value " + quote(name) + " was set or loaded");
    const T* value = std::get_if<T>(&found->second);
    if (value == nullptr) {
      throw Error("value " + quote(name) + " is " + kind_text(found->second) + ", expected " +
                  kind_text(T{}));
    }
    if constexpr (std::is_pointer_v<Result>) {
      *given(result, "the place for the value") = value->c_str();
    } else {
      *given(result, "the place for the value") = *value;
    }
  });
}
#else
fusestep_status unsupported() {
  return guarded([] { throw Unsupported("a checkpoint", "HDF5"); });
}

template <class T>
fusestep_status set_value(const auto&... /*arguments*/) {
  return unsupported();
}
template <class T>
fusestep_status get_value(const auto&... /*arguments*/) {
  return unsupported();
}
#endif

}  // namespace

fusestep_status fusestep_attach(fusestep_optimizer* optimizer, const char* name,
                                const fusestep_array* array) {
  return guarded([&] {
    auto& attached = all_optimizers().at(optimizer).attached;
    given(name, "the array's name");
    if (array == nullptr) {
      attached.erase(name);
    } else {
      attached.insert_or_assign(name, view_of(array, name, "the array"));
    }
  });
}

fusestep_status fusestep_set_per_rank(fusestep_optimizer* optimizer, const char* name,
                                      bool is_per_rank) {
  return guarded([&] {
    auto& names = all_optimizers().at(optimizer).per_rank;
    names.erase(given(name, "the entry's name"));
    if (is_per_rank) names.insert(name);
  });
}

fusestep_status fusestep_set_piece(fusestep_optimizer* optimizer, const char* name, size_t axes,
                                   const int64_t* global_shape, const int64_t* offsets) {
  return guarded([&] {
    auto& pieces = all_optimizers().at(optimizer).pieces;
    given(name, "the array's name");
    if (axes > FUSESTEP_MAX_RANK) {
      throw Error("the piece has " + std::to_string(axes) +
                  " axes, expected at most FUSESTEP_MAX_RANK");
    }
    if (axes == 0) {
      pieces.erase(name);
      return;
    }
    given(global_shape, "the global shape");
    if (offsets == nullptr) throw Error("the piece lacks offsets, expected one for each axis");
    pieces[name] = {.global_shape = {global_shape, global_shape + axes},
                    .offsets = {offsets, offsets + axes}};
  });
}

fusestep_status fusestep_set_hint(fusestep_optimizer* optimizer, const char* key,
                                  const char* value) {
  return guarded([&] {
    auto& hints = all_optimizers().at(optimizer).hints;
    hints.erase(given(key, "the hint's key"));
    if (value != nullptr) hints[key] = value;
  });
}

fusestep_status fusestep_set_integer(fusestep_optimizer* optimizer, const char* name,
                                     int64_t value) {
  return set_value<std::int64_t>(optimizer, name, value);
}

fusestep_status fusestep_set_real(fusestep_optimizer* optimizer, const char* name, double value) {
  return set_value<double>(optimizer, name, value);
}

fusestep_status fusestep_set_string(fusestep_optimizer* optimizer, const char* name,
                                    const char* value) {
  return set_value<std::string>(optimizer, name, value);
}

fusestep_status fusestep_get_integer(fusestep_optimizer* optimizer, const char* name,
                                     int64_t* value) {
  return get_value<std::int64_t>(optimizer, name, value);
}

fusestep_status fusestep_get_real(fusestep_optimizer* optimizer, const char* name, double* value) {
  return get_value<double>(optimizer, name, value);
}

fusestep_status fusestep_get_string(fusestep_optimizer* optimizer, const char* name,
                                    const char** value) {
  return get_value<std::string>(optimizer, name, value);
}

fusestep_status fusestep_save(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options) {
  return fusestep_save_several(&optimizer, &only_name, 1, path, options);
}

fusestep_status fusestep_load(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options,
                              fusestep_load_result* result) {
  return fusestep_load_several(&optimizer, &only_name, 1, path, options, result);
}

fusestep_status fusestep_export_weights(fusestep_optimizer* optimizer, const char* path) {
  return fusestep_export_weights_several(&optimizer, &only_name, 1, path);
}

#if FUSESTEP_HAS_HDF5
fusestep_status fusestep_remove_value(fusestep_optimizer* optimizer, const char* name) {
  return guarded(
      [&] { all_optimizers().at(optimizer).values.erase(given(name, "the value's name")); });
}

fusestep_status fusestep_wait_for_save(fusestep_optimizer* optimizer) {
  return guarded(optimizer,
                 [&](Optimizer& /*self*/) { all_optimizers().at(optimizer).saver.wait(); });
}

fusestep_status fusestep_save_several(fusestep_optimizer* const* optimizers,
                                      const char* const* names, size_t count, const char* path,
                                      const fusestep_checkpoint_options* options) {
  return with_optimizers(
      optimizers, names, count, [&](CallersOptimizer& first, const Optimizers& all) {
        const fusestep_checkpoint_options caller = checked(options);
        const Location location = location_of(path, caller);
        auto entries = from_c<SaveOptions>(options);
        entries.values = first.values;
        entries.views = first.attached;
        entries.per_rank = first.per_rank;
        entries.pieces = first.pieces;
        entries.hints = first.hints;
        const SaveResult result = caller.background ? first.saver.save(all, location, entries)
                                                    : save(all, location, entries);
        for (const fusestep_optimizer* each : std::span(optimizers, count)) {
          auto& texts = all_optimizers().at(each).texts;
          texts = {{FUSESTEP_TEXT_PATH, {result.path}}};
          if (!result.foreground_reason.empty())
            texts[FUSESTEP_TEXT_FOREGROUND_REASON] = {result.foreground_reason};
        }
      });
}

fusestep_status fusestep_load_several(fusestep_optimizer* const* optimizers,
                                      const char* const* names, size_t count, const char* path,
                                      const fusestep_checkpoint_options* options,
                                      fusestep_load_result* result) {
  return with_optimizers(
      optimizers, names, count, [&](CallersOptimizer& first, const Optimizers& all) {
        const fusestep_checkpoint_options caller = checked(options);
        auto settings = from_c<LoadOptions>(options);
        if (caller.keep_settings && caller.take_settings)
          throw Error("keep_settings and take_settings are both set, expected at most one");
        if (caller.keep_settings || caller.take_settings)
          settings.keep_settings = caller.keep_settings;
        if (settings.restore != Restore::weights) {
          settings.views = first.attached;
          settings.per_rank = first.per_rank;
          settings.pieces = first.pieces;
        }
        if (result != nullptr) to_c(LoadResult{}, result);  // refuses a bad struct before loading
        const LoadResult loaded = load(all, location_of(path, caller), settings);
        if (result != nullptr) to_c(loaded, result);
        for (std::size_t k = 0; k < count; ++k)
          keep_texts(all_optimizers().at(optimizers[k]), names[k], loaded);
        for (const auto& [name, value] : loaded.values) first.values.insert_or_assign(name, value);
      });
}

fusestep_status fusestep_export_weights_several(fusestep_optimizer* const* optimizers,
                                                const char* const* names, size_t count,
                                                const char* path) {
  return with_optimizers(optimizers, names, count,
                         [&](CallersOptimizer& /*first*/, const Optimizers& all) {
                           export_weights(all, given(path, "the path"));
                         });
}
#else
fusestep_status fusestep_remove_value(fusestep_optimizer*, const char*) { return unsupported(); }

fusestep_status fusestep_wait_for_save(fusestep_optimizer*) { return unsupported(); }

fusestep_status fusestep_save_several(fusestep_optimizer* const*, const char* const*, size_t,
                                      const char*, const fusestep_checkpoint_options*) {
  return unsupported();
}

fusestep_status fusestep_load_several(fusestep_optimizer* const*, const char* const*, size_t,
                                      const char*, const fusestep_checkpoint_options*,
                                      fusestep_load_result*) {
  return unsupported();
}

fusestep_status fusestep_export_weights_several(fusestep_optimizer* const*, const char* const*,
                                                size_t, const char*) {
  return unsupported();
}
#endif
