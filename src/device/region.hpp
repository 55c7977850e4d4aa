// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <Kokkos_Core.hpp>

#include <string>

namespace fusestep::detail {

/// A stage that Kokkos Tools time by name, for as long as this object lives.
class Region {
 public:
  explicit Region(const std::string& name) { Kokkos::Profiling::pushRegion(name); }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() { Kokkos::Profiling::popRegion(); }
};

}  // namespace fusestep::detail

/// Makes the rest of the scope the region "FuseStep::<name>". The string is static, as a step must
/// not allocate.
#define FUSESTEP_REGION(name) FUSESTEP_REGION_AT(name, __LINE__)
#define FUSESTEP_REGION_AT(name, line) FUSESTEP_NUMBERED_REGION(name, line)
#define FUSESTEP_NUMBERED_REGION(name, line)                      \
  static const std::string region_name_##line("FuseStep::" name); \
  const ::fusestep::detail::Region region_##line(region_name_##line)
