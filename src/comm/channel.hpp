// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/link.hpp"
#include "formats/binned_sum.hpp"

#include <fusestep/error.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep::detail {

/// The error for a damaged file. The program is not at fault, so it may try an older file. This is
/// the only error that keeps its type when `agree` raises it on all ranks.
class Damaged : public Error {
 public:
  using Error::Error;
};

/// How often this thread has raised an error that all ranks of a channel raised.
std::int64_t failed_agreements();

enum class Waiting : std::uint8_t {
  busy,  ///< polls without rest, as MPI does; large messages need this to advance
  idle   ///< sleeps between polls, for long waits beside threads that need the core
};

/// What the ranks reduce to its minimum in an agreement. The first is negative only for a farewell.
using Votes = std::array<std::int64_t, 3>;

/// Ranks that work together. The base class is a single process; its subclasses join several. Every
/// function but the getters is collective, and works on the host's memory.
class Channel {
 public:
  Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  [[nodiscard]] virtual bool is_mpi() const { return false; }
  /// Whether a second thread of this process may use a duplicate.
  [[nodiscard]] virtual bool allows_threads() const { return true; }
  [[nodiscard]] virtual bool has_ranks_of(const Channel& other) const;

  /// Returns a channel over the same ranks whose messages never meet this one's. With MPI, its
  /// `agree` waits idly.
  [[nodiscard]] virtual std::unique_ptr<const Channel> duplicate() const;
  /// Opens a link that carries large arrays among the same ranks.
  [[nodiscard]] virtual std::unique_ptr<Link> open_link() const { return nullptr; }
  /// Returns a link with the collectives that the ranks were given with, if those serve this
  /// device. It is not collective.
  [[nodiscard]] virtual std::unique_ptr<Link> open_own_collectives(const Device& /*device*/) const {
    return nullptr;
  }
  /// Returns a number for each rank. Ranks on the same machine have the same number.
  [[nodiscard]] virtual std::vector<int> nodes() const { return {0}; }
  /// Runs `action` when the program ends MPI, if the result is still alive then.
  [[nodiscard]] virtual std::shared_ptr<void> at_finalize(
      const std::function<void()>& /*action*/) const {
    return nullptr;
  }

  virtual void minimum(std::span<std::int64_t> /*values*/) const {}
  virtual void merge_bits(std::span<std::uint8_t> /*bytes*/) const {}
  /// Sums each value over all ranks, modulo 2^64.
  virtual void sum(std::span<std::uint64_t> /*values*/) const {}
  virtual void add(std::span<SumPair> /*sums*/) const {}
  [[nodiscard]] virtual std::string text_of(int /*root*/, std::string text) const { return text; }
  /// This call is not collective: only the peers take part. Either message may be empty, and the
  /// peer's matching message must then be empty too.
  virtual void send_and_receive(const LinkMessage& /*sent*/, const LinkMessage& /*received*/,
                                Waiting /*waiting*/) const {}
  /// Sends `numbers[r]` to each rank r, and returns the numbers received, by sender.
  [[nodiscard]] virtual std::vector<std::int64_t> all_to_all(
      std::vector<std::int64_t> numbers) const {
    return numbers;
  }

  /// How a message about this rank's failure begins.
  [[nodiscard]] virtual std::string name() const { return {}; }

  [[nodiscard]] int lowest(int value) const;

  /// Each rank's value, by rank.
  template <class T>
  [[nodiscard]] std::vector<T> gather(const T& own) const {
    std::vector<T> all(static_cast<std::size_t>(size_), own);
    gather_in_place(all.data(), sizeof(T));
    return all;
  }

  /// Runs local `work`. If it throws on any rank, all raise the error of the lowest such rank. They
  /// also raise an error if they differ in `call`, or in the lines that `describe` returns. Every
  /// collective operation starts here, so ranks that diverge get an error instead of hanging.
  template <class Work, class Describe>
  void agree(std::string_view call, const Work& work, const Describe& describe) const {
    std::optional<Failure> failure;
    std::string facts;
    try {
      work();
      if (size_ > 1) facts = describe();
    } catch (const std::exception& error) {
      failure = failure_of(error, !call.empty() || !is_root());
    }
    compare(call, failure, facts);
  }

  /// For a later stage of a call on which the ranks have agreed.
  template <class Work>
  void agree(const Work& work) const {
    agree({}, work, [] { return ""; });
  }

  /// Reports an error that this rank found before it reached `agree`, where the others are waiting.
  /// The other ranks raise the error; on this rank the function returns.
  void announce_error(const std::string& text) const;

  /// Runs `work` on rank 0 alone. Every rank gets its result, or raises its error.
  std::string from_root(const std::function<std::string()>& work) const;

 protected:
  Channel(int rank, int size) : rank_(rank), size_(size) {}

  virtual void vote(Votes& votes) const { minimum(votes); }
  virtual void gather_in_place(void* /*all*/, int /*bytes_of_each*/) const {}

 private:
  struct Failure {
    std::string text;
    bool is_damage;
  };

  [[nodiscard]] Failure failure_of(const std::exception& error, bool names_rank) const;
  void compare(std::string_view call, const std::optional<Failure>& failure,
               const std::string& facts) const;

  int rank_ = 0;
  int size_ = 1;
};

}  // namespace fusestep::detail
