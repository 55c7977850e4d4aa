// SPDX-License-Identifier: Apache-2.0
// fusestep-bench-checkpoint FOLDER [ROUNDS [gpt2|tensors|entries]]: checkpoints against plain
// writes, reads and copies of the same bytes, in turns. Under mpiexec the optimizer is sharded and
// each rank does its share.

#include "model.hpp"

#include <fusestep/fusestep.hpp>

#include <fcntl.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <system_error>
#include <vector>

namespace {

namespace fs = std::filesystem;
using bench::Sizes;
using Work = std::function<void()>;

int rank = 0;
int ranks = 1;

double largest_of_ranks(double value) {
#if FUSESTEP_HAS_MPI
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
#endif
  return value;
}

void barrier() { largest_of_ranks(0); }

double seconds(const Work& work) {
  barrier();
  const Kokkos::Timer timer;
  work();
  return largest_of_ranks(timer.seconds());
}

/// From Linux's /proc/self/status.
double status_mib(const std::string& key) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != key;) continue;
  double kib = 0;
  status >> kib;
  return kib / 1024;
}

double extra_mib(const Work& work, bool counts = true) {
#ifdef __GLIBC__
  malloc_trim(0);  // or freed memory would hide what the work takes
#endif
  std::ofstream("/proc/self/clear_refs") << 5;  // resets the peak
  const double before = status_mib("VmRSS:");
  work();
  return largest_of_ranks(counts ? status_mib("VmHWM:") - before : 0);
}

class File {
 public:
  File(const fs::path& path, int flags) : descriptor_(require(open(path.c_str(), flags, 0666))) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  void write_and_sync(std::span<const char> bytes) const {
    while (!bytes.empty())
      bytes = bytes.subspan(require(write(descriptor_, bytes.data(), bytes.size())));
    require(fsync(descriptor_));
  }
  void read_all(std::span<char> bytes) const {
    while (!bytes.empty())
      bytes = bytes.subspan(require(read(descriptor_, bytes.data(), bytes.size())));
  }
  void drop_from_cache() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED); }

 private:
  template <class Result>
  static Result require(Result result) {
    if (result < 0) throw std::system_error(errno, std::generic_category(), "the plain file");
    return result;
  }

  int descriptor_;
};

/// The times of ours and of its baseline, round by round.
class Row {
 public:
  explicit Row(const char* name) : name_(name) {}

  void add(double baseline, double ours) {
    baseline_.push_back(baseline);
    ours_.push_back(ours);
    ratios_.push_back(ours / baseline);
  }

  void print() {
    for (auto* values : {&baseline_, &ours_, &ratios_}) std::ranges::sort(*values);
    const std::size_t middle = ours_.size() / 2;
    if (rank != 0) return;
    std::printf("%-52s %7.3f s %7.3f s %6.2f (%.2f to %.2f)\n", name_, ours_[middle],
                baseline_[middle], ratios_[middle], ratios_.front(), ratios_.back());
  }

 private:
  const char* name_;
  std::vector<double> baseline_, ours_, ratios_;
};

/// AdamW in fp32, after one step.
fusestep::Optimizer trained_optimizer(const Sizes& sizes) {
  const fusestep::Group group = bench::Model(sizes).group(fusestep::Adam{.weight_decay = 0.01});
  const Kokkos::DefaultExecutionSpace space;
  const auto trained = [](fusestep::Optimizer optimizer) {
    optimizer.step();
    Kokkos::fence();
    return optimizer;
  };
#if FUSESTEP_HAS_MPI
  if (ranks > 1) return trained({space, {group}, {}, {.comm = MPI_COMM_WORLD}});
#endif
  return trained({space, {group}});
}

void remove_on_root(const fs::path& path) {
  barrier();
  if (rank == 0) fs::remove(path);
}

void measure_gpt2(const fs::path& folder, int rounds) {
  const std::string path = folder / "bench.h5";
  const fs::path plain = folder / ("bench.plain." + std::to_string(rank));
  fusestep::Optimizer optimizer = trained_optimizer(bench::gpt2_small());
  std::vector<char> share(12 * bench::total(bench::gpt2_small()) / ranks, 1);
  std::vector<char> copy(share.size(), 2);

  const Work save = [&] { fusestep::save(optimizer, path); };
  const Work load = [&] { fusestep::load(optimizer, path); };
  const Work read = [&] { File(plain, O_RDONLY).read_all(copy); };
  const double save_mib = extra_mib(save);
  const double load_mib = extra_mib(load);

  fusestep::BackgroundSaver saver;
  const auto stall = [&] {
    const double time = seconds([&] { saver.save(optimizer, path); });
    saver.wait();
    return time;
  };
  Row first_stall("first background save / memcpy to new memory");
  {
    const auto fresh = std::make_unique_for_overwrite<char[]>(share.size());
    const double baseline = seconds([&] { std::memcpy(fresh.get(), share.data(), share.size()); });
    share[0] = fresh[share.size() / 2];  // keeps the copy from being optimised away
    first_stall.add(baseline, stall());
  }

  Row saving("save / write and fsync");
  Row all_saving("the same, with every rank a writer");
  Row cached("load / read, from the page cache");
  Row cold("load / read, from the disk");
  Row later_stall("later background saves / memcpy");
  for (int round = 0; round < rounds; ++round) {
    // Each timed write comes right after its own file is removed, because memory that has been free
    // for a while is slow to touch.
    fs::remove(plain);
    const double writing =
        seconds([&] { File(plain, O_WRONLY | O_CREAT | O_EXCL).write_and_sync(share); });
    remove_on_root(path);
    saving.add(writing, seconds(save));
    remove_on_root(path);
    all_saving.add(writing, seconds([&] { fusestep::save(optimizer, path, {.writers = ranks}); }));
    read();  // a file system may drop what it has synced
    load();
    const double from_cache = seconds(read);
    cached.add(from_cache, seconds(load));
    for (const fs::path& file : {plain, fs::path(path)}) File(file, O_RDONLY).drop_from_cache();
    const double from_disk = seconds(read);
    cold.add(from_disk, seconds(load));
    optimizer.step();  // as in a run; the first call after a load compares the ranks' weights
    const double copying = seconds([&] { std::memcpy(copy.data(), share.data(), share.size()); });
    later_stall.add(copying, stall());
  }
  remove_on_root(path);
  fs::remove(plain);
  for (Row* row : {&saving, &all_saving, &cached, &cold, &first_stall, &later_stall}) row->print();
  if (rank == 0)
    std::printf("extra memory a rank: save %.0f MiB, load %.0f MiB\n", save_mib, load_mib);
}

void measure_many_tensors(const fs::path& folder, int rounds) {
  constexpr int tensors = 100'000;
  const std::string path = folder / "bench.h5";
  fusestep::Optimizer many = trained_optimizer(Sizes(tensors, 256));
  const Work save = [&] { fusestep::save(many, path); };
  const Work load = [&] { fusestep::load(many, path); };
  const double save_mib = extra_mib(save, rank > 0 || ranks == 1);
  const double load_mib = extra_mib(load, rank > 0 || ranks == 1);
  Row saving("save of 100,000 tensors / 0.1 ms for each");
  Row loading("load of 100,000 tensors / 0.1 ms for each");
  for (int round = 0; round < rounds; ++round) {
    saving.add(tensors * 1e-4, seconds(save));
    loading.add(tensors * 1e-4, seconds(load));
  }
  remove_on_root(path);
  saving.print();
  loading.print();
  if (rank != 0) return;
  std::printf("extra memory with 100,000 tensors, %s: save %.0f MiB, load %.0f MiB\n",
              ranks == 1 ? "metadata included" : "rank 0 aside", save_mib, load_mib);
}

void measure_many_entries(const fs::path& folder, int rounds) {
  const std::string path = folder / "bench.h5";
  fusestep::Optimizer optimizer = trained_optimizer({1});
  const auto time_with = [&](int count) {
    fusestep::SaveOptions options;
    for (int k = 0; k < count; ++k) options.values["value " + std::to_string(k)] = k;
    const double saving = seconds([&] { fusestep::save(optimizer, path, options); });
    return std::pair(saving, seconds([&] { fusestep::load(optimizer, path); }));
  };
  Row saving("save of 100,000 values / of 25,000");
  Row loading("load of 100,000 values / of 25,000");
  for (int round = 0; round < rounds; ++round) {
    const auto few = time_with(25'000);
    const auto many = time_with(100'000);
    saving.add(few.first, many.first);
    loading.add(few.second, many.second);
  }
  remove_on_root(path);
  saving.print();
  loading.print();
}

}  // namespace

int main(int argc, char** argv) try {
  const int rounds = argc >= 3 ? std::stoi(argv[2]) : 5;
  const std::string only = argc == 4 ? argv[3] : "";
  if (argc < 2 || argc > 4 ||
      (argc == 4 && only != "gpt2" && only != "tensors" && only != "entries") || rounds < 1 ||
      !fs::is_directory(argv[1])) {
    std::fprintf(stderr,
                 "usage: fusestep-bench-checkpoint FOLDER [ROUNDS [gpt2|tensors|entries]]; it "
                 "needs 5 GB there\n");
    return 2;
  }
#if FUSESTEP_HAS_MPI
  int granted = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
#endif
  {
    const Kokkos::ScopeGuard kokkos;
    if (rank == 0) std::printf("ranks: %-45d %9s %9s  ratio (range)\n", ranks, "ours", "baseline");
    if (only.empty() || only == "tensors") measure_many_tensors(argv[1], rounds);
    if (only.empty() || only == "entries") measure_many_entries(argv[1], rounds);
    if (only.empty() || only == "gpt2") measure_gpt2(argv[1], rounds);
  }
#if FUSESTEP_HAS_MPI
  MPI_Finalize();
#endif
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
