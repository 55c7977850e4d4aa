// SPDX-License-Identifier: Apache-2.0
#include "simulation.hpp"

#include <simgrid/s4u.hpp>

#include <algorithm>
#include <array>
#include <set>
#include <span>
#include <stdexcept>
#include <string>

namespace bench {
namespace {

namespace s4u = simgrid::s4u;

/// Simulates one rank as the library behaves over MPI: several buckets are under way, and one
/// thread starts a bucket's next round when its previous round has ended.
class Rank {
 public:
  Rank(const Cluster& cluster, int number) : cluster_(cluster), number_(number) {}

  void run(const std::vector<PlannedStep::Job>& jobs) {
    std::size_t started = 0;
    for (std::size_t ended = 0; ended < jobs.size();) {
      if (started < std::min(jobs.size(), ended + slots_.size())) {
        slot_of(started).rounds = jobs[started];
        start_round(started);
        ++started;
      } else if (slot_of(ended).messages.empty()) {
        ++ended;
      } else {
        const s4u::ActivityPtr message = under_way_.wait_any();
        for (std::size_t job = ended; job < started; ++job) {
          Slot& slot = slot_of(job);
          if (slot.messages.erase(message.get()) > 0 && slot.messages.empty()) start_round(job);
        }
      }
    }
  }

 private:
  struct Slot {
    std::span<const PlannedStep::Round> rounds{};
    std::set<const s4u::Activity*> messages{};
  };

  Slot& slot_of(std::size_t job) { return slots_.at(job % slots_.size()); }

  void start_round(std::size_t job) {
    Slot& slot = slot_of(job);
    if (slot.rounds.empty()) return;
    s4u::this_actor::sleep_for(cluster_.launch);
    const auto mailbox = [&](int from, int to) {
      return s4u::Mailbox::by_name(std::to_string(from) + ' ' + std::to_string(to) + ' ' +
                                   std::to_string(job % slots_.size()));
    };
    const auto add = [&](const s4u::CommPtr& message) {
      slot.messages.insert(message.get());
      under_way_.push(message);
    };
    for (const auto& [peer, bytes] : slot.rounds.front().receives) {
      add(mailbox(peer, number_)->get_async());
    }
    for (const auto& [peer, bytes] : slot.rounds.front().sends) {
      add(mailbox(number_, peer)->put_async(this, static_cast<std::uint64_t>(bytes)));
    }
    slot.rounds = slot.rounds.subspan(1);
  }

  Cluster cluster_;
  int number_;
  std::array<Slot, fusestep::detail::buckets_under_way> slots_;
  s4u::ActivitySet under_way_;
};

/// Builds the simulated hosts and links. Only ranks that exchange messages get a route.
std::vector<s4u::Host*> build(s4u::NetZone& zone, const Cluster& cluster,
                              const std::vector<PlannedStep::Jobs>& jobs) {
  const int ranks = static_cast<int>(jobs.size());
  std::vector<s4u::Host*> hosts;
  std::vector<std::array<const s4u::Link*, 2>> links;  // to the network, and within the node
  for (int rank = 0; rank < ranks; ++rank) {
    const auto link = [&](const char* kind, double rate) {
      return zone.add_split_duplex_link(kind + std::to_string(rank), rate)
          ->set_latency(cluster.latency / 2);
    };
    hosts.push_back(zone.add_host(std::to_string(rank), 1e9));
    links.push_back({link("network ", cluster.link_rate), link("node ", cluster.node_rate)});
  }
  for (int rank = 0; rank < ranks; ++rank) {
    std::set<int> peers;
    for (const auto* direction : {&jobs[rank].reduce, &jobs[rank].gather}) {
      for (const PlannedStep::Job& job : *direction) {
        for (const PlannedStep::Round& round : job) {
          for (const PlannedStep::Transfer& sent : round.sends) peers.insert(sent.peer);
        }
      }
    }
    for (const int peer : peers) {
      const std::size_t kind = cluster.share_a_node(rank, peer) ? 1 : 0;
      zone.add_route(hosts[rank], hosts[peer],
                     {{links[rank].at(kind), s4u::LinkInRoute::Direction::UP},
                      {links[peer].at(kind), s4u::LinkInRoute::Direction::DOWN}},
                     false);
    }
  }
  zone.seal();
  return hosts;
}

}  // namespace

double simulate(const Cluster& cluster, const PlannedStep& plan) {
  s4u::Engine engine("fusestep");
  xbt_log_control_set("root.threshold:warning");
  // Flows share links fairly, with none of TCP's overheads. Events 0.1 us apart count as one.
  for (const char* setting : {"network/model:CM02", "network/TCP-gamma:0", "network/crosstraffic:0",
                              "precision/timing:1e-7", "contexts/stack-size:128"}) {
    s4u::Engine::set_config(setting);
  }
  std::vector<PlannedStep::Jobs> jobs;
  jobs.reserve(plan.grid.ranks());
  for (int rank = 0; rank < plan.grid.ranks(); ++rank) jobs.push_back(plan.jobs_of(rank));

  const std::vector<s4u::Host*> hosts =
      build(*engine.get_netzone_root()->add_netzone_full("cluster"), cluster, jobs);
  const s4u::BarrierPtr decision = s4u::Barrier::create(hosts.size());
  int finished = 0;
  for (int number = 0; number < plan.grid.ranks(); ++number) {
    engine.add_actor("rank", hosts[number], [&, number] {
      Rank rank(cluster, number);
      rank.run(jobs[number].reduce);
      decision->wait();
      rank.run(jobs[number].gather);
      ++finished;
    });
  }
  engine.run();
  if (finished != plan.grid.ranks()) throw std::runtime_error("the itinerary blocks");
  return s4u::Engine::get_clock();
}

}  // namespace bench
