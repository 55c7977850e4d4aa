// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "common/ranks.hpp"

#include <fusestep/optimizer.hpp>

#include <string>

namespace example {

/// The next sample to train on.
struct Position {
  int epoch = 1;
  int sample = 0;
};

/// From now on SIGUSR1 asks for a checkpoint, instead of ending the process.
void listen_for_requests();

/// A run's folder of checkpoints. With an empty name it does nothing. All calls are collective.
class Checkpoints {
 public:
  Checkpoints(std::string folder, const Ranks& ranks);

  /// Loads the newest checkpoint, if there is one.
  Position resume(fusestep::Optimizer& optimizer) const;
  void save(fusestep::Optimizer& optimizer, Position position) const;
  /// Whether SIGUSR1 has reached any rank since the last call.
  [[nodiscard]] bool requested() const;

 private:
  std::string folder_;
  Ranks ranks_;
};

}  // namespace example
