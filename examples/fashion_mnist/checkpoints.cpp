// SPDX-License-Identifier: Apache-2.0
#include "fashion_mnist/checkpoints.hpp"

#include <fusestep/fusestep.hpp>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <utility>

namespace example {
namespace {

std::atomic<bool> signalled{false};

}  // namespace

void listen_for_requests() {
  std::signal(SIGUSR1, [](int) { signalled = true; });
}

Checkpoints::Checkpoints(std::string folder, const Ranks& ranks)
    : folder_(std::move(folder)), ranks_(ranks) {
  if (!FUSESTEP_HAS_HDF5 && !folder_.empty()) {
    throw std::runtime_error("--checkpoint needs a build with FUSESTEP_ENABLE_HDF5");
  }
}

// The signal may reach the ranks at different steps. They sum their flags, so that all of them save
// at the same step.
bool Checkpoints::requested() const {
  return !folder_.empty() && ranks_.sum(signalled.exchange(false) ? 1 : 0) > 0;
}

#if FUSESTEP_HAS_HDF5

Position Checkpoints::resume(fusestep::Optimizer& optimizer) const {
  if (folder_.empty()) return {};
  // The command line decides the settings, so that a larger --epochs stretches the schedule.
  const fusestep::LoadResult result =
      fusestep::load(optimizer, fusestep::Folder{.path = folder_}, {.keep_settings = true});
  if (!result.loaded) return {};
  const auto entry = [&](const std::string& name) {
    if (!result.values.contains(name)) throw std::runtime_error(result.path + " has no " + name);
    return static_cast<int>(std::get<std::int64_t>(result.values.at(name)));
  };
  const Position position{.epoch = entry("epoch"), .sample = entry("sample")};
  if (ranks_.rank == 0) {
    for (const auto& [path, reason] : result.passed_over) {
      std::printf("passed over %s: %s\n", path.c_str(), reason.c_str());
    }
    std::printf("resumed from %s at epoch %d, sample %d\n", result.path.c_str(), position.epoch,
                position.sample);
    std::fflush(stdout);
  }
  return position;
}

void Checkpoints::save(fusestep::Optimizer& optimizer, Position position) const {
  if (folder_.empty()) return;
  const fusestep::SaveResult result =
      fusestep::save(optimizer, fusestep::Folder{.path = folder_},
                     {.values = {{"epoch", position.epoch}, {"sample", position.sample}}});
  if (ranks_.rank == 0) {
    std::printf("saved %s\n", result.path.c_str());
    std::fflush(stdout);
  }
}

#else

Position Checkpoints::resume(fusestep::Optimizer& /*optimizer*/) const { return {}; }
void Checkpoints::save(fusestep::Optimizer& /*optimizer*/, Position /*position*/) const {}

#endif

}  // namespace example
