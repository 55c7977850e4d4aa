// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <type_traits>
#include <variant>

namespace fusestep {

/// A parameter type that says where kernels run. It accepts an instance of
/// Kokkos::DefaultExecutionSpace or Kokkos::DefaultHostExecutionSpace.
class Execution {
  using Host = Kokkos::DefaultHostExecutionSpace;
  using Default = Kokkos::DefaultExecutionSpace;
  using Instance = std::conditional_t<std::is_same_v<Host, Default>, std::variant<Host>,
                                      std::variant<Host, Default>>;

 public:
  /// Keeps a copy of the instance.
  template <class Space>
    requires std::is_same_v<Space, Host> || std::is_same_v<Space, Default>
  Execution(const Space& space) : instance_(space) {}

  // Serves the library and is not part of the interface.
  [[nodiscard]] const Instance& impl_instance() const { return instance_; }

 private:
  Instance instance_;
};

}  // namespace fusestep
