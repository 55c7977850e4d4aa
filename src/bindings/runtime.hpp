// SPDX-License-Identifier: Apache-2.0
#pragma once

// What a caller outside C++ cannot supply itself: a running Kokkos, an execution space, a
// communicator, and the memory space of an array.

#include "backend/runtime.hpp"
#include "comm/channel.hpp"

#include <fusestep/fusestep.hpp>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace fusestep::detail {

/// A request for a part that this build leaves out.
class Unsupported : public Error {
 public:
  Unsupported(const std::string& what, const std::string& part)
      : Error(what + " needs " + part + ", which this build of FuseStep lacks; rebuild with it") {}
};

/// Where a caller's work is to run. A GPU or a stream implies the device.
struct Target {
  bool on_device = false;
  std::optional<int> gpu{};
  std::optional<backend::Stream> stream{};

  /// Targets the device and GPU on which the array lives. A GPU that is already chosen stays.
  void follow(const AnyView& array);
  void follow_weights(std::span<const Group> groups);
};

/// Gives the thread its current GPU back. Kokkos changes it at nearly every call.
class CurrentGpuGuard {
 public:
  CurrentGpuGuard() = default;
  CurrentGpuGuard(const CurrentGpuGuard&) = delete;
  CurrentGpuGuard& operator=(const CurrentGpuGuard&) = delete;
  ~CurrentGpuGuard();

 private:
  std::optional<int> former_ = backend::current_gpu();
};

/// Marks a call as under way, so that a fork or an exit can tell. Throws in a forked child that
/// cannot use the library.
class ActiveCall {
 public:
  ActiveCall();
  ActiveCall(const ActiveCall&) = delete;
  ActiveCall& operator=(const ActiveCall&) = delete;
  ~ActiveCall();
};

/// Surrounds each call from another language, and starts Kokkos if nobody has.
///
/// Kokkos allocates and waits when it first meets a stream, which would end the capture of a graph
/// on it. The work then goes to a stream that Kokkos knows, which joins the capture for this call.
class CallScope {
 public:
  explicit CallScope(const Target& target);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope();

  [[nodiscard]] const Execution& execution() const { return execution_; }

 private:
  Execution enter(const Target& target);

  ActiveCall active_;
  CurrentGpuGuard guard_;
  std::optional<backend::Stream> captured_;  // the caller's, while `joined_` stands in for it
  backend::Stream joined_ = 0;
  Execution execution_;
};

/// Installs fork handlers, so that a forked child either can step or gets an error that says why
/// not. The first library call does this; call it earlier if other code may start OpenMP's threads.
void watch_forks();

/// Finalises a Kokkos that this process's calls started. Does nothing if another thread's call is
/// still under way after `patience`.
void finalise_kokkos(std::chrono::milliseconds patience = {});

/// A record of an array whose owner says that it lives on the device, or on the host.
ViewRecord record_in(bool device_memory);

#if FUSESTEP_HAS_MPI
/// Every language names a communicator by its Fortran handle, which is a plain integer.
MPI_Comm communicator_of(std::int64_t handle);
#endif

/// Collective. `comm` is a Fortran handle.
std::unique_ptr<const Channel> mpi_channel_of(std::int64_t comm);

/// Lets a rank without an optimizer join the agreement at the start of a collective call. It calls
/// `Channel::announce_error` if there is an error, and otherwise `Channel::agree`.
void agree_without_optimizer(const Channel& ranks, const std::string& call,
                             const std::optional<std::string>& error);

}  // namespace fusestep::detail
