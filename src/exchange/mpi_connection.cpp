// SPDX-License-Identifier: Apache-2.0
#include "comm/mpi_channel.hpp"
#include "exchange/distribution.hpp"
#include "settings/lists.hpp"

#include <fusestep/sharding.hpp>

namespace fusestep::detail {

Connection connection_of(const Sharding& sharding) {
  Connection connection{[comm = sharding.comm](const Tuning& tuning) {
    return std::unique_ptr<const Channel>(MpiChannel::over(comm, tuning.bucket));
  }};
#define FUSESTEP_COPY(field) connection.field = sharding.field;
  FUSESTEP_FIELDS_OF_Sharding(FUSESTEP_COPY);
  return connection;
}

}  // namespace fusestep::detail
