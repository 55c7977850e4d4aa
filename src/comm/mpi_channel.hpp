// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/channel.hpp"
#include "comm/farewell.hpp"
#include "comm/mpi_calls.hpp"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace fusestep::detail {

/// Owns an MPI communicator whose failures are raised, not fatal.
class MpiChannel final : public Channel {
 public:
  using Owner = std::unique_ptr<const MpiChannel>;

  /// Makes a channel on a duplicate of `comm`, so that the caller and the library never see each
  /// other's messages. A reduction of more than `message_elements` takes several calls. If this
  /// rank destroys its channel or ends MPI, the others' next `agree` throws.
  static Owner over(MPI_Comm comm, std::int64_t message_elements);
  ~MpiChannel() override;

  [[nodiscard]] MPI_Comm handle() const { return comm_; }

  [[nodiscard]] bool is_mpi() const override { return true; }
  [[nodiscard]] bool allows_threads() const override;
  [[nodiscard]] bool has_ranks_of(const Channel& other) const override;
  [[nodiscard]] std::unique_ptr<const Channel> duplicate() const override;
  [[nodiscard]] std::unique_ptr<Link> open_link() const override;
  [[nodiscard]] std::vector<int> nodes() const override;
  [[nodiscard]] std::shared_ptr<void> at_finalize(
      const std::function<void()>& action) const override;
  void minimum(std::span<std::int64_t> values) const override;
  void merge_bits(std::span<std::uint8_t> bytes) const override;
  void sum(std::span<std::uint64_t> values) const override;
  void add(std::span<SumPair> sums) const override;
  [[nodiscard]] std::string text_of(int root, std::string text) const override;
  void send_and_receive(const LinkMessage& sent, const LinkMessage& received,
                        Waiting waiting) const override;
  [[nodiscard]] std::vector<std::int64_t> all_to_all(
      std::vector<std::int64_t> numbers) const override;
  [[nodiscard]] std::string name() const override;

 private:
  MpiChannel(MPI_Comm owned, int rank, int size, std::int64_t message_elements, Waiting waiting);
  static std::unique_ptr<MpiChannel> adopt(MPI_Comm owned, std::int64_t message_elements,
                                           Waiting waiting = Waiting::busy);
  static std::unique_ptr<MpiChannel> copy_of(MPI_Comm comm, std::int64_t message_elements,
                                             Waiting waiting = Waiting::busy);

  [[nodiscard]] Owner split_by_machine() const;
  /// `data` holds less than 2 GiB.
  void broadcast(void* data, std::int64_t bytes, int root) const;
  void vote(Votes& votes) const override;
  void gather_in_place(void* all, int bytes_of_each) const override;
  /// Makes a collective call, or throws if an earlier one has failed. After a failure the ranks are
  /// out of step, and the call could be matched with any call of another rank.
  template <class Call>
  void in_step(const Call& call) const;
  template <class T>
  void all_reduce(std::span<T> values, MPI_Datatype type, MPI_Op operation) const;

  MPI_Comm comm_;
  std::int64_t message_elements_;
  Waiting waiting_to_agree_;
  MPI_Datatype sums_type_ = MPI_DATATYPE_NULL;
  MPI_Op add_sums_ = MPI_OP_NULL;
  mutable std::string failure_;
  mutable std::optional<Farewell> farewell_;  // it then owns `comm_`
};

}  // namespace fusestep::detail
