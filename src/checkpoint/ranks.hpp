// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/config.hpp>

#if FUSESTEP_HAS_MPI
#include "exchange/communicator.hpp"
#endif

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fusestep::detail::checkpoint {

/// The processes that share a file. All but the getters is collective. It has a communicator of its
/// own, so a thread can use it while the optimizer steps.
class Ranks {
 public:
  /// This process alone, without MPI.
  Ranks() = default;
#if FUSESTEP_HAS_MPI
  /// MPI_COMM_NULL is this process alone.
  explicit Ranks(MPI_Comm comm);
  [[nodiscard]] MPI_Comm comm() const { return comm_.handle(); }
#endif

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  /// Whether a second thread of this process may make collective calls.
  [[nodiscard]] bool allows_threads() const;

  /// Runs local work. If it throws on any rank, all raise the error of the lowest such rank, as
  /// Damaged if it was that and otherwise as Error.
  void agree(const std::function<void()>& work) const;
  /// The same for work that rank 0 alone does; every rank gets its result.
  std::string from_root(const std::function<std::string()>& work) const;
  /// Element by element, modulo 2^64.
  void sum(std::vector<std::uint64_t>& values) const;

 private:
  [[nodiscard]] int minimum(int value) const;
  void broadcast(std::string& text, int root) const;

#if FUSESTEP_HAS_MPI
  Communicator comm_;
#endif
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace fusestep::detail::checkpoint
