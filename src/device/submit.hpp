// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "../plan/chunks.hpp"

#include <climits>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace fusestep::detail {

class Device;

/// A launch of a kernel whose type is hidden. So the code that shares work out among a CPU's
/// threads is compiled once, and not for each kernel.
struct Launch {
  using OnThread = void (*)(const void* kernel, Range items, int thread);

  const std::string* label;
  std::span<const std::byte> kernel;
  std::int64_t items;
  OnThread on_thread = nullptr;
  /// If set, this enqueues the kernel, and the members below are not used.
  void (*enqueue)(const Device&, const Launch&) = nullptr;
  const Chunk* chunks = nullptr;  ///< the items, if their cost differs
  std::int64_t most_threads = INT_MAX;
};

/// Runs the kernel, or enqueues it on a GPU.
void run(const Device& device, const Launch& launch);
/// Does what `run` does, unless the device's Tuning has a `launcher`.
void submit(const Device& device, const Launch& launch);

}  // namespace fusestep::detail
