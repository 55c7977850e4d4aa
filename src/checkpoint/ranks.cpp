// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/ranks.hpp"

#include "checkpoint/catalog.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

namespace fusestep::detail::checkpoint {

#if FUSESTEP_HAS_MPI

Ranks::Ranks(MPI_Comm comm) {
  if (comm == MPI_COMM_NULL) return;
  comm_ = Communicator::duplicate(comm);
  rank_ = comm_.rank();
  size_ = comm_.size();
}

bool Ranks::allows_threads() const {
  int level = MPI_THREAD_MULTIPLE;
  if (size_ > 1) check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  return level == MPI_THREAD_MULTIPLE;
}

int Ranks::minimum(int value) const { return size_ > 1 ? comm_.lowest(value) : value; }

void Ranks::broadcast(std::string& text, int root) const {
  if (size_ > 1) text = comm_.text_of(root, std::move(text));
}

void Ranks::sum(std::vector<std::uint64_t>& values) const {
  if (size_ == 1) return;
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
    check_mpi(MPI_Allreduce(MPI_IN_PLACE, halves.data(), static_cast<int>(2 * count), MPI_UINT64_T,
                            MPI_SUM, comm()),
              "MPI_Allreduce");
    for (std::size_t i = 0; i < count; ++i) {
      values[first + i] = halves[2 * i] + (halves[2 * i + 1] << 32);
    }
  }
}

#else

bool Ranks::allows_threads() const { return true; }
int Ranks::minimum(int value) const { return value; }
void Ranks::broadcast(std::string& /*text*/, int /*root*/) const {}
void Ranks::sum(std::vector<std::uint64_t>& /*values*/) const {}

#endif

void Ranks::agree(const std::function<void()>& work) const {
  constexpr char damaged = 'D';
  constexpr char other = 'E';
  std::string failure;  // its kind, then its text
  try {
    work();
  } catch (const Damaged& error) {
    failure = damaged + std::string(error.what());
  } catch (const std::exception& error) {
    failure = other + std::string(error.what());
  }
  const int first = minimum(failure.empty() ? size_ : rank_);
  if (first == size_) return;
  broadcast(failure, first);
  const std::string text =
      (first == 0 ? "" : "rank " + std::to_string(first) + ": ") + failure.substr(1);
  if (failure[0] == damaged) throw Damaged(text);
  throw Error(text);
}

std::string Ranks::from_root(const std::function<std::string()>& work) const {
  std::string result;
  agree([&] {
    if (is_root()) result = work();
  });
  broadcast(result, 0);
  return result;
}

}  // namespace fusestep::detail::checkpoint
