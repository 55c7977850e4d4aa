// SPDX-License-Identifier: Apache-2.0
#include "comm/mpi_channel.hpp"

#include "comm/mpi_transfer.hpp"
#include "plan/range.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <thread>

namespace fusestep::detail {
namespace {

// MPI fixes this signature. Its buffers need not be aligned.
// NOLINTNEXTLINE(readability-non-const-parameter)
void add_sum_pairs(void* terms, void* sums, int* count, MPI_Datatype* /*type*/) {
  constexpr std::size_t bytes = sizeof(SumPair);
  for (std::size_t at = 0; at < static_cast<std::size_t>(*count) * bytes; at += bytes) {
    SumPair term;
    SumPair sum;
    std::memcpy(&term, static_cast<std::byte*>(terms) + at, bytes);
    std::memcpy(&sum, static_cast<std::byte*>(sums) + at, bytes);
    sum += term;
    std::memcpy(static_cast<std::byte*>(sums) + at, &sum, bytes);
  }
}

/// Waits for the requests that `start` adds, pausing between polls. A pause is at most a sixteenth
/// of the time waited so far, so it lengthens the wait little.
template <class Start>
void wait_idly(const Start& start) {
  using namespace std::chrono_literals;
  Transfer transfer;
  try {
    start(transfer);
    const auto begin = std::chrono::steady_clock::now();
    while (!transfer.has_ended()) {
      const std::chrono::nanoseconds pause = (std::chrono::steady_clock::now() - begin) / 16;
      if (pause < 20us) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(pause, 1ms));
      }
    }
  } catch (...) {
    transfer.cancel();
    throw;
  }
}

}  // namespace

MpiChannel::MpiChannel(MPI_Comm owned, int rank, int size, std::int64_t message_elements,
                       Waiting waiting)
    : Channel(rank, size),
      comm_(owned),
      message_elements_(message_elements),
      waiting_to_agree_(waiting) {
  FUSESTEP_MPI(MPI_Type_contiguous, sizeof(SumPair), MPI_BYTE, &sums_type_);
  FUSESTEP_MPI(MPI_Type_commit, &sums_type_);
  FUSESTEP_MPI(MPI_Op_create, &add_sum_pairs, 1, &add_sums_);
}

MpiChannel::~MpiChannel() {
  if (!mpi_is_running()) return;
  MPI_Op_free(&add_sums_);
  MPI_Type_free(&sums_type_);
  if (!farewell_) MPI_Comm_free(&comm_);
}

std::unique_ptr<MpiChannel> MpiChannel::adopt(MPI_Comm owned, std::int64_t message_elements,
                                              Waiting waiting) {
  int rank = 0;
  int size = 0;
  FUSESTEP_MPI(MPI_Comm_set_errhandler, owned, MPI_ERRORS_RETURN);
  FUSESTEP_MPI(MPI_Comm_rank, owned, &rank);
  FUSESTEP_MPI(MPI_Comm_size, owned, &size);
  return std::unique_ptr<MpiChannel>(new MpiChannel(owned, rank, size, message_elements, waiting));
}

MpiChannel::Owner MpiChannel::over(MPI_Comm comm, std::int64_t message_elements) {
  std::unique_ptr<MpiChannel> channel = copy_of(comm, message_elements);
  if (channel->size() > 1)
    channel->farewell_.emplace(channel->comm_, Votes{channel->rank() - channel->size()});
  return channel;
}

std::unique_ptr<MpiChannel> MpiChannel::copy_of(MPI_Comm comm, std::int64_t message_elements,
                                                Waiting waiting) {
  check_mpi_is_running();
  if (comm == MPI_COMM_NULL)
    throw Error("sharding: comm is MPI_COMM_NULL, expected a communicator");
  int is_inter = 0;
  FUSESTEP_MPI(MPI_Comm_test_inter, comm, &is_inter);
  if (is_inter != 0) {
    throw Error("sharding: comm is an intercommunicator, expected an intracommunicator");
  }
  MPI_Comm copy = MPI_COMM_NULL;
  FUSESTEP_MPI(MPI_Comm_dup, comm, &copy);
  return adopt(copy, message_elements, waiting);
}

MpiChannel::Owner MpiChannel::split_by_machine() const {
  MPI_Comm part = MPI_COMM_NULL;
  FUSESTEP_MPI(MPI_Comm_split_type, comm_, MPI_COMM_TYPE_SHARED, rank(), MPI_INFO_NULL, &part);
  return adopt(part, message_elements_);
}

bool MpiChannel::allows_threads() const {
  int level = MPI_THREAD_SINGLE;
  FUSESTEP_MPI(MPI_Query_thread, &level);
  return level == MPI_THREAD_MULTIPLE;
}

bool MpiChannel::has_ranks_of(const Channel& other) const {
  const auto* with_mpi = dynamic_cast<const MpiChannel*>(&other);
  if (with_mpi == nullptr) return false;
  int likeness = MPI_UNEQUAL;
  FUSESTEP_MPI(MPI_Comm_compare, comm_, with_mpi->comm_, &likeness);
  return likeness == MPI_IDENT || likeness == MPI_CONGRUENT;
}

std::unique_ptr<const Channel> MpiChannel::duplicate() const {
  // One rank needs no MPI, and so can save from a second thread whatever MPI allows.
  if (size() == 1) return Channel::duplicate();
  return copy_of(comm_, message_elements_, Waiting::idle);
}

std::vector<int> MpiChannel::nodes() const { return gather(split_by_machine()->lowest(rank())); }

std::shared_ptr<void> MpiChannel::at_finalize(const std::function<void()>& action) const {
  return run_at_finalize(action);
}

template <class Call>
void MpiChannel::in_step(const Call& call) const {
  check_mpi_is_running();
  if (!failure_.empty()) {
    throw CommunicationError("the call is refused, since the ranks are out of step: " + failure_);
  }
  try {
    call();
  } catch (const CommunicationError& error) {
    failure_ = error.what();
    throw;
  }
}

template <class T>
void MpiChannel::all_reduce(std::span<T> values, MPI_Datatype type, MPI_Op operation) const {
  const Range all{.end = std::ssize(values)};
  for (std::int64_t index = 0; index < divide_up(all.size(), message_elements_); ++index) {
    const Range part = all.slice(index, message_elements_);
    in_step([&] {
      FUSESTEP_MPI(MPI_Allreduce, MPI_IN_PLACE, values.data() + part.begin,
                   static_cast<int>(part.size()), type, operation, comm_);
    });
  }
}

void MpiChannel::minimum(std::span<std::int64_t> values) const {
  in_step([&] {
    if (waiting_to_agree_ == Waiting::idle) {
      return wait_idly([&](Transfer& transfer) { transfer.minimum(comm_, values); });
    }
    FUSESTEP_MPI(MPI_Allreduce, MPI_IN_PLACE, values.data(), static_cast<int>(values.size()),
                 MPI_INT64_T, MPI_MIN, comm_);
  });
}

// A blocking reduction would not match a farewell.
void MpiChannel::vote(Votes& votes) const {
  if (!farewell_) return minimum(votes);
  in_step([&] {
    MPI_Request request = MPI_REQUEST_NULL;
    FUSESTEP_MPI(MPI_Iallreduce, MPI_IN_PLACE, votes.data(), static_cast<int>(votes.size()),
                 MPI_INT64_T, MPI_MIN, comm_, &request);
    FUSESTEP_MPI(MPI_Wait, &request, MPI_STATUS_IGNORE);
    if (votes[0] >= 0) return;
    farewell_->cancel();
    throw CommunicationError(
        "rank " + std::to_string(votes[0] + size()) +
        " has left: it has destroyed its optimizer or ended MPI, and was expected in this call");
  });
}

void MpiChannel::merge_bits(std::span<std::uint8_t> bytes) const {
  all_reduce(bytes, MPI_UINT8_T, MPI_BOR);
}

void MpiChannel::add(std::span<SumPair> sums) const { all_reduce(sums, sums_type_, add_sums_); }

void MpiChannel::sum(std::span<std::uint64_t> values) const {
  // MPI does not promise that a sum wraps round, so each value is summed as two 32-bit halves,
  // which cannot overflow.
  std::vector<std::uint64_t> halves(2 * values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    halves[2 * i] = values[i] & 0xFFFFFFFF;
    halves[2 * i + 1] = values[i] >> 32;
  }
  all_reduce(std::span(halves), MPI_UINT64_T, MPI_SUM);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = halves[2 * i] + (halves[2 * i + 1] << 32);
  }
}

std::string MpiChannel::text_of(int root, std::string text) const {
  std::int64_t length = std::ssize(text);
  broadcast(&length, sizeof(length), root);
  text.resize(static_cast<std::size_t>(length));
  constexpr std::int64_t most = 1 << 30;
  for (std::int64_t index = 0; index < divide_up(length, most); ++index) {
    const Range part = Range{.end = length}.slice(index, most);
    broadcast(text.data() + part.begin, part.size(), root);
  }
  return text;
}

void MpiChannel::send_and_receive(const LinkMessage& sent, const LinkMessage& received,
                                  Waiting waiting) const {
  const auto peer_of = [](const LinkMessage& message) {
    return message.bytes > 0 ? message.peer : MPI_PROC_NULL;
  };
  if (sent.bytes == 0 && received.bytes == 0) return;
  in_step([&] {
    if (waiting == Waiting::idle) {
      return wait_idly([&](Transfer& transfer) {
        transfer.receive(comm_, received.data, received.bytes, peer_of(received));
        transfer.send(comm_, sent.data, sent.bytes, peer_of(sent));
      });
    }
    FUSESTEP_MPI(MPI_Sendrecv, sent.data, static_cast<int>(sent.bytes), MPI_BYTE, peer_of(sent), 0,
                 received.data, static_cast<int>(received.bytes), MPI_BYTE, peer_of(received), 0,
                 comm_, MPI_STATUS_IGNORE);
  });
}

std::vector<std::int64_t> MpiChannel::all_to_all(std::vector<std::int64_t> numbers) const {
  std::vector<std::int64_t> received(numbers.size());
  in_step([&] {
    FUSESTEP_MPI(MPI_Alltoall, numbers.data(), 1, MPI_INT64_T, received.data(), 1, MPI_INT64_T,
                 comm_);
  });
  return received;
}

void MpiChannel::gather_in_place(void* all, int bytes_of_each) const {
  in_step([&] {
    FUSESTEP_MPI(MPI_Allgather, MPI_IN_PLACE, 0, MPI_BYTE, all, bytes_of_each, MPI_BYTE, comm_);
  });
}

std::string MpiChannel::name() const { return "rank " + std::to_string(rank()) + ": "; }

void MpiChannel::broadcast(void* data, std::int64_t bytes, int root) const {
  in_step([&] { FUSESTEP_MPI(MPI_Bcast, data, static_cast<int>(bytes), MPI_BYTE, root, comm_); });
}

}  // namespace fusestep::detail
