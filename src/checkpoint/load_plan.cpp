// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/load_plan.hpp"

#include "checkpoint/parts.hpp"
#include "state/sharing.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <set>

namespace fusestep::detail {
namespace {

/// Throws for a string in the place of one of the `expected` numbers.
NamedNumbers numbers_at(const hdf5::EncodedCatalog& file, const std::string& path,
                        const NamedNumbers& expected) {
  NamedNumbers numbers;
  for (const auto& [name, value] : file.attributes(path)) {
    if (std::holds_alternative<std::string>(value) && expected.contains(name)) {
      throw Error(std::string(path).append(": ").append(name) +
                  " is a string in the file, expected a number");
    }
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

/// Lists the first few names, for an error message.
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
  access.read(TensorArray::weight, range, weights.data());
  const bool is_fp16 = access.type_of(TensorArray::weight) == DataType::float16;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const std::uint16_t rounded = is_fp16                        ? round_to_float16(masters[i])
                                  : held_as == Master::remainder ? rounded_half(masters[i])
                                                                 : round_to_bfloat16(masters[i]);
    if (rounded == weights[i]) continue;
    masters[i] = is_fp16 ? widen_float16(weights[i]) : widen_bfloat16(weights[i]);
  }
}

}  // namespace

LoadPlan::LoadPlan(const hdf5::EncodedCatalog& file, const Optimizers::Named& named,
                   const LoadOptions& options, LoadResult& result)
    : file_(file),
      options_(options),
      name_(named.name),
      state_(named.optimizer.get().impl_engine().state),
      paths_(named.name),
      rule_kinds_(file.children(paths_.kinds())) {
  for (const std::string_view name : names_beside_state) std::erase(rule_kinds_, name);
  state_.check_averages_are_out("load");
  if (!file.contains(paths_.root)) {
    throw Error("the file has no optimizer " + quote(name_) + "; it has " +
                list_of(file.children(hdf5::optimizers_path)));
  }
  const bool takes_state = options.restore != Restore::weights;
  if (takes_state && !file.contains(paths_.settings())) {
    throw Error("the file holds exported weights and no state, so restore must be weights");
  }
  if (options.restore != Restore::everything) {
    state_.check_undamaged("a load that restores less than everything");
  }
  const std::size_t differences = result.missing.size() + result.extra.size();
  match_tensors(result);
  const bool has_same_tensors = result.missing.size() + result.extra.size() == differences;

  Scalars scalars{.progress =
                      state_.tables.progress.read(state_.device)};  // missing tensors keep theirs
  scalars.in_window.resize(scalars.progress.size());
  for (std::size_t tensor = 0; tensor < state_.list.tensors().size(); ++tensor) {
    const StateAccess access(state_, tensor);
    if (!find(hdf5::weight_kind, access.entry())) continue;
    if (takes_state) {
      route_state(tensor, access, scalars);
      const std::string& name = access.entry().name;
      result.impl_groups[name_][name] =
          std::get<std::string>(attribute(paths_.array(hdf5::weight_kind, name), group_attribute));
      if (must_encode_again(access)) result.encoded_again.push_back({name_, name});
    } else {
      route_weights(tensor, access);
    }
  }
  if (!takes_state) return;
  if (state_.search && has_same_tensors) route_search();
  NamedNumbers counters;
  const Counters any;
  for (const Fields fields : {counters_fields(), scaler_counters_fields()})
    export_fields(fields, &any, counters);
  scalars.counters = numbers_at(file_, paths_.root, counters);
  if (!keeps_settings()) read_settings(scalars);
  restoration_ = prepare_restoration(state_, scalars);
  const SettingChanges changes = compare_settings(*restoration_);
  if (!options.keep_settings) changes.refuse_conflicts();
  std::ranges::copy(changes.replaced(), std::back_inserter(result.replaced_settings));
  const bool has_sums = std::ranges::count(scalars.in_window, 1) > 0;
  if (has_sums && restoration_->control.counters.window_calls == 0) {
    throw Error("the file has a window's sums, but no open window");
  }
}

void LoadPlan::match_tensors(LoadResult& result) {
  std::set<std::string_view> ours;
  std::vector<std::string> missing;
  for (const TensorEntry& tensor : state_.list.tensors()) {
    ours.insert(tensor.name);
    if (!find(hdf5::weight_kind, tensor)) missing.push_back(tensor.name);
  }
  std::vector<std::string> extra = file_.children(paths_.kind(hdf5::weight_kind));
  std::erase_if(extra, [&](const std::string& name) { return ours.contains(name); });

  if (!missing.empty() && missing.size() == ours.size()) {
    throw Error("no tensor of optimizer " + quote(name_) + " is in the file: the program has " +
                list_of(missing) + ", and the file has " + list_of(extra));
  }
  std::string faults;
  if (!missing.empty() && !options_.allow_missing) {
    faults += "; the file lacks " + list_of(missing) + " (allow_missing accepts that)";
  }
  if (!extra.empty() && !options_.allow_extra) {
    faults += "; only the file has " + list_of(extra) + " (allow_extra accepts that)";
  }
  if (!faults.empty()) throw Error("the tensors of optimizer " + quote(name_) + " differ" + faults);
  if (!missing.empty()) state_.check_undamaged("a load that leaves tensors out");
  for (const std::string& name : missing) result.missing.push_back({name_, name});
  for (const std::string& name : extra) result.extra.push_back({name_, name});
}

void LoadPlan::add_route(std::size_t tensor, const StateAccess& access, TensorArray source,
                         Route::Way way) {
  if (access.owned(source).empty()) return;
  const hdf5::Node node = find(access.name_of(source), access.entry()).value();
  routes_.push_back({tensor, node.number, source, node.array.value().element, way,
                     access.table().find(access.name_of(source))});
}

void LoadPlan::route_weights(std::size_t tensor, const StateAccess& access) {
  const TensorEntry& entry = access.entry();
  // A rule's own average lies between its weights and its state, and would undo the load.
  if (entry.form().evaluate != nullptr) given_new_weights_.push_back(tensor);
  const auto stored = find(hdf5::weight_kind, entry)->array->element;
  const bool converts = stored != entry.weight_type && stored <= DataType::bfloat16;
  std::ignore = has(hdf5::weight_kind, entry, converts ? stored : entry.weight_type);
  if (converts) {
    const TensorArray source = has(access.name_of(TensorArray::master), entry, DataType::float32)
                                   ? TensorArray::master
                                   : TensorArray::weight;
    add_route(tensor, access, source, Route::Way::into_master);
    return;
  }
  add_route(tensor, access, TensorArray::weight, Route::Way::as_is);
  if (access.keeps_master()) masters_to_derive_.push_back(tensor);
}

void LoadPlan::route_state(std::size_t tensor, const StateAccess& access, Scalars& scalars) {
  const TensorEntry& entry = access.entry();
  const auto in_file = [&](TensorArray array) {
    return has(access.name_of(array), entry, access.type_of(array));
  };
  const auto take = [&](TensorArray array, Route::Way way = Route::Way::as_is) {
    add_route(tensor, access, array, way);
  };
  std::ignore = in_file(TensorArray::weight);
  check_group(entry);
  if (entry.grid) check_matrices(tensor);
  const std::string weight_path = paths_.array(hdf5::weight_kind, entry.name);
  Progress& progress = scalars.progress[tensor];
  progress.steps = integer(weight_path, steps_attribute, std::nullopt);
  progress.noise_key = std::bit_cast<std::uint64_t>(integer(weight_path, noise_attribute, 0));
  progress.following = 0;

  check_rule_arrays(access);
  const auto take_follower = [&](TensorArray array) {
    take(array);
    const std::uint16_t bit = access.following_bit(array);
    if (bit != 0 &&
        integer(paths_.array(access.name_of(array), entry.name), follows_attribute, 0) != 0) {
      progress.following |= bit;
    }
  };
  for (const ArrayRow& row : access.table().rows) {
    if (row.is_of_rule() && row.copy == 0) take_follower(row.array);
    if (row.copy > 0) add_route(tensor, access.at(row), row.array, Route::Way::as_is);
  }
  const bool file_has_average = in_file(TensorArray::average);
  if (access.keeps_average() && file_has_average) {
    take_follower(TensorArray::average);
  } else if (access.keeps_average()) {
    averages_to_start_.push_back(tensor);
    progress.following |= access.following_bit(TensorArray::average);
  } else if (file_has_average && !options_.allow_extra) {
    throw Error(entry.context() + "only the file has an average of it (allow_extra accepts that)");
  }
  if (in_file(TensorArray::window)) {
    take(TensorArray::window);
    scalars.in_window[tensor] = 1;
  }

  const bool takes_weights = options_.restore == Restore::everything;
  if (!access.keeps_master() || !in_file(TensorArray::master)) {
    if (takes_weights) take(TensorArray::weight);
    if (access.keeps_master()) masters_to_derive_.push_back(tensor);
    return;
  }
  const Value plain_master = static_cast<std::int64_t>(Master::float32);
  const std::string group = std::get<std::string>(attribute(weight_path, group_attribute));
  if (!takes_weights) {
    take(TensorArray::master, Route::Way::fitting_master);
  } else if (state_.list.group_of(entry).options.master == Master::float32 &&
             attribute(paths_.group(group), "master") == plain_master) {
    take(TensorArray::master);
    take(TensorArray::weight);
  } else {
    take(TensorArray::master, Route::Way::into_master);
  }
}

void LoadPlan::route_search() {
  search_ = state_.search->numbers_from(numbers_at(file_, paths_.search(), {}));
  for (const SearchArray& array : state_.search->arrays()) {
    const auto node = file_.array(hdf5::child_path(paths_.search(), array.name));
    if (!node || node->array != array_of(array)) {
      throw Error("the search's " + std::string(array.name) + " is not " +
                  hdf5::describe(array_of(array)) + " in the file");
    }
    search_datasets_.push_back(node->number);
  }
  for (const TensorEntry& tensor : state_.list.tensors()) {
    const Value group = attribute(paths_.array(hdf5::weight_kind, tensor.name), group_attribute);
    const std::string path = paths_.group(std::get<std::string>(group));
    const GroupSettings& ours = state_.list.group_of(tensor).options;
    moves_bounds_ = moves_bounds_ || (keeps_settings() &&
                                      (attribute(path, "lower_bound") != Value(ours.lower_bound) ||
                                       attribute(path, "upper_bound") != Value(ours.upper_bound)));
  }
}

void LoadPlan::check_rule_arrays(const StateAccess& access) const {
  const TensorEntry& entry = access.entry();
  const auto refuse = [&](const char* whose, std::string_view name) {
    throw Error(entry.context() + "the rule differs: only the " + whose + " keeps the array " +
                quote(name) + "; a setting that decides which state is kept may have changed");
  };
  for (const ArrayRow& row : access.table().rows) {
    if (row.is_of_rule() && !has(row.name, entry, row.plain_type, row.extent))
      refuse("program's", row.name);
  }
  for (const std::string& name : rule_kinds_) {
    if (find(name, entry) && !access.find(name)) refuse("file's", name);
  }
}

bool LoadPlan::must_encode_again(const StateAccess& access) const {
  if (!access.has_coded_moments() && !access.has_random_moments()) return false;
  const TensorEntry& entry = access.entry();
  const std::string path = paths_.array(hdf5::weight_kind, entry.name);
  const std::optional<Value> code_order = file_.attribute(path, coded_attribute);
  if (access.has_coded_moments()) return entry.piece || code_order != Value(code_order_of(entry));
  const std::string group = std::get<std::string>(attribute(path, group_attribute));
  const Value bf16 = static_cast<std::int64_t>(Moments::bfloat16);
  // bf16 holds every 8-bit code's value exactly, so only other moments need encoding again.
  return !code_order && attribute(paths_.group(group), "moments") != bf16;
}

void LoadPlan::check_group(const TensorEntry& tensor) const {
  const std::string path = paths_.array(hdf5::weight_kind, tensor.name);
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
          std::string(state_.list.group_of(tensor).rule.name()), "");
  if (state_.search || tensor.grid) {
    const NamedNumbers ours = numbers_of(state_.list.group_of(tensor));
    for (const Field& field : state_.list.group_of(tensor).kind().fields) {
      if (!field.fixed) continue;
      const std::string name(field.name);
      require(name, attribute(paths_.group(std::get<std::string>(group)), name),
              std::get<std::int64_t>(ours.at(name)), "");
    }
  }
  if (keeps_settings()) return;
  for (const auto& [name, ours] : membership_of(state_, tensor)) {
    require(name, attribute(path, name), ours, " (keep_settings accepts that)");
  }
}

void LoadPlan::check_matrices(std::size_t index) {
  const TensorEntry& tensor = state_.list.tensors()[index];
  const auto text = [](Matrices matrices) { return Value(std::string(name_of(matrices))); };
  const Value found =
      file_.attribute(paths_.array(hdf5::weight_kind, tensor.name), matrices_attribute)
          .value_or(text(Matrices::filter));
  if (found == text(tensor.matrices) || found == text(Matrices::automatic)) return;
  if (found == text(Matrices::filter) && tensor.matrices == Matrices::automatic)
    return filters_.push_back(index);
  const bool can_change =
      std::ranges::none_of(tensor.form().state, is_of_blocks, &StateArray::extent);
  if (can_change && keeps_settings()) return;
  throw Error(tensor.context() + "its matrices is " + text_of(found) + " in the file, but " +
              text_of(text(tensor.matrices)) + " in the program" +
              (can_change ? " (keep_settings accepts that)" : ""));
}

void LoadPlan::read_settings(Scalars& scalars) const {
  scalars.settings = numbers_at(file_, paths_.settings(), numbers_of(state_.settings));
  for (const GroupEntry& group : state_.list.groups()) {
    // A group that is new, or that shares only its name with the file's, keeps its settings.
    const std::string path = paths_.group(group.name);
    const bool is_stored = file_.contains(path) &&
                           attribute(path, rule_attribute) == Value(std::string(group.rule.name()));
    scalars.groups.push_back(is_stored ? numbers_at(file_, path, numbers_of(group))
                                       : NamedNumbers{});
  }
}

SettingChanges LoadPlan::compare_settings(const Restoration& restoration) const {
  const auto given_then = [&](const std::string& path) -> std::optional<std::string> {
    const std::optional<Value> value = file_.attribute(path, hdf5::given_attribute);
    const auto* text = value ? std::get_if<std::string>(&*value) : nullptr;
    return text != nullptr ? std::optional(*text) : std::nullopt;
  };
  SettingChanges changes;
  if (keeps_settings()) return changes;
  const std::string context =
      file_.children(hdf5::optimizers_path).size() > 1 ? "optimizer " + quote(name_) + ": " : "";
  changes.add(context, numbers_of(state_.settings), numbers_of(restoration.control.settings),
              state_.given.of_options(), given_then(paths_.settings()));
  for (std::size_t index = 0; index < restoration.groups.size(); ++index) {
    const GroupEntry& group = state_.list.groups()[index];
    changes.add(context + group.context(), numbers_of(group), numbers_of(restoration.groups[index]),
                state_.given.of_group(index), given_then(paths_.group(group.name)));
  }
  return changes;
}

void LoadPlan::start(std::vector<hdf5::Slice>& slices) {
  state_.is_damaged = true;
  state_.inputs_are_checked = false;
  for (const std::size_t tensor : filters_) state_.list.take_as_filter(tensor);
  state_.list.use_views(Use::writes_weights);
  if (restoration_) restore(state_, std::move(*restoration_));
  state_.device.wait("FuseStep::load");
  Access access;  // made only now, as a restoration may allocate the windows
  std::shared_ptr<const hdf5::BlockLayout> block_layout;
  slices.reserve(slices.size() + routes_.size());
  for (const Route& route : routes_) {
    const TensorEntry& entry = state_.list.tensors()[route.tensor];
    if (!access || &access->entry() != &entry) {
      access = std::make_shared<const StateAccess>(state_, route.tensor);
      block_layout = block_layout_of(entry, Extent::weight);
    }
    if (state_.search && route.row != nullptr)
      access = std::make_shared<const StateAccess>(access->at(*route.row));
    if (access->is_coded(route.source)) access->zero(route.source);
    hdf5::Slice slice{
        .array = route.dataset, .block_layout = block_layout, .range = access->owned(route.source)};
    if (const Extent extent = access->extent_of(route.source); extent != Extent::weight)
      slice.block_layout = block_layout_of(entry, extent);
    if (route.way == Route::Way::as_is) slice.data = data_of(*access, route.source);
    if (slice.data == nullptr) slice.copy = copy_for(route, access);
    slices.push_back(std::move(slice));
  }
  if (state_.search) start_search(slices);
}

void LoadPlan::start_search(std::vector<hdf5::Slice>& slices) const {
  Search& search = *state_.search;
  if (options_.restore != Restore::weights) search.window_loss = 0;
  if (!search_) return search.start_again();
  search.numbers = *search_;
  if (moves_bounds_) search.change_objective();
  for (auto dataset = search_datasets_.begin(); const SearchArray& array : search.arrays()) {
    hdf5::Slice slice = slice_of(state_, array, false);
    slice.array = *dataset++;
    if (!slice.range.empty()) slices.push_back(std::move(slice));
  }
}

hdf5::Slice::Copy LoadPlan::copy_for(const Route& route, const Access& access) const {
  const TensorArray target = route.way == Route::Way::as_is ? route.source : TensorArray::master;
  return [access, target, stored = route.stored, fits = route.way == Route::Way::fitting_master,
          held_as = state_.list.group_of(access->entry()).options.master](const Selection& elements,
                                                                          std::byte* host) {
    const auto [part, range] = access->select(elements);
    const DataType wanted = part.type_of(target);
    std::vector<std::byte> converted;
    if (stored != wanted) {
      converted.resize(static_cast<std::size_t>(range.size() * size_of(wanted)));
      convert({converted.data(), wanted}, {host, stored}, range.size());
      host = converted.data();
    }
    if (fits) fit_masters(part, held_as, range, reinterpret_cast<float*>(host));
    part.write(target, range, host);
  };
}

void LoadPlan::finish() {
  for (const std::size_t tensor : masters_to_derive_) StateAccess(state_, tensor).refresh_master();
  for (const std::size_t tensor : averages_to_start_) StateAccess(state_, tensor).start_average();
  for (const std::size_t tensor : given_new_weights_) StateAccess(state_, tensor).follow_again();
  if (options_.restore != Restore::state) share_weights(state_);
  state_.device.wait("FuseStep::load");
  state_.is_damaged = false;
}

std::optional<hdf5::Node> LoadPlan::find(std::string_view kind, const TensorEntry& tensor) const {
  return file_.array(paths_.array(kind, tensor.name));
}

bool LoadPlan::has(std::string_view kind, const TensorEntry& tensor, DataType type,
                   Extent extent) const {
  const auto node = find(kind, tensor);
  if (!node) return false;
  if (const hdf5::ArrayType expected = array_of(tensor, extent, type);
      !node->array->has_numbers_of(expected)) {
    throw Error(tensor.context() + "its " + std::string(kind) + " is " +
                hdf5::describe(*node->array) + " in the file, expected " +
                hdf5::describe(expected));
  }
  return true;
}

std::int64_t LoadPlan::integer(const std::string& path, const std::string& name,
                               std::optional<std::int64_t> absent) const {
  const Value value =
      absent ? file_.attribute(path, name).value_or(*absent) : attribute(path, name);
  if (const auto* number = std::get_if<std::int64_t>(&value)) return *number;
  throw Error(path + ": " + name + " is " + text_of(value) + " in the file, expected an integer");
}

Value LoadPlan::attribute(const std::string& path, const std::string& name) const {
  std::optional<Value> value = file_.attribute(path, name);
  if (!value) throw Error(path + " has no attribute " + quote(name));
  return std::move(*value);
}

}  // namespace fusestep::detail
