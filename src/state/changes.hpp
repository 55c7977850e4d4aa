// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "state/optimizer_state.hpp"

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

// Changes to a live optimizer's bindings and settings, on the host and on the device alike.

namespace fusestep::detail {

// Local:

void set_has_gradient(OptimizerState& state, std::string_view tensor, bool has_gradient);
void rebind(OptimizerState& state, std::span<const Binding> bindings);
/// Like `rebind`, for new weights that hold the old ones' values. So it is allowed while averages
/// are swapped in.
void rebind_moved(OptimizerState& state, std::span<const Binding> bindings);
/// Makes this execution space instance the default for steps, in place of the constructor's.
void move_home(OptimizerState& state, const Execution& execution);

// Collective:

/// Applies `change` to a copy of the group, and keeps the result if it is allowed.
void change_group(OptimizerState& state, std::string_view call, std::string_view name,
                  const std::function<void(GroupEntry&)>& change);
/// Makes each step read the group's learning rate from one number in device memory, which the
/// caller keeps alive. An empty `lr` restores the rule's own rate.
void bind_learning_rate(OptimizerState& state, std::string_view group, const AnyView& lr);
void set_clip_norm(OptimizerState& state, double clip_norm);
void set_loss_scale(const OptimizerState& state, double scale);
void set_steps(OptimizerState& state, std::int64_t steps);

}  // namespace fusestep::detail
