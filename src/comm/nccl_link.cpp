// SPDX-License-Identifier: Apache-2.0
#include "comm/nccl_link.hpp"

#include "backend/runtime.hpp"
#include "device/device.hpp"
#include "formats/data_type.hpp"
#include "plan/buckets.hpp"

#if FUSESTEP_HIP
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif

#include <algorithm>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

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

struct Communicator {
  ncclComm_t handle = nullptr;
  std::string id{};  ///< the bytes of its ncclUniqueId
  int rank = 0;
  int ranks = 0;
  std::optional<int> gpu{};
};

/// Communicators whose optimizers have ended. Destroying one would wait for the other ranks of the
/// machine, and aborting it could cut off data that they still need. So it waits here for the next
/// optimizer on the same ranks, which is also spared the seconds that a new one takes.
class IdleCommunicators {
 public:
  static IdleCommunicators& get() {
    static auto* const idle = new IdleCommunicators;
    return *idle;
  }

  void put(Communicator communicator) {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(communicator));
  }

  /// Removes one that has the rank, the size and the GPU of `wanted`, and its id if it has one.
  std::optional<Communicator> take(const Communicator& wanted) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(idle_, [&](const Communicator& each) {
      return each.rank == wanted.rank && each.ranks == wanted.ranks && each.gpu == wanted.gpu &&
             (wanted.id.empty() || each.id == wanted.id);
    });
    if (found == idle_.end()) return {};
    Communicator taken = std::move(*found);
    idle_.erase(found);
    return taken;
  }

 private:
  std::mutex mutex_;
  std::vector<Communicator> idle_;
};

/// Returns the communicator that rank 0 has idle, if all the other ranks have it idle too.
std::optional<Communicator> reused_communicator(Communicator wanted, const Channel& ranks) {
  IdleCommunicators& idle = IdleCommunicators::get();
  std::optional<Communicator> found = ranks.is_root() ? idle.take(wanted) : std::nullopt;
  wanted.id = ranks.text_of(0, found ? found->id : "");
  if (wanted.id.empty()) return {};
  if (!ranks.is_root()) found = idle.take(wanted);
  if (ranks.lowest(found ? 1 : 0) == 1) return found;
  if (found) idle.put(*std::move(found));
  return {};
}

Communicator new_communicator(Communicator made, const Channel& ranks) {
  ncclUniqueId id{};
  made.id = ranks.from_root([&] {
    FUSESTEP_NCCL(ncclGetUniqueId, &id);
    return std::string(reinterpret_cast<const char*>(&id), sizeof(id));
  });
  std::memcpy(&id, made.id.data(), sizeof(id));
  ranks.agree([&] {
    const std::optional<int> former = backend::current_gpu();
    if (made.gpu) backend::set_current_gpu(*made.gpu);
    const ncclResult_t result = ncclCommInitRank(&made.handle, made.ranks, id, made.rank);
    if (former) backend::set_current_gpu(*former);
    if (result == ncclSuccess) return;
    throw Error(std::string("NCCL did not start: ") + ncclGetErrorString(result) +
                "; NCCL_DEBUG=WARN shows why, and the transport tree does without it");
  });
  return made;
}

class NcclLink final : public Link {
 public:
  /// NCCL does not tell a rank that another has given up, so `notices` does.
  NcclLink(Communicator communicator, std::unique_ptr<Link> notices)
      : comm_(std::move(communicator)), notices_(std::move(notices)) {}

  ~NcclLink() override {
    if (comm_.handle != nullptr) IdleCommunicators::get().put(std::move(comm_));
  }

  [[nodiscard]] int slots() const override { return collectives_under_way; }
  [[nodiscard]] bool follows_stream() const override { return true; }

  void enqueue(const Device& device, const Collective& call) override {
    const auto stream = reinterpret_cast<NcclStream>(device.stream());
    const auto count = static_cast<std::size_t>(call.count);
    const std::size_t bytes = count * static_cast<std::size_t>(size_of(call.type));
    const auto own_slot = [&] { return static_cast<std::byte*>(call.data) + comm_.rank * bytes; };
    const ncclDataType_t real = call.type == DataType::float64 ? ncclFloat64 : ncclFloat32;
    switch (call.kind) {
      case Collective::Kind::reduce_scatter:
        return FUSESTEP_NCCL(ncclReduceScatter, call.data, own_slot(), count, real, ncclSum,
                             comm_.handle, stream);
      case Collective::Kind::all_gather:
        return FUSESTEP_NCCL(ncclAllGather, own_slot(), call.data, bytes, ncclUint8, comm_.handle,
                             stream);
      case Collective::Kind::reduce:
        return FUSESTEP_NCCL(ncclReduce, call.data, call.data, count, real, ncclSum, call.root,
                             comm_.handle, stream);
      case Collective::Kind::broadcast:
        return FUSESTEP_NCCL(ncclBroadcast, call.data, call.data, bytes, ncclUint8, call.root,
                             comm_.handle, stream);
    }
  }

  // Outside a group, each message would block the stream until its peer had come.
  void start(int /*slot*/, const Device& device, std::span<const LinkMessage> sends,
             std::span<const LinkMessage> receives) override {
    const auto stream = reinterpret_cast<NcclStream>(device.stream());
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    try {
      for (const auto& [peer, data, bytes] : sends) {
        FUSESTEP_NCCL(ncclSend, data, static_cast<std::size_t>(bytes), ncclUint8, peer,
                      comm_.handle, stream);
      }
      for (const auto& [peer, data, bytes] : receives) {
        FUSESTEP_NCCL(ncclRecv, data, static_cast<std::size_t>(bytes), ncclUint8, peer,
                      comm_.handle, stream);
      }
    } catch (const CommunicationError&) {
      ncclGroupEnd();  // or this thread's later calls to NCCL would join the group
      throw;
    }
    check_nccl(ncclGroupEnd(), "ncclGroupEnd");
  }

  void check() override {
    ncclResult_t state = ncclSuccess;
    FUSESTEP_NCCL(ncclCommGetAsyncError, comm_.handle, &state);
    check_nccl(state, "NCCL");
    notices_->check();
  }

  void give_up(const std::string& reason) override {
    notices_->give_up(reason);
    if (comm_.handle != nullptr) ncclCommAbort(std::exchange(comm_.handle, nullptr));
  }

 private:
  Communicator comm_;
  std::unique_ptr<Link> notices_;
};

}  // namespace

bool has_nccl() { return true; }

[[gnu::weak]] std::string gpu_for_nccl(const Device& device) {
  const std::optional<int> gpu = device.gpu();
  return gpu ? backend::bus_id_of(*gpu) : "";
}

std::unique_ptr<Link> open_nccl_link(const Device& device, const Channel& ranks) {
  const Communicator wanted{.rank = ranks.rank(), .ranks = ranks.size(), .gpu = device.gpu()};
  std::optional<Communicator> reused = reused_communicator(wanted, ranks);
  Communicator communicator = reused ? *std::move(reused) : new_communicator(wanted, ranks);
  return std::make_unique<NcclLink>(std::move(communicator), ranks.open_link());
}

}  // namespace fusestep::detail
