// SPDX-License-Identifier: Apache-2.0
#include "exchange/communicator.hpp"

#include "plan/range.hpp"
#include "storage/noise.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

namespace fusestep::detail {
namespace {

bool mpi_is_running() {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

/// The line of `text` that holds position `at`.
std::string line_at(const std::string& text, std::size_t at) {
  const std::size_t start = at == 0 ? 0 : text.rfind('\n', at - 1) + 1;
  if (start >= text.size()) return "nothing more";
  return "[" + text.substr(start, text.find('\n', start) - start) + "]";
}

}  // namespace

void check_mpi_is_running() {
  if (!mpi_is_running()) throw Error("sharding: MPI is not running, expected MPI_Init first");
}

void check_mpi(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(std::string(function) + " failed: " + text.data());
}

Communicator::Communicator(MPI_Comm owned) : comm_(owned) {
  check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check_mpi(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(comm_, &size_), "MPI_Comm_size");
}

Communicator Communicator::duplicate(MPI_Comm comm) {
  check_mpi_is_running();
  if (comm == MPI_COMM_NULL)
    throw Error("sharding: comm is MPI_COMM_NULL, expected a communicator");
  int is_inter = 0;
  check_mpi(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) {
    throw Error("sharding: comm is an intercommunicator, expected an intracommunicator");
  }
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(comm, &copy), "MPI_Comm_dup");
  return Communicator(copy);
}

Communicator::Communicator(Communicator&& other) noexcept { *this = std::move(other); }

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  std::swap(comm_, other.comm_);
  std::swap(rank_, other.rank_);
  std::swap(size_, other.size_);
  return *this;
}

Communicator::~Communicator() {
  if (comm_ != MPI_COMM_NULL && mpi_is_running()) MPI_Comm_free(&comm_);
}

Communicator Communicator::split(int color, int key) const {
  MPI_Comm part = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split(comm_, color, key, &part), "MPI_Comm_split");
  return Communicator(part);
}

Communicator Communicator::split_by_machine() const {
  MPI_Comm part = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &part),
            "MPI_Comm_split_type");
  return Communicator(part);
}

int Communicator::lowest(int value) const {
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_MIN, comm_), "MPI_Allreduce");
  return value;
}

std::string Communicator::text_of(int root, std::string text) const {
  std::int64_t length = std::ssize(text);
  check_mpi(MPI_Bcast(&length, 1, MPI_INT64_T, root, comm_), "MPI_Bcast");
  text.resize(static_cast<std::size_t>(length));
  constexpr std::int64_t most = 1 << 30;
  for (std::int64_t index = 0; index < divide_up(length, most); ++index) {
    const Range part = Range{.end = length}.slice(index, most);
    check_mpi(
        MPI_Bcast(text.data() + part.begin, static_cast<int>(part.size()), MPI_CHAR, root, comm_),
        "MPI_Bcast");
  }
  return text;
}

void Communicator::agree(std::string_view call, const std::optional<std::string>& failure,
                         const std::string& facts) const {
  const std::string own = std::string("the call is ").append(call) + '\n' + facts;
  const auto digest = static_cast<std::int64_t>(hash_text(own) >> 1U);
  std::array<std::int64_t, 3> least{failure ? rank_ : size_, digest, -digest};
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, least.data(), 3, MPI_INT64_T, MPI_MIN, comm_),
            "MPI_Allreduce");
  if (const auto failed = static_cast<int>(least[0]); failed < size_) {
    throw Error("rank " + std::to_string(failed) + ": " + text_of(failed, failure.value_or("")));
  }
  if (least[1] == -least[2]) return;

  const std::string first = text_of(0, own);
  const auto at = static_cast<std::size_t>(
      std::mismatch(own.begin(), own.end(), first.begin(), first.end()).first - own.begin());
  const int other = lowest(own == first ? size_ : rank_);
  throw Error(text_of(other, "the ranks disagree: rank " + std::to_string(rank_) + " has " +
                                 line_at(own, at) + " where rank 0 has " + line_at(first, at)));
}

}  // namespace fusestep::detail
