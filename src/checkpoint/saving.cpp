// SPDX-License-Identifier: Apache-2.0
// Optimizers to a checkpoint.

#include "checkpoint/parts.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/scalars.hpp"
#include "device/region.hpp"
#include "hdf5/background.hpp"
#include "hdf5/writer.hpp"

#include <fusestep/checkpoint.hpp>

#include <utility>

namespace fusestep {
namespace detail {
namespace {

using hdf5::OptimizerPaths;
using SharedAccess = std::shared_ptr<const StateAccess>;

hdf5::Attributes attributes_of(const NamedNumbers& numbers) {
  hdf5::Attributes attributes;
  for (const auto& [name, number] : numbers) {
    attributes[name] = std::visit([](auto value) { return Value(value); }, number);
  }
  return attributes;
}

/// What a file is to hold, and this rank's share of it.
class Contents {
 public:
  hdf5::Catalog catalog{{"", {}}};
  std::vector<hdf5::Slice> slices;
  std::int64_t version = 1;

  void add_optimizer(const OptimizerPaths& paths, const OptimizerState& state,
                     const Scalars& scalars) {
    if (scalars.needs_format_2) version = 2;
    add_node(catalog, paths.root).attributes = attributes_of(scalars.counters);
    add_node(catalog, paths.settings()).attributes = attributes_of(scalars.settings);
    for (std::size_t index = 0; index < scalars.groups.size(); ++index) {
      const GroupEntry& group = state.list.groups()[index];
      hdf5::Attributes& attributes = add_node(catalog, paths.group(group.name)).attributes;
      attributes = attributes_of(scalars.groups[index]);
      attributes[rule_attribute] = std::string(group.rule.name());
    }
    for (std::size_t tensor = 0; tensor < scalars.step_counts.size(); ++tensor) {
      const auto access = std::make_shared<const StateAccess>(state, tensor);
      access->follow_weight();
      const auto add = [&](TensorArray array) -> hdf5::Node& {
        return add_array(paths.array(access->name_of(array), access->entry().name), access, array);
      };
      hdf5::Attributes& attributes = add(TensorArray::weight).attributes;
      attributes = membership_of(state, access->entry());
      attributes[steps_attribute] = scalars.step_counts[tensor];
      if (access->has_coded_moments()) {
        attributes[coded_attribute] = code_order_of(access->entry());
      }
      if (access->keeps_master()) add(TensorArray::master);
      if (access->keeps_average()) add(TensorArray::average);
      for (const TensorArray array : access->rule_arrays()) add(array);
      if (scalars.in_window[tensor] != 0) add(TensorArray::window);
    }
  }

  void add_fp32_weights(const OptimizerPaths& paths, const OptimizerState& state) {
    add_node(catalog, paths.root);
    for (std::size_t tensor = 0; tensor < state.list.tensors().size(); ++tensor) {
      const auto access = std::make_shared<const StateAccess>(state, tensor);
      access->follow_weight();
      const std::string path = paths.array(hdf5::weight_kind, access->entry().name);
      if (access->type_of(TensorArray::master) == DataType::float32) {
        add_array(path, access, TensorArray::master);
        continue;
      }
      add_array(path, *access, DataType::float32, nullptr,
                [access](std::int64_t first, std::int64_t count, std::byte* host) {
                  std::vector<double> wide(static_cast<std::size_t>(count));
                  access->read(TensorArray::master, {first, first + count}, wide.data());
                  convert({host, DataType::float32}, {wide.data(), DataType::float64}, count);
                });
    }
  }

  void add_entries(const Optimizers& optimizers, const SaveOptions& options, bool is_root) {
    if (!options.values.empty()) add_node(catalog, hdf5::entries_path).attributes = options.values;
    for (const auto& [name, view] : options.views) {
      const EntryView entry(optimizers, name, view, false);
      add_node(catalog, entry.slice().path).array = entry.array();
      if (entry.array().is_complex) version = 2;
      if (is_root) slices.push_back(entry.slice());
    }
  }

 private:
  hdf5::Node& add_array(const std::string& path, const SharedAccess& access, TensorArray array) {
    void* data = access->owned().empty() ? nullptr : access->host_pointer(array, access->owned());
    return add_array(path, *access, access->type_of(array), data,
                     [access, array](std::int64_t first, std::int64_t count, std::byte* host) {
                       access->read(array, {first, first + count}, host);
                     });
  }

  hdf5::Node& add_array(const std::string& path, const StateAccess& access, DataType type,
                        void* data, decltype(hdf5::Slice::copy) copy) {
    if (access.is_first_replica() && !access.owned().empty()) {
      slices.push_back(slice_of(access, path));
      slices.back().data = static_cast<std::byte*>(data);
      slices.back().copy = std::move(copy);
    }
    hdf5::Node& node = add_node(catalog, path);
    node.array = array_of(access.entry(), type);
    if (node.array->is_complex) version = 2;
    return node;
  }
};

void check_entries(const SaveOptions& options) {
  constexpr std::size_t max_entries = 100'000;
  constexpr std::size_t max_string_bytes = std::size_t{16} << 20U;
  if (const std::size_t count = options.values.size() + options.views.size(); count > max_entries) {
    throw Error("there are " + std::to_string(count) + " entries, expected at most " +
                std::to_string(max_entries));
  }
  for (const auto& [name, view] : options.views) check_name_length("entry", name);
  std::size_t string_bytes = 0;
  for (const auto& [name, value] : options.values) {
    check_name_length("entry", name);
    if (options.views.contains(name)) {
      throw Error("entry " + quote(name) + " is given twice, as a value and as a View");
    }
    if (const auto* text = std::get_if<std::string>(&value)) string_bytes += text->size();
    if (string_bytes > max_string_bytes) {
      throw Error("entry " + quote(name) + " brings the strings to " +
                  std::to_string(string_bytes) + " bytes, expected at most " +
                  std::to_string(max_string_bytes) + " in all; save large data as a View");
    }
  }
}

/// A file that is laid out, and the slices to fill it with.
struct Plan {
  hdf5::Writer writer;
  std::vector<hdf5::Slice> slices;
};

Plan plan_save(std::string_view call, const Optimizers& optimizers, const Location& location,
               const SaveOptions& options) {
  FUSESTEP_REGION("save::plan");
  const auto ranks = start_checkpoint(call, optimizers, location, [&] {
    check_entries(options);
    std::string facts = describe_views(optimizers, options.views, false);
    for (const auto& [name, optimizer] : optimizers.impl_list()) {
      const OptimizerState& state = optimizer.get().impl_engine().state;
      state.check_undamaged(call);
      state.check_averages_are_out(call);
      facts += "the number of calls in the window is " +
               to_text(state.read_control().counters.window_calls) + '\n';
    }
    return facts;
  });

  Contents contents;
  for (const Optimizers::Named& named : optimizers.impl_list()) {
    OptimizerState& state = named.optimizer.get().impl_engine().state;
    const Scalars scalars = export_scalars(state);
    state.device.wait("FuseStep::save");
    ranks->agree([&] { contents.add_optimizer(OptimizerPaths(named.name), state, scalars); });
  }
  ranks->agree([&] { contents.add_entries(optimizers, options, ranks->is_root()); });
  return {{ranks,
           contents.catalog,
           contents.version,
           {.path = location.impl_path(), .keep = location.impl_keep()}},
          std::move(contents.slices)};
}

}  // namespace
}  // namespace detail

SaveResult save(const Optimizers& optimizers, const Location& location,
                const SaveOptions& options) {
  FUSESTEP_REGION("save");
  const detail::Plan plan = detail::plan_save("save", optimizers, location, options);
  {
    FUSESTEP_REGION("save::write");
    plan.writer.write(plan.slices);
  }
  return {.path = plan.writer.path()};
}

void export_weights(const Optimizers& optimizers, const std::string& path) {
  FUSESTEP_REGION("export_weights");
  const auto ranks =
      detail::start_checkpoint("export_weights", optimizers, path, [] { return ""; });
  detail::Contents contents;
  ranks->agree([&] {
    for (const auto& [name, optimizer] : optimizers.impl_list()) {
      const detail::OptimizerState& state = optimizer.get().impl_engine().state;
      state.check_undamaged("export_weights");
      contents.add_fp32_weights(detail::OptimizerPaths(name), state);
    }
  });
  detail::hdf5::Writer(ranks, contents.catalog, contents.version, {.path = path})
      .write(contents.slices);
}

BackgroundSaver::BackgroundSaver() = default;
BackgroundSaver::BackgroundSaver(BackgroundSaver&&) noexcept = default;
BackgroundSaver& BackgroundSaver::operator=(BackgroundSaver&&) noexcept = default;
BackgroundSaver::~BackgroundSaver() = default;

SaveResult BackgroundSaver::save(const Optimizers& optimizers, const Location& location,
                                 const SaveOptions& options) {
  FUSESTEP_REGION("save");
  wait();
  if (!writer_) writer_ = std::make_unique<detail::BackgroundWriter>();
  detail::Plan plan = detail::plan_save("BackgroundSaver::save", optimizers, location, options);
  SaveResult result{.path = plan.writer.path()};
  {
    FUSESTEP_REGION("save::copy");
    result.foreground_reason = writer_->start(std::move(plan.writer), std::move(plan.slices));
  }
  result.in_background = result.foreground_reason.empty();
  return result;
}

void BackgroundSaver::wait() {
  if (writer_) writer_->wait();
}

}  // namespace fusestep
