// SPDX-License-Identifier: Apache-2.0
#pragma once

// The calls behind _checkpoint.py. Paths are bytes, and `options` has the keywords as attributes.

#include "bindings/python/handle.hpp"
#include "bindings/python/hdf5_lock.hpp"
#include "hdf5/files/lost_saves.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>

namespace fusestep::detail {

#if FUSESTEP_HAS_HDF5
/// Returns `function(optimizers)`, for a dictionary of handles by name.
template <class Function>
auto with_optimizers(std::string_view call, const nb::dict& named, const Function& function) {
  std::vector<std::string> names;
  std::vector<Handle*> handles;
  for (const auto& [name, handle] : named) {
    names.push_back(value_from<std::string>(name, "an optimizer's name"));
    handles.push_back(nb::cast<Handle*>(handle));
  }
  return Handle::call_together(handles, [&](const std::vector<Optimizer*>& all) {
    std::vector<Optimizers::Named> list;
    list.reserve(all.size());
    for (Optimizer* optimizer : all) list.push_back({names[list.size()], *optimizer});
    const auto sharded = std::ranges::find_if(
        all, [](Optimizer* each) { return each->impl_engine().state.distribution().is_sharded; });
    const Hdf5Lock lock(sharded != all.end() ? **sharded : *all[0], call);
    return function(Optimizers(std::move(list)));
  });
}

inline std::string text_in(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline nb::object path_from(const std::string& path) {
  return nb::steal(PyUnicode_DecodeFSDefaultAndSize(path.data(), std::ssize(path)));
}

inline Location location_from(const nb::bytes& path, std::optional<std::int64_t> keep) {
  if (keep) return Folder{.path = text_in(path), .keep = *keep};
  return text_in(path);
}

/// What saves and loads have in common.
template <class Options>
Options entries_from(nb::handle object) {
  Options settings;
  for (const auto& [key, array] : nb::cast<nb::dict>(object.attr("arrays"))) {
    const auto name = value_from<std::string>(key, "an array's name");
    settings.views[name] = view_from(array, {"the array", name});
  }
  for (const auto& [key, piece] : nb::cast<nb::dict>(object.attr("pieces"))) {
    read(piece, "a piece", settings.pieces[value_from<std::string>(key, "a piece's name")]);
  }
  FUSESTEP_READ(per_rank)
  return settings;
}

/// A BackgroundSaver. A forked process has a copy of it, but not its thread.
class Saver {
 public:
  Saver() = default;
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver() {
    if (getpid() != process_) std::ignore = saver_.release();
  }

  BackgroundSaver& get() {
    if (getpid() != process_)
      std::ignore = std::exchange(saver_, std::make_unique<BackgroundSaver>()).release();
    process_ = getpid();
    return *saver_;
  }

  /// The saver's thread may need the GIL.
  void wait() {
    BackgroundSaver& saver = get();
    const ReleasedGil release;
    saver.wait();
  }

 private:
  pid_t process_ = getpid();
  std::unique_ptr<BackgroundSaver> saver_ = std::make_unique<BackgroundSaver>();
};

inline nb::tuple save_from_python(const nb::dict& optimizers, const nb::bytes& path,
                                  std::optional<std::int64_t> keep, nb::handle object,
                                  Saver* saver) {
  auto settings = entries_from<SaveOptions>(object);
  FUSESTEP_FIELDS_OF_SaveOptions(FUSESTEP_READ);
  FUSESTEP_READ(hints)
  FUSESTEP_READ(impl_of_first_rank)
  for (const auto& [key, value] : nb::cast<nb::dict>(object.attr("values"))) {
    Value& entry = settings.values[value_from<std::string>(key, "a value's name")];
    if (nb::isinstance<nb::bytes>(value)) {
      entry = text_in(nb::borrow<nb::bytes>(value));
    } else if (PyFloat_Check(value.ptr())) {
      entry = nb::cast<double>(value);
    } else {
      entry = nb::cast<std::int64_t>(value);
    }
  }
  const Location location = location_from(path, keep);
  BackgroundSaver* const background = saver != nullptr ? &saver->get() : nullptr;
  const SaveResult result = with_optimizers("save", optimizers, [&](const Optimizers& all) {
    return background != nullptr ? background->save(all, location, settings)
                                 : save(all, location, settings);
  });
  return nb::make_tuple(path_from(result.path), result.in_background,
                        decoded(result.foreground_reason));
}

inline nb::dict object_from(const std::map<std::string, Value>& all) {
  nb::dict values;
  for (const auto& [name, value] : all) {
    const auto* text = std::get_if<std::string>(&value);
    const auto* real = std::get_if<double>(&value);
    values[decoded(name)] = text != nullptr   ? decoded(*text)
                            : real != nullptr ? nb::cast(*real)
                                              : nb::cast(std::get<std::int64_t>(value));
  }
  return values;
}

inline LoadResult load_with(const nb::dict& optimizers, const Location& location,
                            nb::handle object) {
  auto settings = entries_from<LoadOptions>(object);
  FUSESTEP_FIELDS_OF_LoadOptions(FUSESTEP_READ);
  const nb::object preview = nb::getattr(object, "preview", nb::none());
  if (!preview.is_none()) {
    settings.impl_preview = [&](const auto& values, const auto& tensors) {
      in_python([&] { preview(object_from(values), tensors); });
    };
  }
  return with_optimizers("load", optimizers,
                         [&](const Optimizers& all) { return load(all, location, settings); });
}

inline nb::dict load_from_python(const nb::dict& optimizers, const nb::bytes& path,
                                 std::optional<std::int64_t> keep, nb::handle options) {
  const LoadResult result = load_with(optimizers, location_from(path, keep), options);
  const auto names = [](const std::vector<LoadResult::Tensor>& tensors) {
    nb::list list;
    for (const auto& [optimizer, name] : tensors)
      list.append(nb::make_tuple(optimizer, decoded(name)));
    return list;
  };
  nb::dict groups;
  for (const auto& [optimizer, of_tensors] : result.impl_groups) {
    nb::dict found;
    for (const auto& [tensor, group] : of_tensors) found[decoded(tensor)] = decoded(group);
    groups[decoded(optimizer)] = found;
  }
  nb::dict passed_over;
  for (const auto& [file, reason] : result.passed_over)
    passed_over[path_from(file)] = decoded(reason, "backslashreplace");
  nb::dict object;
  object["loaded"] = result.loaded;
  object["path"] = path_from(result.path);
  object["values"] = object_from(result.values);
  object["groups"] = groups;
  object["missing"] = names(result.missing);
  object["extra"] = names(result.extra);
  object["encoded_again"] = names(result.encoded_again);
  object["passed_over"] = passed_over;
  const auto texts = [](const std::vector<std::string>& all) {
    nb::list list;
    for (const std::string& text : all) list.append(decoded(text));
    return list;
  };
  object["replaced_settings"] = texts(result.replaced_settings);
  object["from_first_rank"] = texts(result.from_first_rank);
  return object;
}

inline void bind_checkpoints(nb::module_& native) {
  const nb::arg some;
  const auto any = nb::arg().none();
  nb::class_<Saver>(native, "Saver").def(nb::init<>()).def("wait", &Saver::wait);
  native.def("report_lost_save", &report_lost_save);
  native.def("save", &save_from_python, some, some, any, some, any);
  native.def("load", &load_from_python, some, some, any, some);
  native.def("export_weights", [](const nb::dict& optimizers, const nb::bytes& path) {
    with_optimizers("export_weights", optimizers,
                    [file = text_in(path)](const Optimizers& all) { export_weights(all, file); });
  });
}
#else
inline void bind_checkpoints(nb::module_& native) {
  for (const char* name : {"Saver", "save", "load", "export_weights"}) {
    native.def(name, [name](const nb::args&) { throw Unsupported(name, "HDF5"); });
  }
}
#endif

}  // namespace fusestep::detail
