// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/any_view.hpp>
#include <fusestep/optimizer.hpp>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

/// @file
/// Saving and loading checkpoints, in a build with HDF5; see docs/checkpoints.md. Every call waits
/// for the optimizer's work to end. For sharded optimizers every call is collective: all ranks make
/// it with the same location and options, and all raise the same error.

namespace fusestep {

namespace detail {
class BackgroundWriter;
}

/// A parameter type that accepts one optimizer, or several with names, as in `{{"actor", a},
/// {"critic", c}}`. They must be all unsharded, or all sharded over the same ranks.
class Optimizers {
 public:
  /// An optimizer, and the name that it has in the file.
  struct Named {
    std::string name;
    std::reference_wrapper<Optimizer> optimizer;
  };

  /// One optimizer, which gets the name "optimizer".
  Optimizers(Optimizer& optimizer) : list_{{"optimizer", optimizer}} {}
  /// Several optimizers, from a braced list.
  Optimizers(std::initializer_list<Named> list) : list_(list) {}
  /// Several optimizers, from a vector.
  Optimizers(std::vector<Named> list) : list_(std::move(list)) {}

  // Serves the library and is not part of the interface.
  [[nodiscard]] const std::vector<Named>& impl_list() const { return list_; }

 private:
  std::vector<Named> list_;
};

// begin generated in_cpp.declarations: Folder
/// A folder of numbered checkpoints. A save creates the folder if needed and adds a file to it. A
/// load takes the newest file that is not damaged. A run removes only the files that it has written
/// or has resumed from, and their predecessors.
struct Folder {
  std::string path{};
  /// How many of the run's newest files a save leaves in a folder. It is at least 1.
  std::int64_t keep = 3;
};

// end generated

/// A parameter type that says where a checkpoint is: in one file, or in a Folder.
class Location {
 public:
  /// The path of one file, as any kind of string or a std::filesystem::path.
  template <class Path>
    requires std::is_constructible_v<std::string, const Path&>
  Location(const Path& file) : path_(file) {}
  /// A folder of numbered checkpoints.
  Location(Folder folder) : path_(std::move(folder.path)), keep_(folder.keep) {}

  // The two members below serve the library and are not part of the interface.
  [[nodiscard]] const std::string& impl_path() const { return path_; }
  [[nodiscard]] std::optional<std::int64_t> impl_keep() const { return keep_; }

 private:
  std::string path_;
  std::optional<std::int64_t> keep_;  // only a Folder has it
};

/// A number or string of your own in a checkpoint. No later release will add types to this variant.
using Value = std::variant<std::int64_t, double, std::string>;

// begin generated in_cpp.declarations: SaveOptions
/// Your own entries to save, such as the epoch, and how the file is written. Each entry needs a
/// different name. If an entry differs between the ranks, each loads its own again; on another
/// number of ranks, all load rank 0's.
struct SaveOptions {
  /// Your numbers and strings.
  std::map<std::string, Value> values{};
  /// Your arrays, in any layout and memory space.
  std::map<std::string, AnyView> views{};
  /// Names of the entries that each rank saves for itself. A View's extents may differ by rank.
  std::set<std::string> per_rank{};
  /// The entries of `views` that are this rank's block of a global array. Together the ranks'
  /// blocks must cover that array.
  std::map<std::string, Piece> pieces{};
  /// The most ranks that write the file. 0 means one on each node.
  std::int64_t writers = 0;
  /// MPI-IO hints, such as "striping_factor".
  std::map<std::string, std::string> hints{};
  /// Saves state that holds NaN or infinite moments, so that you can look at it. It is not for a
  /// folder.
  bool allow_non_finite = false;
  /// Serves the library and is not part of the interface. Of these Views, only rank 0's are saved.
  std::set<std::string> impl_of_first_rank{};
};

// end generated

/// What a save did.
struct SaveResult {
  std::string path{};          ///< the file's path
  bool in_background = false;  ///< if true, the file is complete only after BackgroundSaver::wait
  std::string foreground_reason{};  ///< why BackgroundSaver::save could not use the background
};

namespace detail {
/// Sees a file's values, and each optimizer's tensors, before anything is loaded. It may throw.
using Preview = std::function<void(const std::map<std::string, Value>&,
                                   const std::map<std::string, std::vector<std::string>>&)>;
}  // namespace detail

// begin generated in_cpp.declarations: Restore LoadOptions
/// What a load takes from the file.
enum class Restore : std::uint8_t {
  /// The weights and all state.
  everything,
  /// Only the weights. Masters are derived from them, and all other state stays.
  weights,
  /// Everything but the weights.
  state,
};

/// What a load takes from the file, and which differences from the program it accepts.
struct LoadOptions {
  Restore restore = Restore::everything;
  /// With true the program's settings win, and with false the file's. By default the file's do, but
  /// the load throws if the program gives other settings than it gave the saved run.
  std::optional<bool> keep_settings{};
  /// A load accepts a file that lacks some tensors. They stay as they are.
  bool allow_missing = false;
  /// A load accepts a file that has more tensors. They are ignored.
  bool allow_extra = false;
  /// Views to fill from the file's entries of these names. Types and shapes must match.
  std::map<std::string, AnyView> views{};
  /// Names of the Views and values that each rank saved for itself. Loading them needs the same
  /// number of ranks as the save had.
  std::set<std::string> per_rank{};
  /// The entries of `views` that receive only a block of the saved array. It may be any block.
  std::map<std::string, Piece> pieces{};
  /// Serves the library and is not part of the interface.
  detail::Preview impl_preview{};
};

// end generated

/// What a load found.
struct LoadResult {
  /// Identifies a tensor by its optimizer's name and its own.
  struct Tensor {
    std::string optimizer{};
    std::string name{};
  };
  /// A damaged file that the load skipped.
  struct PassedOver {
    std::string path{};
    std::string reason{};
  };

  bool loaded = false;                    ///< false only for a Folder that holds no checkpoint yet
  std::string path{};                     ///< the path of the file that was loaded
  std::map<std::string, Value> values{};  ///< your numbers and strings
  std::vector<Tensor> missing{};          ///< tensors that the file lacks, with `allow_missing`
  std::vector<Tensor> extra{};            ///< tensors that only the file has, with `allow_extra`
  std::vector<PassedOver> passed_over{};  ///< a Folder's newer files that are damaged
  /// Tensors whose moments the load may have rounded. That happens to 8-bit moments if the file has
  /// full moments or another layout, or if the tensor is a piece. It happens to bf16 moments if the
  /// file has full ones.
  std::vector<Tensor> encoded_again{};
  /// A line for each of the program's settings that the file's has replaced, with both values.
  std::vector<std::string> replaced_settings{};
  /// Entries that differed between the ranks which saved them, and of which all now have rank 0's.
  std::vector<std::string> from_first_rank{};

  // Serves the library and is not part of the interface. It holds the group that each tensor has in
  // the file, looked up by the optimizer's name and then the tensor's.
  std::map<std::string, std::map<std::string, std::string>> impl_groups{};
};

/// Writes the weights and the state to one HDF5 file, and syncs it to the disk. Even after a crash,
/// the path holds either the complete old file or the complete new one. Throws, and leaves the old
/// files, if a weight is NaN or a moment is not finite.
SaveResult save(const Optimizers& optimizers, const Location& location,
                const SaveOptions& options = {});

/// Verifies a checkpoint and then loads it, on any number of ranks. A file that is refused changes
/// nothing. If reading fails after the verification, `step` and `save` throw until a load succeeds.
LoadResult load(const Optimizers& optimizers, const Location& location,
                const LoadOptions& options = {});

/// Writes only the weights, as fp64 if they are that and otherwise as fp32, from the masters where
/// there are any. Load such a file with Restore::weights.
void export_weights(const Optimizers& optimizers, const std::string& path);

/// Saves checkpoints while training goes on. It keeps a copy of this rank's share of the file in
/// host memory, and reuses that memory for later saves. `MPI_Finalize` and `exit` wait for a
/// running save. If it fails unseen, the error is printed and the process ends with status 1.
class BackgroundSaver {
 public:
  BackgroundSaver();
  BackgroundSaver(BackgroundSaver&&) noexcept;
  BackgroundSaver& operator=(BackgroundSaver&&) noexcept;
  BackgroundSaver(const BackgroundSaver&) = delete;
  BackgroundSaver& operator=(const BackgroundSaver&) = delete;
  /// Waits for a running save.
  ~BackgroundSaver();

  /// Waits for the previous save, copies the state and returns while a thread writes the file. If
  /// that is not possible, it writes the file before returning, and the result says why.
  SaveResult save(const Optimizers& optimizers, const Location& location,
                  const SaveOptions& options = {});
  /// Returns once the latest save is on the disk. If that save failed, the first call throws.
  void wait();

 private:
  std::unique_ptr<detail::BackgroundWriter> writer_;
};

}  // namespace fusestep
