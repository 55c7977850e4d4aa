// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/parts.hpp"

#include "hdf5/bytes/io_tuning.hpp"

#include <algorithm>
#include <set>

namespace fusestep::detail {
namespace {

std::string describe_location(const Location& location) {
  const std::string& path = location.impl_path();
  const auto keep = location.impl_keep();
  if (path.empty()) throw Error("the checkpoint's path is empty");
  if (path.find('\0') != std::string::npos) throw Error("the checkpoint's path holds a zero byte");
  if (!keep) return "the file is " + path + '\n';
  check_number("the folder's ", "keep", *keep, limits::positive_count);
  return "the folder is " + path + ", keeping " + std::to_string(*keep) + '\n';
}

template <class From>
void convert_from(Numbers to, const From* from, std::int64_t count) {
  if (to.type == DataType::float64) {
    std::copy_n(from, count, to.at<double>(0));
  } else {
    std::transform(from, from + count, to.at<float>(0),
                   [](From x) { return static_cast<float>(x); });
  }
}

}  // namespace

std::string code_order_of(const TensorEntry& tensor) {
  if (tensor.piece) return "pieces";
  std::string text = "strides";
  const auto strides = tensor.layout.strides();
  for (std::size_t axis = 0; axis < tensor.layout.extents.size(); ++axis) {
    text.append(" ").append(std::to_string(tensor.layout.extents[axis] == 1 ? 0 : strides[axis]));
  }
  return text;
}

hdf5::Attributes membership_of(const OptimizerState& state, const TensorEntry& tensor) {
  return {{group_attribute, state.list.group_of(tensor).name},
          {"weight_decay", std::int64_t{tensor.decays}},
          {"trust_ratio", std::int64_t{tensor.uses_trust_ratio}}};
}

std::shared_ptr<const Channel> start_checkpoint(std::string_view call, const Optimizers& optimizers,
                                                const Location& location,
                                                const std::function<std::string()>& describe) {
  const auto& list = optimizers.impl_list();
  if (list.empty()) throw Error(std::string(call) + " was given no optimizer");
  const OptimizerState* leader = &list[0].optimizer.get().impl_engine().state;
  for (const auto& [name, optimizer] : list) {
    if (!leader->distribution().is_sharded) leader = &optimizer.get().impl_engine().state;
  }

  std::string facts;
  const auto check = [&] {
    facts = describe_location(location);
    std::set<std::string> names;
    std::set<const OptimizerState*> states;
    for (const auto& [name, optimizer] : list) {
      const OptimizerState& state = optimizer.get().impl_engine().state;
      check_name_length("optimizer", name);
      const std::string what = "optimizer " + quote(name);
      if (!names.insert(name).second || !states.insert(&state).second) {
        throw Error(what + " is listed twice");
      }
      if (!state.channel().has_ranks_of(leader->channel())) {
        throw Error(what + " is not sharded over the same ranks as the others in its file");
      }
      state.check_between_steps(call);
      state.device.wait("FuseStep::checkpoint");
      facts += what + " is listed\n";
    }
    facts += describe();
  };
  leader->channel().agree(call, check, [&] { return facts; });
  return leader->channel().duplicate();
}

hdf5::ArrayType array_of(const SearchArray& array) {
  return {.element = DataType::float64, .shape = array.shape};
}

hdf5::Slice slice_of(const OptimizerState& state, const SearchArray& array, bool saves) {
  if (saves && !array.is_divided && !state.channel().is_root()) return {};
  hdf5::Slice slice{
      .block_layout = hdf5::BlockLayout{.array = array.shape, .block = array.shape}.shared(),
      .range = array.owned};
  if (!array.is_divided || state.device.host_reaches_memory()) {
    slice.data = reinterpret_cast<std::byte*>(array.data);
    return slice;
  }
  slice.copy = [&device = state.device, array, saves](const Selection& elements, std::byte* host) {
    elements.for_each_run([&](Range run, std::int64_t done) {
      constexpr std::int64_t size = sizeof(double);
      double* own = array.data + (run.begin - array.owned.begin);
      if (saves) return device.download(host + done * size, own, run.size() * size);
      device.upload(own, host + done * size, run.size() * size);
    });
  };
  return slice;
}

hdf5::ArrayType array_of(const TensorEntry& tensor, Extent extent, DataType type) {
  if (extent != Extent::weight) return {.element = type, .shape = tensor.layout_of(extent).extents};
  return {.element = type, .shape = tensor.whole_extents(), .is_complex = tensor.layout.is_complex};
}

std::shared_ptr<const hdf5::BlockLayout> block_layout_of(const Layout& layout,
                                                         const PieceEntry* piece) {
  return hdf5::BlockLayout{
      .array = piece != nullptr ? piece->global_shape : layout.extents,
      .block = layout.extents,
      .order = {layout.order.begin(), layout.order.begin() + std::ssize(layout.extents)},
      .offsets = piece != nullptr ? piece->offsets : hdf5::Shape()}
      .shared();
}

std::shared_ptr<const hdf5::BlockLayout> block_layout_of(const TensorEntry& tensor, Extent extent) {
  return block_layout_of(tensor.layout_of(extent),
                         extent == Extent::weight ? tensor.piece.get() : nullptr);
}

std::byte* data_of(const StateAccess& access, TensorArray array) {
  if (!hdf5::io_tuning().direct) return nullptr;
  return static_cast<std::byte*>(access.host_pointer(array, access.owned(array)));
}

void convert(Numbers to, Numbers from, std::int64_t count) {
  switch (from.type) {
    case DataType::float64: return convert_from(to, from.at<double>(0), count);
    case DataType::float16: return convert_from(to, from.at<Float16>(0), count);
    case DataType::bfloat16: return convert_from(to, from.at<BFloat16>(0), count);
    default: return convert_from(to, from.at<float>(0), count);
  }
}

}  // namespace fusestep::detail
