// SPDX-License-Identifier: Apache-2.0
// The stateless entries: tables built for one call around the caller's own moments.

#include "step/kernels.hpp"
#include "step/settings.hpp"
#include "step/table_set.hpp"
#include "step/view_checks.hpp"

#include <fusestep/multi_tensor.hpp>

#include <array>
#include <string>
#include <utility>

namespace fusestep {
namespace detail {
namespace {

constexpr std::array list_roles{"gradient", "weight", "first moment", "second moment"};

void check_lists(const std::string& context, const std::vector<ViewList>& lists,
                 std::size_t expected) {
  if (lists.size() != expected) {
    throw Error(context + "there are " + std::to_string(lists.size()) + " lists, expected " +
                std::to_string(expected));
  }
  for (std::size_t list = 1; list < expected; ++list) {
    if (lists[list].impl_views().size() != lists[0].impl_views().size()) {
      throw Error(context + "the " + list_roles.at(list) + " list has " +
                  std::to_string(lists[list].impl_views().size()) + " tensors, expected " +
                  std::to_string(lists[0].impl_views().size()) + " as in the gradient list");
    }
  }
}

/// Checks the lists and enters their tensors in `contents`.
void enter_tensors(const Device& device, const std::string& context,
                   const std::vector<ViewList>& lists, TableContents& contents) {
  const std::size_t count = lists[0].impl_views().size();
  const auto view_at = [&](std::size_t list, std::size_t tensor) -> const ViewRecord& {
    return lists[list].impl_views()[tensor].impl_record();
  };
  const auto name_at = [&](std::size_t list, std::size_t tensor) {
    return std::string(list_roles.at(list)) + " " + std::to_string(tensor);
  };
  AddressMap written;
  const auto check_apart = [&](std::size_t list, std::size_t tensor) {
    const ViewRecord& view = view_at(list, tensor);
    const std::int64_t bytes = contents.sizes[tensor] * size_of(view.type);
    if (const auto other = written.overlap(view.data, bytes)) {
      const auto index = static_cast<std::size_t>(*other);
      throw Error(context + name_at(list, tensor) + " overlaps " +
                  name_at(index / count, index % count) + ", expected separate memory");
    }
    if (list > 0)
      written.insert(view.data, bytes, static_cast<std::int32_t>(list * count + tensor));
  };

  for (std::size_t tensor = 0; tensor < count; ++tensor) {
    const ViewRecord& weight = view_at(1, tensor);
    const Shape shape = check_weight(device, weight, context + name_at(1, tensor));
    contents.sizes.push_back(shape.size());
    TensorRecord record{.weight_type = weight.type,
                        .gradient_type = view_at(0, tensor).type,
                        .moment_type = view_at(2, tensor).type};
    for (std::size_t list = 0; list < lists.size(); ++list) {
      const ViewRecord& view = view_at(list, tensor);
      const std::string what = context + name_at(list, tensor);
      check_alike(device, view, shape, what);
      check_companion_type(view, weight.type, what);
      if (list > 0) check_apart(list, tensor);
      if (list < 2) continue;
      check_writable(view, what);
      check_type(view, record.moment_type, what);
      record.moments[list - 2] = view.data;
    }
    contents.tensors.push_back(record);
    contents.bindings.push_back(
        {.weight = weight.data, .gradient = view_at(0, tensor).data, .has_gradient = 1});
  }
  for (std::size_t tensor = 0; tensor < count; ++tensor) check_apart(0, tensor);
  contents.owned_sizes = contents.sizes;
}

void step_once(const std::string& context, const Execution& execution, std::int64_t chunk_size,
               const AnyView& noop_flag, const std::vector<ViewList>& lists, const Rule& rule,
               std::int64_t step) {
  const Device device(execution);
  const GroupEntry group{.name = {}, .rule = rule, .options = {}};
  check_number(context, "chunk_size", chunk_size, limits::positive_count);
  check_number(context, "step", step, limits::positive_count);
  check_fields(context, group.kind().fields, &rule.impl_settings());
  check_scalar(device, noop_flag.impl_record(), true, context + "noop_flag");
  check_lists(context, lists, 2 + static_cast<std::size_t>(group.kind().moment_count));

  TableContents contents{.groups = {group.record()}, .kinds = {kind_of(rule)}};
  enter_tensors(device, context, lists, contents);
  contents.progress.assign(contents.tensors.size(), Progress{.steps = step - 1});
  const TableSet tables(device, std::move(contents));
  launch_open_and_decide(device, tables.control.data(), {.overflow = DeviceScalar::of(noop_flag)});
  tables.prepare(device);
  tables.update(device, {});
  device.wait("FuseStep::multi_tensor::free_tables");
}

}  // namespace
}  // namespace detail

void multi_tensor_adam(const Execution& execution, std::int64_t chunk_size,
                       const AnyView& noop_flag, const std::vector<ViewList>& lists, double lr,
                       double beta1, double beta2, double eps, std::int64_t step, int mode,
                       int bias_correction, double weight_decay) {
  const std::string context = "multi_tensor_adam: ";
  detail::check_number(context, "mode", std::int64_t{mode}, detail::limits::flag);
  detail::check_number(context, "bias_correction", std::int64_t{bias_correction},
                       detail::limits::flag);
  const Adam adam{.lr = lr,
                  .beta1 = beta1,
                  .beta2 = beta2,
                  .eps = eps,
                  .weight_decay = weight_decay,
                  .decoupled_decay = mode == 1,
                  .bias_correction = bias_correction == 1};
  detail::step_once(context, execution, chunk_size, noop_flag, lists, adam, step);
}

void multi_tensor_lion(const Execution& execution, std::int64_t chunk_size,
                       const AnyView& noop_flag, const std::vector<ViewList>& lists, double lr,
                       double beta1, double beta2, std::int64_t step, double weight_decay) {
  const Lion lion{.lr = lr, .beta1 = beta1, .beta2 = beta2, .weight_decay = weight_decay};
  detail::step_once("multi_tensor_lion: ", execution, chunk_size, noop_flag, lists, lion, step);
}

}  // namespace fusestep
