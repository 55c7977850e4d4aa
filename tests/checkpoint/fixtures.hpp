// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "hdf5/bytes/io_tuning.hpp"
#include "support/rig.hpp"

#include <fusestep/checkpoint.hpp>

#include <sys/resource.h>

#include <functional>
#include <string>
#include <vector>

namespace fusestep::test {

/// A new folder, removed with all that it holds.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + '/' + name; }

 private:
  std::string path_;
};

using Names = std::vector<std::string>;

/// Returns the sorted names in a folder, including those of hidden files.
Names names_in(const std::string& folder);
/// The numbers of a folder's checkpoints, without their leading zeros.
Names numbers_in(const std::string& folder);
std::string read_file(const std::string& path);
void write_file(const std::string& path, const std::string& bytes);

struct Run {
  int status;
  std::string output;
};
Run run(const std::string& command);

/// A path or a command that the build compiled in. Where the tests were copied to another machine,
/// an environment variable of the same name replaces it.
#define FUSESTEP_LOCATED(name) ::fusestep::test::located(#name, name)
std::string located(const char* variable, const char* built_in);

/// Sets how files are read and written during its life.
class TunedFiles {
 public:
  explicit TunedFiles(detail::hdf5::IoTuning tuning);
  TunedFiles(const TunedFiles&) = delete;
  TunedFiles& operator=(const TunedFiles&) = delete;
  ~TunedFiles();
};

/// While this object lives, the process cannot write past `bytes` in a file, as on a full disk.
class FullDisk {
 public:
  explicit FullDisk(rlim_t bytes);
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;
  ~FullDisk();

 private:
  rlimit former_{};
};

/// Clipping, a loss scale that moves often, windows of three calls and a seed.
Options busy_options();
/// Adam in fp32, LAMB in bf16 with remainders and Lion in fp16 with masters.
Problem small_problem(const Options& options = {});
/// What version_1.h5 holds: one call of a window of two, after one applied step. Every gradient
/// is 1.
Problem version_1_problem();
/// The same tensors with other weights and settings, so that a load has everything to change.
Problem disguised(Problem problem);

/// For a load into a disguised problem.
inline const LoadOptions files_settings{.keep_settings = false};

/// Calls `step` with the gradients of calls [first, last). They depend on the call and `seed`
/// alone, and some are absent. If `overflow` is among the calls, its gradients are infinite.
void train(Rig& rig, const Problem& problem, int first, int last, int seed = 0, int overflow = -1);
/// The readout, and the counts and scale of the report.
Readout lasting_state(const Rig& rig);

/// A trained optimizer, saved, and another that differs from it in all that a file holds.
struct Saved {
  Saved() {
    train(source, problem, 0, 7);
    save(source.optimizer, path);
  }

  Scratch scratch;
  std::string path = scratch / "run.h5";
  Problem problem = small_problem(busy_options());
  Rig source{problem};
  Rig target{disguised(problem)};
};

/// Rows of a tensor of shape (n, 4, 5), whose element (i, j, k) is 100 i + 10 j + k plus `shift`.
template <class Layout>
struct Cube {
  using View = Kokkos::View<float***, Layout>;

  static View filled(float shift, int first_row = 0, int rows = 3) {
    const View view("cube", rows, 4, 5);
    const auto host = Kokkos::create_mirror(view);
    for (int n = 0; n < rows * 20; ++n) {
      const int i = n / 20;
      const int j = n / 5 % 4;
      host(i, j, n % 5) = static_cast<float>(100 * (first_row + i) + 10 * j + n % 5) + shift;
    }
    Kokkos::deep_copy(view, host);
    return view;
  }

  /// Whether `view` holds what `filled` gives.
  static Verdict holds(const View& view, float shift, int first_row = 0) {
    return same_bits(Array(view).read(),
                     Array(filled(shift, first_row, static_cast<int>(view.extent(0)))).read());
  }
};

}  // namespace fusestep::test
