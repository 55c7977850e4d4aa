// SPDX-License-Identifier: Apache-2.0
#include "step/checkpoint_parts.hpp"

#include "checkpoint/paths.hpp"
#if FUSESTEP_HAS_MPI
#include "exchange/communicator.hpp"
#endif

#include <algorithm>
#include <set>

namespace fusestep::detail {
namespace {

static_assert(static_cast<int>(DataType::bfloat16) ==
                  static_cast<int>(checkpoint::Element::bfloat16) &&
              static_cast<int>(DataType::uint64) == static_cast<int>(checkpoint::Element::uint64) &&
              max_rank == checkpoint::max_axes);

checkpoint::Element element_of(DataType type) { return static_cast<checkpoint::Element>(type); }

checkpoint::Slice block_of(const Shape& shape, std::string path) {
  return {.path = std::move(path),
          .shape = shape.extents,
          .order = {shape.order.begin(), shape.order.begin() + std::ssize(shape.extents)}};
}

#if FUSESTEP_HAS_MPI
MPI_Comm comm_of(const Engine& engine) {
  return engine.exchange() == nullptr ? MPI_COMM_NULL : engine.exchange()->communicator().handle();
}

bool have_same_ranks(const Engine& one, const Engine& other) {
  if (one.exchange() == nullptr || other.exchange() == nullptr) {
    return one.exchange() == other.exchange();
  }
  int likeness = MPI_UNEQUAL;
  check_mpi(MPI_Comm_compare(comm_of(one), comm_of(other), &likeness), "MPI_Comm_compare");
  return likeness == MPI_IDENT || likeness == MPI_CONGRUENT;
}

auto ranks_of(const Engine& engine) { return std::make_shared<checkpoint::Ranks>(comm_of(engine)); }
#else
bool have_same_ranks(const Engine& /*one*/, const Engine& /*other*/) { return true; }
auto ranks_of(const Engine& /*engine*/) { return std::make_shared<checkpoint::Ranks>(); }
#endif

std::string describe_location(const Location& location) {
  const std::string& path = location.impl_path();
  const auto keep = location.impl_keep();
  if (path.empty()) throw Error("the checkpoint's path is empty");
  if (path.find('\0') != std::string::npos) throw Error("the checkpoint's path holds a zero byte");
  if (!keep) return "the file is " + path + '\n';
  check_number("Folder::", "keep", *keep, limits::positive_count);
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

std::string_view kind_name(Array array) {
  switch (array) {
    case Array::first_moment: return "first_moment";
    case Array::second_moment: return "second_moment";
    case Array::max_second_moment: return "max_second_moment";
    case Array::master: return "master";
    case Array::window: return "window";
    default: return checkpoint::weight_kind;
  }
}

std::string code_order_of(const TensorEntry& tensor) {
  if (tensor.piece) return "pieces";
  std::string text = "strides";
  const auto strides = tensor.shape.strides();
  for (std::size_t axis = 0; axis < tensor.shape.extents.size(); ++axis) {
    text.append(" ").append(std::to_string(tensor.shape.extents[axis] == 1 ? 0 : strides[axis]));
  }
  return text;
}

checkpoint::Attributes membership_of(const Engine& engine, const TensorEntry& tensor) {
  return {{group_attribute, engine.catalog().group_of(tensor).name},
          {"weight_decay", std::int64_t{tensor.decays}},
          {"trust_ratio", std::int64_t{tensor.uses_trust_ratio}}};
}

std::shared_ptr<const checkpoint::Ranks> start_checkpoint(
    std::string_view call, const Optimizers& optimizers, const Location& location,
    const std::function<std::string()>& describe) {
  const auto& list = optimizers.impl_list();
  if (list.empty()) throw Error(std::string(call) + " was given no optimizer");
  const Engine* leader = &list[0].optimizer.get().impl_engine();
  for (const auto& [name, optimizer] : list) {
    if (leader->exchange() == nullptr) leader = &optimizer.get().impl_engine();
  }

  std::string facts;
  const auto check = [&] {
    facts = describe_location(location);
    std::set<std::string> names;
    std::set<const Engine*> engines;
    for (const auto& [name, optimizer] : list) {
      const Engine& engine = optimizer.get().impl_engine();
      check_name_length("optimizer", name);
      const std::string what = "optimizer " + quote(name);
      if (!names.insert(name).second || !engines.insert(&engine).second) {
        throw Error(what + " is listed twice");
      }
      if (!have_same_ranks(engine, *leader)) {
        throw Error(what + " is not sharded over the same ranks as the others in its file");
      }
      engine.check_between_steps(call);
      engine.device().wait("FuseStep::checkpoint");
      facts += what + " is listed\n";
    }
    facts += describe();
  };
  leader->agree(call, check, [&] { return facts; });
  return ranks_of(*leader);
}

checkpoint::Array array_of(const TensorEntry& tensor, DataType type) {
  return {.element = element_of(type),
          .shape = tensor.piece ? tensor.piece->global_shape : tensor.shape.extents};
}

checkpoint::Slice slice_of(const StateAccess& access, std::string path) {
  const TensorEntry& tensor = access.entry();
  checkpoint::Slice slice = block_of(tensor.shape, std::move(path));
  slice.row_offset = tensor.piece ? tensor.piece->offset : 0;
  slice.begin = access.owned().begin;
  slice.end = access.owned().end;
  return slice;
}

void convert(Numbers to, Numbers from, std::int64_t count) {
  switch (from.type) {
    case DataType::float64: return convert_from(to, from.at<double>(0), count);
    case DataType::float16: return convert_from(to, from.at<Float16>(0), count);
    case DataType::bfloat16: return convert_from(to, from.at<BFloat16>(0), count);
    default: return convert_from(to, from.at<float>(0), count);
  }
}

EntryView::EntryView(const Optimizers& optimizers, const std::string& name, const AnyView& view,
                     bool is_loaded)
    : context_("entry " + quote(name) + ": ") {
  const ViewRecord& record = view.impl_record();
  const Shape shape = shape_of(record, context_ + "the View");
  const Device device =
      device_for(record, optimizers.impl_list().front().optimizer.get().impl_engine().device());
  check_reachable(device, record, context_ + "the View");
  if (is_loaded) check_writable(record, context_ + "the View");
  array_ = {.element = element_of(record.type), .shape = shape.extents};
  slice_ = block_of(shape, checkpoint::child_path(checkpoint::entries_path, name));
  slice_.end = shape.size();
  slice_.copy = [device, is_loaded, all = Numbers{record.data, record.type}](
                    std::int64_t first, std::int64_t count, std::byte* host) {
    if (!is_loaded) return device.download(host, all.from(first).data, count * size_of(all.type));
    device.upload(all.from(first).data, host, count * size_of(all.type));
    device.wait("FuseStep::load");
  };
}

std::string describe_views(const Optimizers& optimizers,
                           const std::map<std::string, AnyView>& views, bool are_loaded) {
  std::string lines;
  for (const auto& [name, view] : views) {
    const EntryView entry(optimizers, name, view, are_loaded);
    lines += entry.context() + "the View is " + checkpoint::describe(entry.array()) + '\n';
  }
  if (!views.empty()) Kokkos::fence("FuseStep::checkpoint::entries");
  return lines;
}

}  // namespace fusestep::detail
