// SPDX-License-Identifier: Apache-2.0
#include "comm/mpi_channel.hpp"
#include "exchange/distribution.hpp"

#include <fusestep/sharding.hpp>

namespace fusestep::detail {

static_assert(Connection::from_machine == Sharding::from_machine);

Connection connection_of(const Sharding& sharding) {
  return {.open_channel =
              [comm = sharding.comm](const Tuning& tuning) {
                return std::unique_ptr<const Channel>(MpiChannel::over(comm, tuning.bucket));
              },
          .reduction = sharding.reduction,
          .clip_before_reduction = sharding.clip_before_reduction,
          .ranks_per_node = sharding.ranks_per_node,
          .broadcast_weights = sharding.broadcast_weights,
          .transport = sharding.transport,
          .gpu_aware_mpi = sharding.gpu_aware_mpi,
          .overlap = sharding.overlap,
          .reduce_each_call = sharding.reduce_each_call};
}

}  // namespace fusestep::detail
