// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/changed_settings.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/scalars.hpp"
#include "hdf5/bytes/slice.hpp"
#include "hdf5/catalog.hpp"
#include "search/numbers.hpp"
#include "state/state_access.hpp"

#include <fusestep/checkpoint.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fusestep::detail {

/// How one optimizer takes its part of a file.
class LoadPlan {
 public:
  /// Throws if the file does not match the optimizer, which stays unchanged. Adds the missing and
  /// extra tensors and the replaced settings to `result`. Only the constructor uses `file`.
  LoadPlan(const hdf5::EncodedCatalog& file, const Optimizers::Named& named,
           const LoadOptions& options, LoadResult& result);

  /// Sets the counts and settings, and adds the slices that take the arrays. The optimizer counts
  /// as damaged until `finish`.
  void start(std::vector<hdf5::Slice>& slices);
  /// Completes the load once the slices are filled. Collective.
  void finish();

 private:
  using Access = std::shared_ptr<const StateAccess>;

  /// How one dataset of the file is loaded into one of a tensor's arrays.
  struct Route {
    enum class Way : std::uint8_t {
      as_is,
      into_master,     ///< converted if need be; the weight is derived
      fitting_master,  ///< only where it rounds to the present weight
    };
    std::size_t tensor;
    std::size_t dataset;  ///< its Node::number
    TensorArray source;
    DataType stored;
    Way way;
    const ArrayRow* row;  ///< null for a master that is not kept
  };

  void match_tensors(LoadResult& result);
  void add_route(std::size_t tensor, const StateAccess& access, TensorArray source, Route::Way way);
  void route_weights(std::size_t tensor, const StateAccess& access);
  void route_state(std::size_t tensor, const StateAccess& access, Scalars& scalars);
  void route_search();
  void start_search(std::vector<hdf5::Slice>& slices) const;
  void check_rule_arrays(const StateAccess& access) const;
  [[nodiscard]] bool must_encode_again(const StateAccess& access) const;
  void check_group(const TensorEntry& tensor) const;
  void check_matrices(std::size_t index);
  void read_settings(Scalars& scalars) const;
  [[nodiscard]] SettingChanges compare_settings(const Restoration& restoration) const;
  [[nodiscard]] bool keeps_settings() const { return options_.keep_settings.value_or(false); }
  [[nodiscard]] hdf5::Slice::Copy copy_for(const Route& route, const Access& access) const;

  [[nodiscard]] std::optional<hdf5::Node> find(std::string_view kind,
                                               const TensorEntry& tensor) const;
  /// Whether the file has the array. Throws if it has another type or shape.
  [[nodiscard]] bool has(std::string_view kind, const TensorEntry& tensor, DataType type,
                         Extent extent = Extent::weight) const;
  [[nodiscard]] std::int64_t integer(const std::string& path, const std::string& name,
                                     std::optional<std::int64_t> absent) const;
  [[nodiscard]] Value attribute(const std::string& path, const std::string& name) const;

  const hdf5::EncodedCatalog& file_;
  const LoadOptions& options_;
  std::string name_;
  OptimizerState& state_;
  hdf5::OptimizerPaths paths_;
  std::vector<std::string> rule_kinds_;  // the names of all rules' arrays in the file
  std::vector<Route> routes_;
  std::vector<std::size_t> masters_to_derive_;
  std::vector<std::size_t> averages_to_start_;
  std::vector<std::size_t> given_new_weights_;
  std::optional<SearchNumbers> search_;  // if the file's search can go on
  std::vector<std::size_t> search_datasets_;
  std::vector<std::size_t> filters_;  ///< the tensors of three axes that the file settles
  bool moves_bounds_ = false;
  std::optional<Restoration> restoration_;
};

}  // namespace fusestep::detail
