// SPDX-License-Identifier: Apache-2.0
#include "bindings/runtime.hpp"

#if FUSESTEP_HAS_MPI
#include "comm/mpi_channel.hpp"
#include "device/tuning.hpp"
#endif

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace fusestep::detail {
namespace {

/// The execution space instances on callers' streams and on our own. They are kept because they are
/// costly to make, and never destroyed because a caller's stream may be gone by then.
class Instances {
 public:
  [[nodiscard]] const backend::Space* find(std::optional<int> gpu, backend::Stream stream) const {
    if (!gpu && stream == 0) gpu = backend::current_gpu();
    for (const auto& [known_gpu, space] : spaces_) {
      if (known_gpu == gpu.value_or(known_gpu) && backend::runs_on(space, stream)) return &space;
    }
    return nullptr;
  }

  backend::Space on_callers_stream(std::optional<int> gpu, backend::Stream stream) {
    if (const backend::Space* known = find(gpu, stream)) return *known;
    const backend::Space space = add(stream);
    const int found = backend::gpu_of(space);
    if (found != gpu.value_or(found)) {
      throw Error("the stream belongs to GPU " + std::to_string(found) + ", expected one of GPU " +
                  std::to_string(gpu.value_or(0)));
    }
    own_stream(for_capture_, found, false);
    return space;
  }

  backend::Space on_gpu(std::optional<int> gpu) {
    backend::Space default_instance;
    if (!gpu || *gpu == backend::gpu_of(default_instance)) return default_instance;
    return *find(gpu, own_stream(for_other_gpus_, *gpu, true));
  }

  [[nodiscard]] std::optional<backend::Stream> stream_for_capture(std::optional<int> gpu) const {
    const auto found = gpu ? for_capture_.find(*gpu) : for_capture_.end();
    return found == for_capture_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  using Streams = std::map<int, backend::Stream>;

  backend::Space add(backend::Stream stream) {
    const backend::Space space = backend::instance_on(stream);
    spaces_.emplace_back(backend::gpu_of(space), space);
    return space;
  }

  backend::Stream own_stream(Streams& streams, int gpu, bool follows_null_stream) {
    if (!streams.contains(gpu)) {
      backend::set_current_gpu(gpu);
      const backend::Stream stream = backend::new_stream(gpu, follows_null_stream);
      add(stream);
      streams[gpu] = stream;
    }
    return streams[gpu];
  }

  std::vector<std::pair<int, backend::Space>> spaces_;
  Streams for_other_gpus_;
  Streams for_capture_;
};

/// What the calls from other languages share. It outlasts the destructors that run at exit.
struct SharedRuntime {
  std::mutex mutex;
  Instances instances;
  std::optional<pid_t> started_kokkos;  // a forked child must not finalise its parent's
  std::atomic<int> calls = 0;
  const char* fault_of_fork = nullptr;  // why this process cannot use the library

  static SharedRuntime& get() {
    static auto* const shared = new SharedRuntime;
    return *shared;
  }
};

/// Gives Kokkos no thread count, as that would also change PyTorch's through the shared OpenMP.
void start_kokkos(std::optional<int> gpu) {
  if (Kokkos::is_finalized()) throw Error("Kokkos has been finalised, expected it running");
  if (Kokkos::is_initialized()) return;
  Kokkos::InitializationSettings settings;
  settings.set_disable_warnings(true);
  // GPU 0 is current by default, so it may be nobody's choice. Kokkos then picks a GPU by rank.
  if (!gpu && backend::current_gpu() > 0) gpu = backend::current_gpu();
  // Kokkos numbers SYCL devices in its own way, and starting on the wrong one costs little.
  if (gpu && backend::kind != backend::Kind::sycl) settings.set_device_id(*gpu);
  Kokkos::initialize(settings);
  SharedRuntime::get().started_kokkos = getpid();
}

void check_gpu_exists(int gpu) {
  if (gpu < 0 || gpu >= backend::gpu_count()) {
    throw Error("there is no GPU " + std::to_string(gpu) + ", expected a number below " +
                std::to_string(backend::gpu_count()));
  }
}

void check_gpu_is_served(int gpu) {
  if (!backend::supports_several_gpus && gpu != Kokkos::device_id()) {
    throw Error("the work is for GPU " + std::to_string(gpu) + ", expected GPU " +
                std::to_string(Kokkos::device_id()) +
                ", on which Kokkos was started; for HIP, only Kokkos 4.6 and later serve another");
  }
}

}  // namespace

void Target::follow(const AnyView& array) {
  const ViewRecord& record = array.impl_record();
  on_device = on_device || record.on_device;
  if (!gpu && record.gpu >= 0) gpu = record.gpu;
}

void Target::follow_weights(std::span<const Group> groups) {
  for (const Group& group : groups) {
    for (const auto& tensor : group.impl_description().tensors) follow(tensor.weight);
  }
}

CurrentGpuGuard::~CurrentGpuGuard() {
  try {
    if (former_ && backend::current_gpu() != former_) backend::set_current_gpu(*former_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the runtime's next call fails alike
  }
}

void watch_forks() {
  const auto in_child = [] {
    SharedRuntime& shared = SharedRuntime::get();
    if (shared.calls > 0) {
      shared.fault_of_fork = "while another thread was in a call to FuseStep";
    } else if (!backend::survives_fork && Kokkos::is_initialized()) {
      shared.fault_of_fork = "after Kokkos had been started on a backend that cannot survive that";
    }
  };
  [[maybe_unused]] static const int once =
      pthread_atfork(backend::prepare_for_fork, nullptr, in_child);
}

ActiveCall::ActiveCall() {
  watch_forks();
  SharedRuntime& shared = SharedRuntime::get();
  if (shared.fault_of_fork != nullptr) {
    throw Error(std::string("this process was forked ") + shared.fault_of_fork +
                "; start it anew instead, as multiprocessing's \"spawn\" does");
  }
  ++shared.calls;
}

ActiveCall::~ActiveCall() { --SharedRuntime::get().calls; }

CallScope::CallScope(const Target& target) : execution_(enter(target)) {}

Execution CallScope::enter(const Target& target) {
  const auto& [on_device, gpu, stream] = target;
  if (!backend::has_device && (gpu || stream)) {
    throw Unsupported(stream ? "a stream" : "a GPU", "a CUDA, HIP or SYCL Kokkos");
  }
  SharedRuntime& shared = SharedRuntime::get();
  const std::scoped_lock lock(shared.mutex);
  if (gpu) {
    check_gpu_exists(*gpu);
    backend::set_current_gpu(*gpu);  // the null stream refers to the current GPU
  }
  if (stream && backend::is_capturing(*stream) && !Kokkos::is_finalized() &&
      shared.instances.find(gpu, *stream) == nullptr) {
    const std::optional<backend::Stream> own = shared.instances.stream_for_capture(gpu);
    if (!own) {
      throw Error(
          "a graph is being captured, and cannot hold the first call on a GPU, which allocates "
          "memory; make one call on a stream before the capture");
    }
    backend::order_streams(*stream, *own);
    captured_ = stream;
    joined_ = *own;
    return *shared.instances.find(gpu, *own);
  }

  start_kokkos(stream && !gpu ? backend::current_gpu() : gpu);
  if (!on_device && !gpu && !stream) return Kokkos::DefaultHostExecutionSpace();
  if (gpu) check_gpu_is_served(*gpu);
  if (!stream) return shared.instances.on_gpu(gpu);
  return shared.instances.on_callers_stream(gpu, *stream);
}

CallScope::~CallScope() {
  try {
    if (captured_) backend::order_streams(joined_, *captured_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): ending the capture reports it
  }
}

void finalise_kokkos(std::chrono::milliseconds patience) {
  SharedRuntime& shared = SharedRuntime::get();
  if (shared.started_kokkos != getpid() || Kokkos::is_finalized()) return;
  for (constexpr std::chrono::milliseconds pause{1}; shared.calls > 0; patience -= pause) {
    if (patience < pause) return;
    std::this_thread::sleep_for(pause);
  }
  const CurrentGpuGuard guard;
  Kokkos::finalize();
}

ViewRecord record_in(bool device_memory) {
  const auto in = []<class Memory>(Memory* /*type*/, bool on_device) {
    return ViewRecord{
        .given = true,
        // Device memory counts as out of the host's reach even where it is accessible, because host
        // code would not wait for the device's work on it.
        .host_reaches = !on_device,
        .device_reaches = Kokkos::SpaceAccessibility<backend::Space, Memory>::accessible,
        .space = Memory::name(),
        .on_device = on_device};
  };
  if (device_memory && backend::has_device) {
    return in(static_cast<backend::Space::memory_space*>(nullptr), true);
  }
  return in(static_cast<Kokkos::HostSpace*>(nullptr), false);
}

#if FUSESTEP_HAS_MPI
MPI_Comm communicator_of(std::int64_t handle) {
  check_mpi_is_running();
  const auto narrow = static_cast<MPI_Fint>(handle);
  MPI_Comm comm = handle == -1 || narrow != handle ? MPI_Comm{} : MPI_Comm_f2c(narrow);
  if (comm == MPI_Comm{}) {
    throw Error("sharding: comm is " + std::to_string(handle) +
                ", expected the Fortran handle of a communicator");
  }
  return comm;
}

std::unique_ptr<const Channel> mpi_channel_of(std::int64_t comm) {
  return MpiChannel::over(communicator_of(comm), default_tuning().bucket);
}
#else
std::unique_ptr<const Channel> mpi_channel_of(std::int64_t /*comm*/) {
  throw Unsupported("sharding", "MPI");
}
#endif

void agree_without_optimizer(const Channel& ranks, const std::string& call,
                             const std::optional<std::string>& error) {
  if (error) return ranks.announce_error(*error);
  ranks.agree(call, [] {}, [] { return ""; });
}

}  // namespace fusestep::detail
