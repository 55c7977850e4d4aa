// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <functional>

namespace example {

struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return end - begin; }
  /// Cuts the range into `parts` pieces, whose sizes differ by at most one, and returns piece
  /// `index`.
  [[nodiscard]] Range part(int index, int parts) const {
    const auto edge = [&](long long i) { return begin + static_cast<int>(size() * i / parts); };
    return {.begin = edge(index), .end = edge(index + 1)};
  }
};

/// The processes of MPI_COMM_WORLD, or the only one in a build without MPI.
struct Ranks {
  int rank = 0;
  int count = 1;
  bool allows_threads = false;  ///< whether a second thread may call MPI

  [[nodiscard]] double sum(double value) const;
};

/// Runs `program` with MPI and Kokkos started, and turns an exception into a message and status 1.
int run(int argc, char** argv, const std::function<int(const Ranks&, int, char**)>& program);

}  // namespace example
