// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <mpi.h>

#include <optional>
#include <string>
#include <string_view>

namespace fusestep::detail {

/// Throws unless it is. Most of MPI's functions would abort the process instead.
void check_mpi_is_running();

/// Throws an Error with MPI's text unless `status` is MPI_SUCCESS.
void check_mpi(int status, const char* function);

/// Owns an MPI communicator whose failures are returned, not fatal.
class Communicator {
 public:
  /// A duplicate of the caller's, so that neither sees the other's messages.
  static Communicator duplicate(MPI_Comm comm);

  Communicator() = default;
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  [[nodiscard]] MPI_Comm handle() const { return comm_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  [[nodiscard]] Communicator split(int color, int key) const;
  [[nodiscard]] Communicator split_by_machine() const;
  [[nodiscard]] int lowest(int value) const;
  [[nodiscard]] std::string text_of(int root, std::string text) const;

  /// Returns if no rank has a `failure` and all are in the same `call` with the same lines of
  /// `facts`. Otherwise all throw the same Error, which names a rank and its failure or the line
  /// that differs. Every collective operation starts here, so ranks that part ways do not hang.
  void agree(std::string_view call, const std::optional<std::string>& failure,
             const std::string& facts) const;

 private:
  explicit Communicator(MPI_Comm owned);

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace fusestep::detail
