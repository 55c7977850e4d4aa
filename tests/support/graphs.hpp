// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <functional>
#include <vector>

namespace fusestep::test {

using Replay = std::function<void()>;

/// Captures graphs on the default execution space instance, for optimizers that are built while
/// this object lives. On a device they are real graphs. On the host a list of the launches stands
/// in for a graph.
class Graphs {
 public:
  explicit Graphs(detail::Tuning tuning = {});

  /// Nothing that `action` enqueues runs before the replay.
  Replay capture(const std::function<void()>& action);

 private:
  detail::Tuning with_stand_in(detail::Tuning tuning);

  bool is_capturing_ = false;
  std::vector<Replay> launches_;
  Tuned tuned_;
};

/// Makes the changes that a caller may make between two replays of a step, and loads the gradients
/// for the next replay. If the problem clips, those of call 4 hold an infinity.
void change_things(Rig& rig, const Problem& problem, int call);

}  // namespace fusestep::test
