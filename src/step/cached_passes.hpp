// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "kernels/rule_kind.hpp"
#include "state/device_tables.hpp"

#include <cstdint>
#include <memory>
#include <vector>

namespace fusestep::detail {

/// For a CPU without sharding: a thread takes a few small tensors through all their passes before
/// it starts the next few. So only the first sweep reads them from memory.
class CachedPasses {
 public:
  /// The largest tensor that may be in such a batch, among others of so many elements in all. It is
  /// 0 for a form that would not gain.
  static std::int64_t largest_tensor(const Device& device, const RuleForm& form,
                                     DataType arithmetic, std::int64_t elements);

  CachedPasses(const Device& device, const Batch& batch, const TableContents& contents);
  void run(const Device& device, const Tables& tables) const;

 private:
  std::unique_ptr<const Device> on_thread_;
  std::vector<Batch> parts_;
  std::vector<Chunk> costs_;  // of each part
};

}  // namespace fusestep::detail
