// SPDX-License-Identifier: Apache-2.0
#include "copy.hpp"

#include "model.hpp"

#include "formats/weights.hpp"

namespace bench {

std::int64_t weight_traffic(std::int64_t bytes, fusestep::Master master) {
  // A weight that has an fp32 master is only written.
  return (master == fusestep::Master::float32 ? 1 : 2) * bytes +
         2 * fusestep::detail::master_bytes(master);
}

Copy::Copy(std::int64_t most_traffic)
    : source_("bench::source", static_cast<std::size_t>(most_traffic / 2)),
      target_("bench::target", source_.size()) {
  fill_randomly(source_.data(), most_traffic / 8, DataType::float32);
}

void Copy::run(std::int64_t traffic) const {
  // Kokkos hands a copy between contiguous Views to the runtime.
  const std::pair<std::int64_t, std::int64_t> part{0, traffic / 2};
  Kokkos::deep_copy(Space{}, Kokkos::subview(target_, part), Kokkos::subview(source_, part));
}

}  // namespace bench
