// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "backend/backend.hpp"
#include "bindings/python/gil.hpp"
#include "comm/link.hpp"
#include "device/device.hpp"
#include "formats/data_type.hpp"
#include "plan/buckets.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <memory>
#include <string>
#include <utility>

namespace fusestep::detail {

/// A process group's own collectives, as `GroupLink` of _process_group.py offers them. The group's
/// watchdog ends a job whose collective fails or outlasts its time limit.
class GroupLink final : public Link {
 public:
  GroupLink(SharedObject link, int ranks) : link_(std::move(link)), ranks_(ranks) {}

  [[nodiscard]] int slots() const override { return collectives_under_way; }
  [[nodiscard]] bool follows_stream() const override { return true; }
  [[nodiscard]] bool is_callers() const override { return true; }

  void enqueue(const Device& device, const Collective& call) override {
    constexpr std::array names{"reduce_scatter", "all_gather", "reduce", "broadcast"};
    const bool has_all_slots = call.kind <= Collective::Kind::all_gather;
    const std::int64_t bytes = call.count * size_of(call.type) * (has_all_slots ? ranks_ : 1);
    in_group([&] {
      link_->attr("enqueue")(device.stream(), names.at(static_cast<std::size_t>(call.kind)),
                             tensor_of(device, call.data, bytes), call.type == DataType::float64,
                             call.root);
    });
  }

  void start(int /*slot*/, const Device& device, std::span<const LinkMessage> sends,
             std::span<const LinkMessage> receives) override {
    const auto list_of = [&](std::span<const LinkMessage> messages) {
      nanobind::list list;
      for (const auto& [peer, data, bytes] : messages) {
        list.append(nanobind::make_tuple(peer, tensor_of(device, data, bytes)));
      }
      return list;
    };
    in_group([&] { link_->attr("transmit")(device.stream(), list_of(sends), list_of(receives)); });
  }

 private:
  template <class Body>
  static void in_group(const Body& body) try {
    in_python(body);
  } catch (const std::exception& error) {
    throw CommunicationError(std::string("the process group failed: ") + error.what());
  }

  /// A tensor of bytes that borrows this memory.
  static nanobind::object tensor_of(const Device& device, void* data, std::int64_t bytes) {
    namespace devices = nanobind::device;
    const int gpu_type = FUSESTEP_HIP != 0 ? devices::rocm::value : devices::cuda::value;
    using Bytes = nanobind::ndarray<nanobind::pytorch, std::uint8_t>;
    return nanobind::cast(
        Bytes(data, {static_cast<std::size_t>(bytes)}, {}, {}, nanobind::dtype<std::uint8_t>(),
              device.is_host() ? devices::cpu::value : gpu_type, device.gpu().value_or(0)),
        nanobind::rv_policy::reference);
  }

  SharedObject link_;
  int ranks_;
};

}  // namespace fusestep::detail
