// SPDX-License-Identifier: Apache-2.0
#pragma once

// An mpi4py communicator, or a process group as _process_group.py wraps it, as a Connection.

#include "bindings/python/gil.hpp"
#include "bindings/python/settings.hpp"
#include "comm/callback_channel.hpp"
#include "exchange/distribution.hpp"

#if FUSESTEP_HAS_MPI
#include "comm/mpi_calls.hpp"
#endif

#include <memory>

namespace fusestep::detail {

/// Returns `body()`, which uses Python, from any thread.
template <class Body>
auto in_python(const Body& body) {
  PyGILState_STATE state{};
  take_gil([&] { state = PyGILState_Ensure(); });
  const auto release = [](const PyGILState_STATE* held) { PyGILState_Release(*held); };
  const std::unique_ptr<PyGILState_STATE, decltype(release)> guard(&state, release);
  try {
    return body();
  } catch (const nb::python_error& error) {
    throw Error(nb::str(error.value()).c_str());
  }
}

inline Messenger open_messenger(const std::shared_ptr<nb::object>& group) {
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
  return in_python([&] {
    return Messenger{.rank = nb::cast<int>(group->attr("Get_rank")()),
                     .ranks = nb::cast<int>(group->attr("Get_size")()),
                     .identity = reinterpret_cast<std::uintptr_t>(group->ptr()),
                     .first_tag = nb::cast<int>(group->attr("open")(Messenger::tags)),
                     .transmit = transmit};
  });
}

/// Returns a function that opens a channel over `comm`, and may be called without the GIL.
inline decltype(Connection::open_channel) opener_of(nb::handle comm) {
  if (nb::hasattr(comm, "transmit")) {
    const std::shared_ptr<nb::object> group(new nb::object(nb::borrow(comm)), [](nb::object* held) {
      if (nb::is_alive()) in_python([&] { held->reset(); });
      held->release();
      delete held;
    });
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
  FUSESTEP_READ(reduction)
  FUSESTEP_READ(clip_before_reduction)
  FUSESTEP_READ(ranks_per_node)
  FUSESTEP_READ(hierarchical)
  FUSESTEP_READ(broadcast_weights)
  FUSESTEP_READ(transport)
  FUSESTEP_READ(gpu_aware_mpi)
  FUSESTEP_READ(overlap)
  FUSESTEP_READ(reduce_each_call)
  return settings;
}

}  // namespace fusestep::detail
