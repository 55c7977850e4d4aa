// SPDX-License-Identifier: Apache-2.0
#include "step/load_plan.hpp"

#include "step/checkpoint_parts.hpp"

#include <algorithm>
#include <set>

namespace fusestep::detail {
namespace {

NamedNumbers numbers_of(const checkpoint::Attributes& attributes) {
  NamedNumbers numbers;
  for (const auto& [name, value] : attributes) {
    if (const auto* integer = std::get_if<std::int64_t>(&value)) numbers[name] = *integer;
    if (const auto* real = std::get_if<double>(&value)) numbers[name] = *real;
  }
  return numbers;
}

std::string text_of(const Value& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return quote(*text);
  const auto* integer = std::get_if<std::int64_t>(&value);
  return integer != nullptr ? to_text(*integer) : to_text(std::get<double>(value));
}

/// The first few.
std::string list_of(const std::vector<std::string>& names) {
  constexpr std::size_t most = 5;
  std::string text;
  for (std::size_t index = 0; index < std::min(most, names.size()); ++index) {
    text.append(index > 0 ? ", " : "").append(quote(names[index]));
  }
  if (names.size() > most) text += " and " + std::to_string(names.size() - most) + " more";
  return names.empty() ? "none" : text;
}

/// Replaces each master that does not round to the present weight by that weight.
void fit_masters(const StateAccess& access, Master held_as, Range range, float* masters) {
  std::vector<std::uint16_t> weights(static_cast<std::size_t>(range.size()));
  access.read(Array::weight, range, weights.data());
  const bool is_fp16 = access.type_of(Array::weight) == DataType::float16;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const std::uint16_t rounded = is_fp16                        ? round_to_float16(masters[i])
                                  : held_as == Master::remainder ? rounded_half(masters[i])
                                                                 : round_to_bfloat16(masters[i]);
    if (rounded == weights[i]) continue;
    masters[i] = is_fp16 ? widen_float16(weights[i]) : widen_bfloat16(weights[i]);
  }
}

}  // namespace

LoadPlan::LoadPlan(const checkpoint::Catalog& file, const Optimizers::Named& named,
                   const LoadOptions& options, LoadResult& result)
    : file_(file),
      options_(options),
      name_(named.name),
      engine_(named.optimizer.get().impl_engine()),
      paths_(named.name) {
  if (find(paths_.root) == nullptr) {
    throw Error("the file has no optimizer " + quote(name_) + "; it has " +
                list_of(children(file, checkpoint::optimizers_path)));
  }
  const bool takes_state = options.restore != Restore::weights;
  if (takes_state && find(paths_.settings()) == nullptr) {
    throw Error("the file holds exported weights and no state, so it needs Restore::weights");
  }
  if (options.restore != Restore::everything) {
    engine_.check_undamaged("a load of less than Restore::everything");
  }
  match_tensors(result);

  Engine::Scalars scalars;
  for (const Progress& progress : engine_.tables().progress.read(engine_.device())) {
    scalars.step_counts.push_back(progress.steps);  // missing tensors keep theirs
  }
  scalars.in_window.resize(scalars.step_counts.size());
  for (std::size_t tensor = 0; tensor < engine_.catalog().tensors().size(); ++tensor) {
    const StateAccess access(engine_, tensor);
    if (find(Array::weight, access.entry()) == nullptr) continue;
    if (takes_state) {
      route_state(tensor, access, scalars);
      if (must_encode_again(access)) result.encoded_again.push_back({name_, access.entry().name});
    } else {
      route_weights(tensor, access);
    }
  }
  if (!takes_state) return;
  scalars.counters = numbers_of(find(paths_.root)->attributes);
  if (!options.keep_settings) read_settings(scalars);
  restoration_ = engine_.prepare_restoration(scalars);
  const bool has_sums = std::ranges::count(scalars.in_window, 1) > 0;
  if (has_sums && restoration_->control.counters.window_calls == 0) {
    throw Error("the file has a window's sums, but no open window");
  }
}

void LoadPlan::match_tensors(LoadResult& result) {
  std::set<std::string_view> ours;
  std::vector<std::string> missing;
  for (const TensorEntry& tensor : engine_.catalog().tensors()) {
    ours.insert(tensor.name);
    if (find(Array::weight, tensor) == nullptr) missing.push_back(tensor.name);
  }
  std::vector<std::string> extra = children(file_, paths_.kind(checkpoint::weight_kind));
  std::erase_if(extra, [&](const std::string& name) { return ours.contains(name); });

  std::string faults;
  if (!missing.empty() && !options_.allow_missing) {
    faults += "; the file lacks " + list_of(missing) + " (allow_missing accepts that)";
  }
  if (!extra.empty() && !options_.allow_extra) {
    faults += "; only the file has " + list_of(extra) + " (allow_extra accepts that)";
  }
  if (!faults.empty()) throw Error("the tensors of optimizer " + quote(name_) + " differ" + faults);
  if (!missing.empty()) engine_.check_undamaged("a load that leaves tensors out");
  for (const std::string& name : missing) result.missing.push_back({name_, name});
  for (const std::string& name : extra) result.extra.push_back({name_, name});
}

void LoadPlan::route_weights(std::size_t tensor, const StateAccess& access) {
  const TensorEntry& entry = access.entry();
  const auto stored = static_cast<DataType>(find(Array::weight, entry)->array->element);
  const bool converts = stored != entry.weight_type && stored <= DataType::bfloat16;
  std::ignore = has(Array::weight, entry, converts ? stored : entry.weight_type);
  if (converts) {
    const Array source =
        has(Array::master, entry, DataType::float32) ? Array::master : Array::weight;
    routes_.push_back({tensor, source, Route::Way::into_master});
    return;
  }
  routes_.push_back({tensor, Array::weight, Route::Way::as_is});
  if (access.keeps(Array::master)) masters_to_derive_.push_back(tensor);
}

void LoadPlan::route_state(std::size_t tensor, const StateAccess& access,
                           Engine::Scalars& scalars) {
  const TensorEntry& entry = access.entry();
  const auto in_file = [&](Array array) { return has(array, entry, access.type_of(array)); };
  const auto take = [&](Array array, Route::Way way = Route::Way::as_is) {
    routes_.push_back({tensor, array, way});
  };
  std::ignore = in_file(Array::weight);
  check_group(entry);
  const std::string weight_path = paths_.array(checkpoint::weight_kind, entry.name);
  const Value steps = attribute(weight_path, steps_attribute);
  if (!std::holds_alternative<std::int64_t>(steps)) {
    throw Error(entry.context() + "its step count in the file is not an integer");
  }
  scalars.step_counts[tensor] = std::get<std::int64_t>(steps);

  for (const Array moment : moment_arrays) {
    if (in_file(moment) != access.keeps(moment)) {
      throw Error(entry.context() + "the rule differs: only the " +
                  (in_file(moment) ? "file's" : "program's") + " keeps a " +
                  std::string(kind_name(moment)));
    }
    if (access.keeps(moment)) take(moment);
  }
  if (in_file(Array::window)) {
    take(Array::window);
    scalars.in_window[tensor] = 1;
  }

  const bool takes_weights = options_.restore == Restore::everything;
  if (!access.keeps(Array::master) || !in_file(Array::master)) {
    if (takes_weights) take(Array::weight);
    if (access.keeps(Array::master)) masters_to_derive_.push_back(tensor);
    return;
  }
  const Value plain_master = static_cast<std::int64_t>(Master::float32);
  const std::string group = std::get<std::string>(attribute(weight_path, group_attribute));
  if (!takes_weights) {
    take(Array::master, Route::Way::fitting_master);
  } else if (engine_.catalog().group_of(entry).options.master == Master::float32 &&
             attribute(paths_.group(group), "master") == plain_master) {
    take(Array::master);
    take(Array::weight);
  } else {
    take(Array::master, Route::Way::into_master);
  }
}

bool LoadPlan::must_encode_again(const StateAccess& access) const {
  if (!access.is_coded(Array::first_moment)) return false;
  const checkpoint::Attributes& stored = find(Array::weight, access.entry())->attributes;
  const auto order = stored.find(coded_attribute);
  return access.entry().piece || order == stored.end() ||
         order->second != Value(code_order_of(access.entry()));
}

void LoadPlan::check_group(const TensorEntry& tensor) const {
  const std::string path = paths_.array(checkpoint::weight_kind, tensor.name);
  const auto require = [&](const std::string& name, const Value& found, const Value& ours,
                           const char* remedy) {
    if (found == ours) return;
    throw Error(tensor.context() + "its " + name + " is " + text_of(found) + " in the file, but " +
                text_of(ours) + " in the program" + remedy);
  };
  const Value group = attribute(path, group_attribute);
  if (!std::holds_alternative<std::string>(group)) {
    throw Error(tensor.context() + "its group in the file is not a name");
  }
  require(rule_attribute, attribute(paths_.group(std::get<std::string>(group)), rule_attribute),
          std::string(engine_.catalog().group_of(tensor).rule.name()), "");
  if (options_.keep_settings) return;
  for (const auto& [name, ours] : membership_of(engine_, tensor)) {
    require(name, attribute(path, name), ours, " (keep_settings accepts that)");
  }
}

void LoadPlan::read_settings(Engine::Scalars& scalars) const {
  scalars.settings = numbers_of(find(paths_.settings())->attributes);
  for (const GroupEntry& group : engine_.catalog().groups()) {
    // A group that is new, or that shares only its name with the file's, keeps its settings.
    const std::string path = paths_.group(group.name);
    const bool is_stored = find(path) != nullptr &&
                           attribute(path, rule_attribute) == Value(std::string(group.rule.name()));
    scalars.groups.push_back(is_stored ? numbers_of(find(path)->attributes) : NamedNumbers{});
  }
}

void LoadPlan::start(std::vector<checkpoint::Slice>& slices) {
  engine_.set_damaged(true);
  if (restoration_) engine_.restore(std::move(*restoration_));
  engine_.device().wait("FuseStep::load");
  Access access;  // made only now, as a restoration may allocate the windows
  for (const Route& route : routes_) {
    if (!access || &access->entry() != &engine_.catalog().tensors()[route.tensor]) {
      access = std::make_shared<const StateAccess>(engine_, route.tensor);
    }
    if (route.source == Array::first_moment && access->is_coded(route.source))
      access->zero_moments();
    if (!access->owned().empty()) slices.push_back(slice_for(route, access));
  }
}

checkpoint::Slice LoadPlan::slice_for(const Route& route, const Access& access) const {
  const TensorEntry& entry = access->entry();
  checkpoint::Slice slice = slice_of(*access, paths_.array(kind_name(route.source), entry.name));
  const auto stored = static_cast<DataType>(find(route.source, entry)->array->element);
  const Array target = route.way == Route::Way::as_is ? route.source : Array::master;
  if (route.way == Route::Way::as_is) {
    slice.data = static_cast<std::byte*>(access->host_pointer(target, access->owned()));
  }
  slice.copy = [access, target, stored, fits = route.way == Route::Way::fitting_master,
                held_as = engine_.catalog().group_of(entry).options.master](
                   std::int64_t first, std::int64_t count, std::byte* host) {
    const Range range{first, first + count};
    const DataType wanted = access->type_of(target);
    std::vector<std::byte> converted;
    if (stored != wanted) {
      converted.resize(static_cast<std::size_t>(count * size_of(wanted)));
      convert({converted.data(), wanted}, {host, stored}, count);
      host = converted.data();
    }
    if (fits) fit_masters(*access, held_as, range, reinterpret_cast<float*>(host));
    access->write(target, range, host);
  };
  return slice;
}

void LoadPlan::finish() {
  for (const std::size_t tensor : masters_to_derive_) StateAccess(engine_, tensor).refresh_master();
  if (options_.restore != Restore::state) engine_.share_weights();
  engine_.device().wait("FuseStep::load");
  engine_.set_damaged(false);
}

const checkpoint::Node* LoadPlan::find(const std::string& path) const {
  const auto found = file_.find(path);
  return found == file_.end() ? nullptr : &found->second;
}

const checkpoint::Node* LoadPlan::find(Array array, const TensorEntry& tensor) const {
  const checkpoint::Node* node = find(paths_.array(kind_name(array), tensor.name));
  return node != nullptr && node->array ? node : nullptr;
}

bool LoadPlan::has(Array array, const TensorEntry& tensor, DataType type) const {
  const checkpoint::Node* node = find(array, tensor);
  if (node == nullptr) return false;
  if (const checkpoint::Array expected = array_of(tensor, type); *node->array != expected) {
    throw Error(tensor.context() + "its " + std::string(kind_name(array)) + " is " +
                checkpoint::describe(*node->array) + " in the file, expected " +
                checkpoint::describe(expected));
  }
  return true;
}

Value LoadPlan::attribute(const std::string& path, const std::string& name) const {
  const checkpoint::Node* node = find(path);
  if (node == nullptr || !node->attributes.contains(name)) {
    throw Error(path + " has no attribute " + quote(name));
  }
  return node->attributes.at(name);
}

}  // namespace fusestep::detail
