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

// For sharded optimizers every call here is collective: all ranks make it with the same location
// and options, and all raise the same error. All calls wait. See docs/checkpoints.md.

namespace fusestep {

namespace detail {
class BackgroundWriter;
}

/// A parameter type: one optimizer, which gets the name "optimizer", or several by name, as in
/// `{{"actor", a}, {"critic", c}}`. They are all unsharded, or all sharded over the same ranks.
class Optimizers {
 public:
  struct Named {
    std::string name;
    std::reference_wrapper<Optimizer> optimizer;
  };

  Optimizers(Optimizer& optimizer) : list_{{"optimizer", optimizer}} {}
  Optimizers(std::initializer_list<Named> list) : list_(list) {}
  Optimizers(std::vector<Named> list) : list_(std::move(list)) {}

  // Serves the library and is not part of the interface.
  [[nodiscard]] const std::vector<Named>& impl_list() const { return list_; }

 private:
  std::vector<Named> list_;
};

/// A folder of numbered checkpoints. A save makes the folder if needed and adds a file to it; a
/// load takes the newest file that is whole.
struct Folder {
  std::string path{};
  std::int64_t keep = 3;  ///< a save then removes all but so many of the newest; at least 1
};

/// A parameter type: the path of one file, as any kind of string or a std::filesystem::path, or a
/// Folder.
class Location {
 public:
  template <class Path>
    requires std::is_constructible_v<std::string, const Path&>
  Location(const Path& file) : path_(file) {}
  Location(Folder folder) : path_(std::move(folder.path)), keep_(folder.keep) {}

  // The two members below serve the library and are not part of the interface.
  [[nodiscard]] const std::string& impl_path() const { return path_; }
  [[nodiscard]] std::optional<std::int64_t> impl_keep() const { return keep_; }

 private:
  std::string path_;
  std::optional<std::int64_t> keep_;  // only a Folder has it
};

/// One of the caller's own numbers or strings. It will never have other alternatives.
using Value = std::variant<std::int64_t, double, std::string>;

/// The caller's own entries, such as the epoch or a position in the data, and how the file is
/// written. A name is used once. An entry is shared unless it is listed in `per_rank` or `pieces`:
/// rank 0's is saved, and every rank loads it.
struct SaveOptions {
  std::map<std::string, Value> values{};
  std::map<std::string, AnyView> views{};  ///< in any layout and memory space
  /// Values and Views of which each rank saves its own. A View's extents may differ between ranks.
  std::set<std::string> per_rank{};
  /// Views that are this rank's block of a global array. Together the blocks cover it.
  std::map<std::string, Piece> pieces{};
  std::int64_t writers = 0;  ///< so many ranks at most write the file; 0 means one on each node
  std::map<std::string, std::string> hints{};  ///< MPI-IO's, such as "striping_factor"
};

struct SaveResult {
  std::string path{};               ///< of the file
  bool in_background = false;       ///< true if the file is whole only after BackgroundSaver::wait
  std::string foreground_reason{};  ///< why BackgroundSaver::save had to write it at once
};

/// What a load takes from the file.
enum class Restore : std::uint8_t {
  everything,
  weights,  ///< masters follow them; moments, counts and settings stay as they are
  state     ///< all but the weights
};

struct LoadOptions {
  Restore restore = Restore::everything;
  bool keep_settings = false;  ///< keep the program's settings rather than take the file's
  bool allow_missing = false;  ///< tensors that the file lacks stay as they are
  bool allow_extra = false;    ///< tensors that only the file has are ignored
  /// Filled from the entries of these names, which must have their types and shapes.
  std::map<std::string, AnyView> views{};
  /// The entries that each rank takes its own of: Views, and otherwise values. That needs as many
  /// ranks as saved them.
  std::set<std::string> per_rank{};
  std::map<std::string, Piece> pieces{};  ///< Views that take a block of the array, any block
};

struct LoadResult {
  struct Tensor {
    std::string optimizer{};
    std::string name{};
  };
  struct PassedOver {
    std::string path{};
    std::string reason{};
  };

  bool loaded = false;  ///< false only for a Folder that holds no checkpoint yet
  std::string path{};   ///< of the file
  std::map<std::string, Value> values{};
  std::vector<Tensor> missing{};
  std::vector<Tensor> extra{};
  std::vector<PassedOver> passed_over{};  ///< a Folder's newer files that are damaged
  /// Tensors whose 8-bit moments were encoded again, and so may be rounded: those saved with full
  /// moments or in another layout, and all pieces, as the file does not say how they were cut.
  /// Likewise those whose full moments were rounded to bf16.
  std::vector<Tensor> encoded_again{};

  // Serves the library and is not part of the interface: by optimizer and tensor, its group in the
  // file.
  std::map<std::string, std::map<std::string, std::string>> impl_groups{};
};

/// Writes one HDF5 file, atomically and durably: whatever happens, its path holds the former file
/// or the new one, whole.
SaveResult save(const Optimizers& optimizers, const Location& location,
                const SaveOptions& options = {});

/// Verifies the whole file, then reads it, on any number of ranks. A file that is refused changes
/// nothing. If the reading itself fails, `step` and `save` refuse until a load succeeds.
LoadResult load(const Optimizers& optimizers, const Location& location,
                const LoadOptions& options = {});

/// Writes the weights alone, as fp32, from the masters where there are any. Restore::weights loads
/// such a file.
void export_weights(const Optimizers& optimizers, const std::string& path);

/// Saves while training goes on. It keeps a host copy of this rank's share of the file, and reuses
/// that memory for later saves. Destroy it before MPI is finalised.
class BackgroundSaver {
 public:
  BackgroundSaver();
  BackgroundSaver(BackgroundSaver&&) noexcept;
  BackgroundSaver& operator=(BackgroundSaver&&) noexcept;
  BackgroundSaver(const BackgroundSaver&) = delete;
  BackgroundSaver& operator=(const BackgroundSaver&) = delete;
  /// Lets a running save end. Its error, if any, is lost: call `wait` first.
  ~BackgroundSaver();

  /// Calls `wait`, copies the state and returns; a thread writes the file. Where that is not
  /// possible, it saves at once and the result says why.
  SaveResult save(const Optimizers& optimizers, const Location& location,
                  const SaveOptions& options = {});
  /// Returns once the latest save is durable, or raises its error, once.
  void wait();

 private:
  std::unique_ptr<detail::BackgroundWriter> writer_;
};

}  // namespace fusestep
