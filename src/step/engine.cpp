// SPDX-License-Identifier: Apache-2.0
#include "step/engine.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <utility>

namespace fusestep::detail {

/// Everything that adding groups changes, built apart so that a failure changes nothing.
struct Engine::Addition {
  Catalog catalog;
  std::vector<double> matrix_loads;
  std::vector<Store> stores{};
  TableSet tables{};
};

Engine::Engine(const Device& device, std::unique_ptr<Exchange> exchange,
               std::span<const Group> groups, const Options& options)
    : device_(device),
      home_(device.execution()),
      exchange_(std::move(exchange)),
      role_(exchange_ ? exchange_->role() : Role{}),
      settings_(step_settings_of(options)),
      has_windows_(options.accumulation.calls > 1) {
  const auto check = [&] {
    check_step_settings(settings_);
    if (role_.clips_before_reduction && !options.clip_norm) {
      throw Error("sharding: clip_before_reduction is set, expected Options::clip_norm with it");
    }
    Control control{.settings = settings_};
    if (settings_.scales_loss) control.counters.loss_scale = settings_.loss_scaling.initial;
    control.counters.overflows_left = settings_.loss_scaling.hysteresis;
    tables_ = TableSet(device_, {.control = control});
  };
  agree("Optimizer", check,
        [&] { return describe_fields("option ", step_settings_fields(), &settings_); });
  add_groups("Optimizer", groups);
}

void Engine::check_between_steps(std::string_view call) const {
  if (awaits_apply_) throw Error(std::string(call) + " was called after measure, expected apply");
}

void Engine::check_undamaged(std::string_view call) const {
  if (damaged_) {
    throw Error(std::string(call) +
                " is refused: a load failed half-way, so the state is mixed; load again first");
  }
}

Engine::Addition Engine::prepare_addition(std::span<const Group> groups) const {
  Addition addition{.catalog = catalog_.with(device_, groups), .matrix_loads = matrix_loads_};
  const Catalog& catalog = addition.catalog;
  const std::size_t count = catalog.tensors().size();
  TableContents contents{.control = read_control(),
                         .tensors = tables_.tensors.read(device_),
                         .bindings = catalog.bindings(),
                         .progress = tables_.progress.read(device_),
                         .owned_sizes = std::vector<std::int64_t>(count),
                         .sizes = std::vector<std::int64_t>(count),
                         .sharded = exchange_ != nullptr};
  contents.progress.resize(count);
  for (const GroupEntry& group : catalog.groups()) {
    contents.groups.push_back(group.record());
    contents.kinds.push_back(kind_of(group.rule));
  }

  for (std::int32_t index = 0; const TensorEntry& tensor : catalog.tensors()) {
    if (catalog.is_matrix(tensor)) contents.matrices[index] = tensor.matrix_shape();
    ++index;
  }

  addition.stores =
      make_stores(device_, catalog, role_, settings_, contents.tensors, addition.matrix_loads);
  for (Store& store : addition.stores) {
    if (has_windows_) store.window = make_window(device_, store, contents.tensors);
  }
  for (const auto* stores : {&stores_, &std::as_const(addition.stores)}) {
    for (const Store& store : *stores) {
      for (std::size_t k = 0; k < store.tensors.size(); ++k) {
        contents.owned_sizes[store.tensors[k]] = store.partition.owned(k, store.shard).size();
        contents.sizes[store.tensors[k]] = store.partition.size(k);
      }
    }
  }
  addition.tables = TableSet(device_, std::move(contents));
  if (exchange_) exchange_->reserve(device_, count);
  return addition;
}

std::string Engine::describe(const Addition& addition) const {
  std::string lines =
      addition.catalog.describe(catalog_.groups().size(), catalog_.tensors().size());
  if (!role_.storage) return lines;
  for (const Store& store : addition.stores) {
    for (std::size_t k = 0; k < store.tensors.size() && store.replicated; ++k) {
      lines += addition.catalog.tensors()[store.tensors[k]].context() +
               "its position in the flat storage is " + to_text(store.partition.position(k)) + '\n';
    }
    if (store.replicated) {
      lines += "the extent of the flat storage is " + to_text(store.partition.extent()) + '\n';
    }
  }
  return lines;
}

/// Every rank sees the same rows here, so all throw alike.
void Engine::check_pieces_cover(const Catalog& catalog) const {
  for (const TensorEntry& tensor :
       std::span(catalog.tensors()).subspan(catalog_.tensors().size())) {
    if (!tensor.piece) continue;
    if (role_.clips_before_reduction) {
      throw Error(tensor.context() +
                  "it is a piece, expected only replicated tensors with clip_before_reduction");
    }
    const Range own{tensor.piece->offset, tensor.piece->offset + tensor.shape.extents[0]};
    const std::vector<Range> rows = exchange_ ? exchange_->gather(own) : std::vector{own};
    std::vector<std::size_t> ranks;
    for (std::size_t rank = 0; rank < rows.size(); ++rank) {
      if (!rows[rank].empty()) ranks.push_back(rank);
    }
    std::stable_sort(ranks.begin(), ranks.end(),
                     [&](auto a, auto b) { return rows[a].begin < rows[b].begin; });
    std::int64_t covered = 0;
    for (const std::size_t rank : ranks) {
      if (rows[rank].begin != covered) {
        throw Error(tensor.context() + "the piece of rank " + std::to_string(rank) +
                    " has offset " + to_text(rows[rank].begin) + ", expected " + to_text(covered) +
                    ": pieces must neither overlap nor leave a gap");
      }
      covered = rows[rank].end;
    }
    if (covered != tensor.piece->global_shape[0]) {
      throw Error(tensor.context() + "the pieces of all ranks cover " + to_text(covered) +
                  " rows, expected the " + to_text(tensor.piece->global_shape[0]) +
                  " of the global shape");
    }
  }
}

void Engine::add_groups(std::string_view call, std::span<const Group> groups) {
  Addition addition;
  const auto prepare = [&] {
    check_between_steps(call);
    addition = prepare_addition(groups);
    stores_.reserve(stores_.size() + addition.stores.size());
  };
  agree(call, prepare, [&] { return describe(addition); });
  check_pieces_cover(addition.catalog);

  device_.wait("FuseStep::Optimizer::replace_tables");
  const std::size_t first_tensor = catalog_.tensors().size();
  catalog_ = std::move(addition.catalog);
  tables_ = std::move(addition.tables);
  matrix_loads_ = std::move(addition.matrix_loads);
  if (!folded_.empty()) folded_.resize(catalog_.tensors().size());
  for (Store& store : addition.stores) {
    if (store.replicated && role_.broadcasts_weights) {
      exchange_->broadcast(device_, store.partition, callers_arrays(store, false));
    }
    stores_.push_back(std::move(store));
  }
  launch_refresh_masters(device_, tables_.owned(), {.end = tables_.owned_chunks()},
                         static_cast<std::int64_t>(first_tensor));
  device_.wait("FuseStep::Optimizer::ready");
}

void Engine::upload_bindings(Range changed) const {
  if (changed.empty()) return;
  const auto first = static_cast<std::size_t>(changed.begin);
  device_.store(tables_.bindings.data() + first, &catalog_.bindings()[first],
                changed.size() * std::int64_t{sizeof(BindingRecord)});
}

/// A graph that holds a change of bindings makes it again at each replay, unseen by the host.
bool Engine::knows_device_bindings() {
  bindings_were_captured_ = bindings_were_captured_ || device_.is_capturing();
  return !bindings_were_captured_;
}

void Engine::set_has_gradient(std::string_view tensor, bool has_gradient) {
  check_between_steps("set_has_gradient");
  upload_bindings(catalog_.set_has_gradient(tensor, has_gradient, knows_device_bindings()));
}

void Engine::rebind(std::span<const Binding> bindings) {
  check_between_steps("rebind");
  upload_bindings(catalog_.rebind(device_, bindings, knows_device_bindings()));
}

void Engine::bind_learning_rate(std::string_view group, const AnyView& lr) {
  check_scalar(device_, lr.impl_record(), false, "lr");
  change_group("bind_learning_rate", group,
               [&](GroupEntry& entry) { entry.lr = DeviceScalar::of(lr); });
}

void Engine::move_home(const Execution& execution) {
  if (execution.impl_instance() == home_.impl_instance()) return;
  device_.use(execution);
  home_ = execution;
}

void Engine::change_group(std::string_view call, std::string_view name,
                          const std::function<void(GroupEntry&)>& change) {
  std::size_t index = 0;
  GroupEntry group{.name = {}, .rule = Adam{}, .options = {}};
  const auto check = [&] {
    index = catalog_.find_group(name);
    group = catalog_.groups()[index];
    change(group);
    group.check_change_from(catalog_.groups()[index]);
  };
  agree(call, check, [&] { return group.describe(); });
  catalog_.replace_group(index, group);
  store_on_device(device_, tables_.groups.data() + index, group.record());
}

void Engine::set_clip_norm(double clip_norm) {
  const auto check = [&] {
    check_number("", "clip_norm", clip_norm, limits::threshold);
    if (!settings_.measures) {
      throw Error(
          "set_clip_norm: this optimizer does not measure its gradients, expected one built with "
          "clip_norm, loss_scaling or skip_non_finite");
    }
  };
  agree("set_clip_norm", check, [&] { return "clip_norm is " + to_text(clip_norm); });
  settings_.clip_norm = clip_norm;
  store_on_device(device_, &tables_.control.data()->settings.clip_norm, clip_norm);
}

}  // namespace fusestep::detail
