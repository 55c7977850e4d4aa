// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "checkpoint/catalog.hpp"
#include "checkpoint/paths.hpp"
#include "checkpoint/slice.hpp"
#include "step/state_access.hpp"

#include <fusestep/checkpoint.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fusestep::detail {

/// How one optimizer takes its part of a file.
class LoadPlan {
 public:
  /// Throws if they do not match. Changes nothing. `result` gains the missing and extra tensors.
  LoadPlan(const checkpoint::Catalog& file, const Optimizers::Named& named,
           const LoadOptions& options, LoadResult& result);

  /// Sets the counts and settings, and adds the slices that take the arrays. The optimizer counts
  /// as damaged until `finish`.
  void start(std::vector<checkpoint::Slice>& slices);
  /// After the slices are filled. Collective.
  void finish();

 private:
  using Access = std::shared_ptr<const StateAccess>;

  /// One dataset's way into one array.
  struct Route {
    enum class Way : std::uint8_t {
      as_is,
      into_master,     ///< converted if need be; the weight is derived
      fitting_master,  ///< only where it rounds to the present weight
    };
    std::size_t tensor;
    Array source;
    Way way;
  };

  void match_tensors(LoadResult& result);
  void route_weights(std::size_t tensor, const StateAccess& access);
  void route_state(std::size_t tensor, const StateAccess& access, Engine::Scalars& scalars);
  [[nodiscard]] bool must_encode_again(const StateAccess& access) const;
  void check_group(const TensorEntry& tensor) const;
  void read_settings(Engine::Scalars& scalars) const;
  [[nodiscard]] checkpoint::Slice slice_for(const Route& route, const Access& access) const;

  [[nodiscard]] const checkpoint::Node* find(const std::string& path) const;
  [[nodiscard]] const checkpoint::Node* find(Array array, const TensorEntry& tensor) const;
  /// Whether the file has the array. Throws if it has another type or shape.
  [[nodiscard]] bool has(Array array, const TensorEntry& tensor, DataType type) const;
  [[nodiscard]] Value attribute(const std::string& path, const std::string& name) const;

  const checkpoint::Catalog& file_;
  const LoadOptions& options_;
  std::string name_;
  Engine& engine_;
  checkpoint::OptimizerPaths paths_;
  std::vector<Route> routes_;
  std::vector<std::size_t> masters_to_derive_;
  std::optional<Engine::Restoration> restoration_;
};

}  // namespace fusestep::detail
