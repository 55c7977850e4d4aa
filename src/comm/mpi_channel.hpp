// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"

#include <fusestep/data_type.hpp>

#include <mpi.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>

namespace fusestep::detail {

/// Throws unless it is. Most of MPI's functions would abort the process instead.
void check_mpi_is_running();

/// Messages that are under way together: a send and a receive, or one collective call.
class Transfer {
 public:
  void wait();

 private:
  friend class MpiChannel;
  std::array<MPI_Request, 2> requests_{MPI_REQUEST_NULL, MPI_REQUEST_NULL};
};

/// Owns an MPI communicator whose failures are raised, not fatal.
class MpiChannel final : public Channel {
 public:
  using Owner = std::unique_ptr<const MpiChannel>;

  /// A duplicate of the caller's, so that neither sees the other's messages. A reduction of more
  /// than `message_elements` takes several calls.
  static Owner over(MPI_Comm comm, std::int64_t message_elements);
  ~MpiChannel() override;

  [[nodiscard]] MPI_Comm handle() const { return comm_; }
  [[nodiscard]] Owner split(int color, int key) const;
  [[nodiscard]] Owner split_by_machine() const;

  [[nodiscard]] bool allows_threads() const override;
  [[nodiscard]] bool has_ranks_of(const Channel& other) const override;
  [[nodiscard]] std::unique_ptr<const Channel> duplicate() const override;
  void minimum(std::span<std::int64_t> values) const override;
  void merge_bits(std::span<std::uint8_t> bytes) const override;
  void sum(std::span<std::uint64_t> values) const override;
  void add(std::span<SquareSums> sums) const override;
  [[nodiscard]] std::string text_of(int root, std::string text) const override;

  // Buffers of less than 2 GiB, in any memory that MPI reaches. Sizes are for one rank.

  void start_receive(Transfer& transfer, void* target, std::int64_t bytes, int from) const;
  void start_send(Transfer& transfer, const void* source, std::int64_t bytes, int to) const;
  /// `type` is float32 or float64.
  void start_reduce_scatter(Transfer& transfer, const void* source, void* target,
                            std::int64_t count, DataType type) const;
  void start_all_to_all(Transfer& transfer, const void* source, void* target,
                        std::int64_t bytes) const;
  void start_all_gather(Transfer& transfer, const void* source, void* target,
                        std::int64_t bytes) const;
  void broadcast(void* data, std::int64_t bytes, int root) const;

 private:
  MpiChannel(MPI_Comm owned, int rank, int size, std::int64_t message_elements);
  static Owner adopt(MPI_Comm owned, std::int64_t message_elements);

  void gather_in_place(void* all, int bytes_of_each) const override;
  [[nodiscard]] std::string name() const override;
  template <class T>
  void all_reduce(std::span<T> values, MPI_Datatype type, MPI_Op operation) const;

  MPI_Comm comm_;
  std::int64_t message_elements_;
  MPI_Datatype sums_type_ = MPI_DATATYPE_NULL;
  MPI_Op add_sums_ = MPI_OP_NULL;
};

}  // namespace fusestep::detail
