// SPDX-License-Identifier: Apache-2.0
#pragma once

// An mpi4py communicator, or a process group as _process_group.py wraps it, as a Connection.

#include "bindings/python/gil.hpp"
#include "bindings/python/group_link.hpp"
#include "bindings/python/settings.hpp"
#include "comm/callback_channel.hpp"
#include "exchange/distribution.hpp"

#if FUSESTEP_HAS_MPI
#include "comm/mpi_calls.hpp"
#endif

#include <memory>

namespace fusestep::detail {

inline Messenger open_messenger(const SharedObject& group) {
  const auto transmit = [group](int tag, std::span<const LinkMessage> sends,
                                std::span<const LinkMessage> receives) {
    const auto list_of = [](std::span<const LinkMessage> messages) {
      nb::list list;
      for (const auto& [peer, data, bytes] : messages) {
        list.append(nb::make_tuple(peer, nb::steal(PyMemoryView_FromMemory(static_cast<char*>(data),
                                                                           bytes, PyBUF_WRITE))));
      }
      return list;
    };
    in_python([&] { group->attr("transmit")(tag, list_of(sends), list_of(receives)); });
  };
  const auto open_collectives = [group](const Device& device) {
    return in_python([&]() -> std::unique_ptr<Link> {
      nb::object link = group->attr("link_for")(device.gpu());
      if (link.is_none()) return nullptr;
      return std::make_unique<GroupLink>(shared(std::move(link)),
                                         nb::cast<int>(group->attr("Get_size")()));
    });
  };
  return in_python([&] {
    return Messenger{.rank = nb::cast<int>(group->attr("Get_rank")()),
                     .ranks = nb::cast<int>(group->attr("Get_size")()),
                     .identity = reinterpret_cast<std::uintptr_t>(group->ptr()),
                     .first_tag = nb::cast<int>(group->attr("open")(Messenger::tags)),
                     .transmit = transmit,
                     .open_collectives = open_collectives};
  });
}

/// Returns a function that opens a channel over `comm`, and may be called without the GIL.
inline decltype(Connection::open_channel) opener_of(nb::handle comm) {
  if (nb::hasattr(comm, "transmit")) {
    const SharedObject group = shared(nb::borrow(comm));
    return
        [group](const Tuning& /*tuning*/) { return make_callback_channel(open_messenger(group)); };
  }
  if (!nb::hasattr(comm, "py2f")) {
    refuse_value("comm", comm, "an mpi4py communicator or a process group of torch.distributed");
  }
#if FUSESTEP_HAS_MPI
  check_mpi_is_running();
#endif
  return [handle = nb::cast<std::int64_t>(comm.attr("py2f")())](const Tuning& /*tuning*/) {
    return mpi_channel_of(handle);
  };
}

inline Connection connection_from(nb::handle object) {
  Connection settings{.open_channel = opener_of(object.attr("comm"))};
  FUSESTEP_FIELDS_OF_Sharding(FUSESTEP_READ);
  return settings;
}

}  // namespace fusestep::detail
