// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <functional>
#include <memory>
#include <string>

// A program may end without having waited for its saves. It must not lose one in silence.

namespace fusestep::detail {

/// Prints the error of a save that nobody can be told of, and makes the process's exit status 1.
void report_lost_save(const std::string& error);

/// Runs `finish` when this process exits, if the result is still alive then.
std::shared_ptr<void> finish_at_exit(std::function<void()> finish);

}  // namespace fusestep::detail
