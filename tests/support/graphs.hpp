// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/rig.hpp"
#include "support/tuned.hpp"

#include <functional>
#include <vector>

namespace fusestep::test {

using Replay = std::function<void()>;

/// Captures graphs on the default instance, for optimizers that are built during its life. On a
/// device they are the runtime's own. On the host a list of the launches stands in for one.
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

/// All that a caller may do between two replays of a step, and the gradients for the second. Call
/// 4 has an overflow.
void change_things(Rig& rig, const Problem& problem, int call);

}  // namespace fusestep::test
