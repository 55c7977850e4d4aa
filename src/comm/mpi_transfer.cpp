// SPDX-License-Identifier: Apache-2.0
#include "comm/mpi_transfer.hpp"

#include "comm/link.hpp"

#include <chrono>

namespace fusestep::detail {
namespace {

constexpr int notice_tag = 32767;  // the largest that every MPI allows
constexpr std::size_t notice_bytes = 512;

}  // namespace

MPI_Request* Transfer::next(Kind kind) {
  kinds_.push_back(kind);
  return &requests_.emplace_back(MPI_REQUEST_NULL);
}

void Transfer::receive(MPI_Comm comm, void* target, std::int64_t bytes, int from, int tag) {
  FUSESTEP_MPI(MPI_Irecv, target, static_cast<int>(bytes), MPI_BYTE, from, tag, comm,
               next(Kind::receive));
}

void Transfer::send(MPI_Comm comm, const void* source, std::int64_t bytes, int to, int tag) {
  FUSESTEP_MPI(MPI_Isend, source, static_cast<int>(bytes), MPI_BYTE, to, tag, comm,
               next(Kind::send));
}

void Transfer::minimum(MPI_Comm comm, std::span<std::int64_t> values) {
  FUSESTEP_MPI(MPI_Iallreduce, MPI_IN_PLACE, values.data(), static_cast<int>(values.size()),
               MPI_INT64_T, MPI_MIN, comm, next(Kind::collective));
}

bool Transfer::has_ended() {
  for (; ended_ < requests_.size(); ++ended_) {
    int is_done = 0;
    FUSESTEP_MPI(MPI_Request_get_status, requests_[ended_], &is_done, MPI_STATUS_IGNORE);
    if (is_done == 0) return false;
  }
  std::vector<MPI_Status> statuses(requests_.size());
  FUSESTEP_MPI(MPI_Waitall, static_cast<int>(requests_.size()), requests_.data(), statuses.data());
  requests_.clear();
  kinds_.clear();
  ended_ = 0;
  return true;
}

void Transfer::cancel() noexcept {
  using Clock = std::chrono::steady_clock;
  for (std::size_t k = 0; k < requests_.size(); ++k) {
    if (kinds_[k] == Kind::receive && requests_[k] != MPI_REQUEST_NULL) MPI_Cancel(&requests_[k]);
  }
  const auto deadline = Clock::now() + std::chrono::seconds(1);
  for (std::size_t k = 0; k < requests_.size(); ++k) {
    int is_done = 0;
    while (MPI_Test(&requests_[k], &is_done, MPI_STATUS_IGNORE) == MPI_SUCCESS && is_done == 0 &&
           Clock::now() < deadline) {
    }
    if (requests_[k] != MPI_REQUEST_NULL && kinds_[k] != Kind::collective) {
      MPI_Request_free(&requests_[k]);
    }
  }
  requests_.clear();
  kinds_.clear();
  ended_ = 0;
}

void FailureNotices::send(const std::string& reason) noexcept {
  int own = 0;
  int ranks = 0;
  MPI_Comm_rank(comm_, &own);
  MPI_Comm_size(comm_, &ranks);
  reason_ = reason.substr(0, notice_bytes - 1);
  for (int rank = 0; rank < ranks; ++rank) {
    MPI_Request request = MPI_REQUEST_NULL;
    // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): the request is freed
    if (rank != own && MPI_Isend(reason_.data(), static_cast<int>(reason_.size()), MPI_CHAR, rank,
                                 notice_tag, comm_, &request) == MPI_SUCCESS) {
      MPI_Request_free(&request);
    }
  }
}

void FailureNotices::check() {
  if (++checks_ % 256 != 0) return;
  int has_come = 0;
  MPI_Status status{};
  FUSESTEP_MPI(MPI_Iprobe, MPI_ANY_SOURCE, notice_tag, comm_, &has_come, &status);
  if (has_come == 0) return;
  std::string reason(notice_bytes, '\0');
  FUSESTEP_MPI(MPI_Recv, reason.data(), static_cast<int>(notice_bytes), MPI_CHAR, status.MPI_SOURCE,
               notice_tag, comm_, MPI_STATUS_IGNORE);
  reason.resize(reason.find('\0'));
  throw FailedElsewhere(reason);
}

}  // namespace fusestep::detail
