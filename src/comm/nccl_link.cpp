// SPDX-License-Identifier: Apache-2.0
#include "comm/nccl_link.hpp"

#include "backend/runtime.hpp"

#if FUSESTEP_HIP
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#include <cstring>
#include <variant>

/// Calls one of NCCL's functions, and raises its failure.
#define FUSESTEP_NCCL(function, ...) check_nccl(function(__VA_ARGS__), #function)

namespace fusestep::detail {
namespace {

#if FUSESTEP_HIP
using NcclStream = hipStream_t;
#else
using NcclStream = cudaStream_t;
#endif

void check_nccl(ncclResult_t result, const char* function) {
  if (result == ncclSuccess) return;
  throw CommunicationError(std::string(function) + " failed: " + ncclGetErrorString(result));
}

/// Uses only NCCL's point-to-point calls. Its reduce-scatter would sum 16-bit numbers in 16 bits,
/// and needs equal parts.
class NcclLink final : public Link {
 public:
  NcclLink(const Device& device, const ncclUniqueId& id, const Channel& ranks) {
    const std::optional<int> former = backend::current_gpu();
    if (const std::optional<int> gpu = device.gpu()) backend::set_current_gpu(*gpu);
    const ncclResult_t result = ncclCommInitRank(&comm_, ranks.size(), id, ranks.rank());
    if (former) backend::set_current_gpu(*former);
    check_nccl(result, "ncclCommInitRank");
  }

  ~NcclLink() override {
    if (comm_ != nullptr) ncclCommDestroy(comm_);
  }

  [[nodiscard]] bool follows_stream() const override { return true; }

  // Outside a group, each message would block the stream until its peer had come.
  void start(int /*slot*/, const Device& device, std::span<const LinkMessage> sends,
             std::span<const LinkMessage> receives) override {
    const auto stream = reinterpret_cast<NcclStream>(
        backend::stream_of(std::get<backend::Space>(device.execution().impl_instance())));
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    try {
      for (const auto& [peer, data, bytes] : sends) {
        FUSESTEP_NCCL(ncclSend, data, static_cast<std::size_t>(bytes), ncclUint8, peer, comm_,
                      stream);
      }
      for (const auto& [peer, data, bytes] : receives) {
        FUSESTEP_NCCL(ncclRecv, data, static_cast<std::size_t>(bytes), ncclUint8, peer, comm_,
                      stream);
      }
    } catch (const CommunicationError&) {
      ncclGroupEnd();  // or this thread's later calls to NCCL would join the group
      throw;
    }
    check_nccl(ncclGroupEnd(), "ncclGroupEnd");
  }

  bool has_ended(int /*slot*/) override {
    check_stream();
    return true;
  }

  void check_stream() override {
    ncclResult_t state = ncclSuccess;
    FUSESTEP_NCCL(ncclCommGetAsyncError, comm_, &state);
    check_nccl(state, "NCCL");
  }

  void give_up(const std::string& /*reason*/) override {
    if (comm_ != nullptr) ncclCommAbort(comm_);
    comm_ = nullptr;
  }

 private:
  ncclComm_t comm_ = nullptr;
};

}  // namespace

bool has_nccl() { return true; }

std::unique_ptr<Link> open_nccl_link(const Device& device, const Channel& ranks) {
  ncclUniqueId id{};
  const std::string bytes = ranks.from_root([&] {
    FUSESTEP_NCCL(ncclGetUniqueId, &id);
    return std::string(reinterpret_cast<const char*>(&id), sizeof(id));
  });
  std::memcpy(&id, bytes.data(), sizeof(id));
  std::unique_ptr<Link> link;
  ranks.agree([&] { link = std::make_unique<NcclLink>(device, id, ranks); });
  return link;
}

}  // namespace fusestep::detail
