// SPDX-License-Identifier: Apache-2.0
#include "comm/mpi_channel.hpp"

#include "plan/range.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <cstring>

namespace fusestep::detail {
namespace {

bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(std::string(function) + " failed: " + text.data());
}

/// Calls one of MPI's functions, and raises its failure.
#define FUSESTEP_MPI(function, ...) check_mpi(function(__VA_ARGS__), #function)

// MPI fixes this signature. Its buffers need not be aligned.
// NOLINTNEXTLINE(readability-non-const-parameter)
void add_square_sums(void* terms, void* sums, int* count, MPI_Datatype* /*type*/) {
  constexpr std::size_t bytes = sizeof(SquareSums);
  for (std::size_t at = 0; at < static_cast<std::size_t>(*count) * bytes; at += bytes) {
    SquareSums term;
    SquareSums sum;
    std::memcpy(&term, static_cast<std::byte*>(terms) + at, bytes);
    std::memcpy(&sum, static_cast<std::byte*>(sums) + at, bytes);
    sum += term;
    std::memcpy(static_cast<std::byte*>(sums) + at, &sum, bytes);
  }
}

}  // namespace

void check_mpi_is_running() {
  if (!mpi_is_running()) throw Error("sharding: MPI is not running, expected MPI_Init first");
}

void Transfer::wait() {
  std::array<MPI_Status, 2> statuses{};
  FUSESTEP_MPI(MPI_Waitall, 2, requests_.data(), statuses.data());
}

MpiChannel::MpiChannel(MPI_Comm owned, int rank, int size, std::int64_t message_elements)
    : Channel(rank, size), comm_(owned), message_elements_(message_elements) {
  FUSESTEP_MPI(MPI_Type_contiguous, sizeof(SquareSums), MPI_BYTE, &sums_type_);
  FUSESTEP_MPI(MPI_Type_commit, &sums_type_);
  FUSESTEP_MPI(MPI_Op_create, &add_square_sums, 1, &add_sums_);
}

MpiChannel::~MpiChannel() {
  if (!mpi_is_running()) return;
  MPI_Op_free(&add_sums_);
  MPI_Type_free(&sums_type_);
  MPI_Comm_free(&comm_);
}

MpiChannel::Owner MpiChannel::adopt(MPI_Comm owned, std::int64_t message_elements) {
  int rank = 0;
  int size = 0;
  FUSESTEP_MPI(MPI_Comm_set_errhandler, owned, MPI_ERRORS_RETURN);
  FUSESTEP_MPI(MPI_Comm_rank, owned, &rank);
  FUSESTEP_MPI(MPI_Comm_size, owned, &size);
  return Owner(new MpiChannel(owned, rank, size, message_elements));
}

MpiChannel::Owner MpiChannel::over(MPI_Comm comm, std::int64_t message_elements) {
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
  return adopt(copy, message_elements);
}

MpiChannel::Owner MpiChannel::split(int color, int key) const {
  MPI_Comm part = MPI_COMM_NULL;
  FUSESTEP_MPI(MPI_Comm_split, comm_, color, key, &part);
  return adopt(part, message_elements_);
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
  return over(comm_, message_elements_);
}

template <class T>
void MpiChannel::all_reduce(std::span<T> values, MPI_Datatype type, MPI_Op operation) const {
  check_mpi_is_running();
  const Range all{.end = std::ssize(values)};
  for (std::int64_t index = 0; index < divide_up(all.size(), message_elements_); ++index) {
    const Range part = all.slice(index, message_elements_);
    FUSESTEP_MPI(MPI_Allreduce, MPI_IN_PLACE, values.data() + part.begin,
                 static_cast<int>(part.size()), type, operation, comm_);
  }
}

void MpiChannel::minimum(std::span<std::int64_t> values) const {
  FUSESTEP_MPI(MPI_Allreduce, MPI_IN_PLACE, values.data(), static_cast<int>(values.size()),
               MPI_INT64_T, MPI_MIN, comm_);
}

void MpiChannel::merge_bits(std::span<std::uint8_t> bytes) const {
  all_reduce(bytes, MPI_UINT8_T, MPI_BOR);
}

void MpiChannel::add(std::span<SquareSums> sums) const { all_reduce(sums, sums_type_, add_sums_); }

void MpiChannel::sum(std::span<std::uint64_t> values) const {
  // MPI does not promise that a sum wraps round, so halves that cannot overflow travel instead.
  // A piece at a time, so that no allocation can fail on one rank alone.
  constexpr std::size_t piece = 2048;
  std::array<std::uint64_t, 2 * piece> halves{};
  for (std::size_t first = 0; first < values.size(); first += piece) {
    const std::size_t count = std::min(piece, values.size() - first);
    for (std::size_t i = 0; i < count; ++i) {
      halves[2 * i] = values[first + i] & 0xFFFFFFFF;
      halves[2 * i + 1] = values[first + i] >> 32;
    }
    FUSESTEP_MPI(MPI_Allreduce, MPI_IN_PLACE, halves.data(), static_cast<int>(2 * count),
                 MPI_UINT64_T, MPI_SUM, comm_);
    for (std::size_t i = 0; i < count; ++i) {
      values[first + i] = halves[2 * i] + (halves[2 * i + 1] << 32);
    }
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

void MpiChannel::gather_in_place(void* all, int bytes_of_each) const {
  FUSESTEP_MPI(MPI_Allgather, MPI_IN_PLACE, 0, MPI_BYTE, all, bytes_of_each, MPI_BYTE, comm_);
}

std::string MpiChannel::name() const { return "rank " + std::to_string(rank()) + ": "; }

void MpiChannel::start_receive(Transfer& transfer, void* target, std::int64_t bytes,
                               int from) const {
  FUSESTEP_MPI(MPI_Irecv, target, static_cast<int>(bytes), MPI_BYTE, from, 0, comm_,
               &transfer.requests_.front());
}

void MpiChannel::start_send(Transfer& transfer, const void* source, std::int64_t bytes,
                            int to) const {
  FUSESTEP_MPI(MPI_Isend, source, static_cast<int>(bytes), MPI_BYTE, to, 0, comm_,
               &transfer.requests_.back());
}

void MpiChannel::start_reduce_scatter(Transfer& transfer, const void* source, void* target,
                                      std::int64_t count, DataType type) const {
  FUSESTEP_MPI(MPI_Ireduce_scatter_block, source, target, static_cast<int>(count),
               type == DataType::float64 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM, comm_,
               transfer.requests_.data());
}

void MpiChannel::start_all_to_all(Transfer& transfer, const void* source, void* target,
                                  std::int64_t bytes) const {
  const auto count = static_cast<int>(bytes);
  FUSESTEP_MPI(MPI_Ialltoall, source, count, MPI_BYTE, target, count, MPI_BYTE, comm_,
               transfer.requests_.data());
}

void MpiChannel::start_all_gather(Transfer& transfer, const void* source, void* target,
                                  std::int64_t bytes) const {
  const auto count = static_cast<int>(bytes);
  FUSESTEP_MPI(MPI_Iallgather, source, count, MPI_BYTE, target, count, MPI_BYTE, comm_,
               transfer.requests_.data());
}

void MpiChannel::broadcast(void* data, std::int64_t bytes, int root) const {
  FUSESTEP_MPI(MPI_Bcast, data, static_cast<int>(bytes), MPI_BYTE, root, comm_);
}

}  // namespace fusestep::detail
