// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "support/reference.hpp"
#include "support/rig.hpp"

#include <map>
#include <string>

namespace fusestep::test {

/// The library and the reference side by side.
struct Twin : Rig {
  explicit Twin(const Problem& problem,
                const Execution& execution = Kokkos::DefaultExecutionSpace())
      : Rig(problem, execution), reference(problem) {}
  /// Only in programs that use MPI.
  Twin(const Problem& problem, const Sharding& sharding)
      : Rig(problem, sharding), reference(problem) {}

  /// Steps the library, as `measure` and `apply` if `call` has a norm or a veto.
  void step_library(const Gradients& gradients, const Call& call);
  /// Call it after the library's step.
  void step_reference(const Gradients& gradients, const Call& call);
  /// Steps both and compares them.
  Verdict step_both(const Gradients& gradients, const Call& call = {});

  /// Compares weights, state, counts and the report, to 1e-5 of the largest value that each array
  /// has held (1e-12 in fp64). Weights without a master and narrow moments may differ by their
  /// rounding. The reference then adopts the library's values, so a test must compare after every
  /// step.
  Verdict compare();
  /// Takes over the reference of the twin whose checkpoint this one has loaded.
  void succeed(const Twin& former);

  Reference reference;

 private:
  Verdict compare_report() const;
  Verdict compare_tensor(ReferenceTensor& expected);

  std::map<std::string, double> largest_;
};

}  // namespace fusestep::test
