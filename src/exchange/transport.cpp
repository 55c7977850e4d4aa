// SPDX-License-Identifier: Apache-2.0
#include "exchange/transport.hpp"

#include "backend/runtime.hpp"
#include "comm/nccl_link.hpp"
#include "formats/hash.hpp"

#include <fusestep/config.hpp>
#include <fusestep/error.hpp>

#if FUSESTEP_HAS_MPI
#include "comm/gpu_support.hpp"
#endif

#include <cstdlib>
#include <map>
#include <string>
#include <utility>

namespace fusestep::detail {
namespace {

bool must_stage([[maybe_unused]] const Connection& connection, const Device& device,
                [[maybe_unused]] const Channel& ranks) {
#if FUSESTEP_HAS_MPI
  if (ranks.is_mpi()) {
    if (connection.gpu_aware_mpi) return !*connection.gpu_aware_mpi;
    if (!device.is_host()) return !mpi_takes_gpu_memory(backend::kind);
  }
#endif
  return !device.host_reaches_memory();
}

/// Says why NCCL cannot join these ranks, or returns nothing if it can. All ranks get one answer.
std::string obstacle_to_nccl(const Device& device, const Channel& ranks,
                             const std::vector<int>& nodes) {
  if (!has_nccl()) return "this build of FuseStep lacks it; build it with FUSESTEP_ENABLE_NCCL=ON";
  std::string place;
  ranks.agree([&] {
    // NCCL takes this variable for the machine's name.
    const char* host = std::getenv("NCCL_HOSTID");
    place = gpu_for_nccl(device);
    if (!place.empty()) place += host != nullptr ? host : std::to_string(nodes[ranks.rank()]);
  });
  std::map<std::uint64_t, int> users;
  for (int rank = 0; const std::uint64_t gpu : ranks.gather(hash_text(place))) {
    if (gpu == hash_text("")) return "rank " + std::to_string(rank) + "'s optimizer is on the host";
    if (const auto [entry, is_new] = users.try_emplace(gpu, rank); !is_new) {
      return "ranks " + std::to_string(entry->second) + " and " + std::to_string(rank) +
             " share a GPU, which NCCL refuses";
    }
    ++rank;
  }
  return {};
}

/// Returns null if the buckets are to go through the tree.
std::unique_ptr<Link> open_collectives(const Device& device, const Connection& connection,
                                       const Channel& ranks, const std::vector<int>& nodes) {
  if (connection.transport == Transport::tree) return nullptr;
  std::unique_ptr<Link> link;
  std::string obstacle;
  if (ranks.is_mpi()) {
    obstacle = obstacle_to_nccl(device, ranks, nodes);
    if (obstacle.empty() && ranks.size() > 1) link = open_nccl_link(device, ranks);
  } else {
    ranks.agree(
        "Optimizer", [&] { link = ranks.open_own_collectives(device); },
        [&] { return std::string("the optimizer is on ") + (link ? "a GPU" : "the host"); });
    if (!link) obstacle = "the optimizer is on the host, or on a SYCL device";
  }
  ranks.agree([&] {
    if (connection.transport == Transport::nccl && !obstacle.empty() && ranks.is_root()) {
      throw Error("sharding: transport is nccl, but " + obstacle);
    }
  });
  return ranks.size() > 1 ? std::move(link) : nullptr;
}

}  // namespace

Route open_route(const Device& device, const Connection& connection, const Channel& ranks,
                 const std::vector<int>& nodes) {
  Route route{.link = open_collectives(device, connection, ranks, nodes)};
  if (!route.link) {
    return {.link = ranks.open_link(), .stages_on_host = must_stage(connection, device, ranks)};
  }
  ranks.agree([&] { route.transfers = device.beside(); });
  // A bucket that starts early may have to wait for another rank's step. A wait on a GPU's stream
  // would block any call of the program's that waits for the whole device, and with it the step.
  // So the ranks first meet on the host.
  if (connection.overlap && !route.link->is_callers()) {
    route.barrier = std::make_shared<Barrier>(ranks.open_link(), ranks.rank(), ranks.size());
  }
  return route;
}

}  // namespace fusestep::detail
