// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/data_type.hpp>
#include <fusestep/group.hpp>

// The formats for which a rule has a loop over bundles of its own. Each takes over a second to
// compile. benchmarks/loops.cpp times what they gain, and docs/performance.md has the figures.

namespace fusestep::detail {

/// Formats that a loop over bundles tells apart by branches, which are always predicted.
struct BundleFormats {
  DataType weights;
  Master master;
  DataType moments;
};

/// Formats that the compiler knows.
template <DataType weight_type, Master kind_of_master, DataType moment_type = DataType::float32>
struct FixedBundleFormats {
  static constexpr DataType weights = weight_type;
  static constexpr Master master = kind_of_master;
  static constexpr DataType moments = moment_type;

  static bool are(BundleFormats formats) {
    return formats.weights == weights && formats.master == master && formats.moments == moments;
  }
};

template <class... Formats>
struct FormatList {};

using CommonBundleFormats = FormatList<
    FixedBundleFormats<DataType::float32, Master::none, DataType::bfloat16>,
    FixedBundleFormats<DataType::bfloat16, Master::remainder, DataType::bfloat16>,
    FixedBundleFormats<DataType::bfloat16, Master::stochastic_rounding, DataType::bfloat16>,
    FixedBundleFormats<DataType::bfloat16, Master::remainder, DataType::int8>,
    FixedBundleFormats<DataType::float32, Master::none, DataType::int8>,
    FixedBundleFormats<DataType::bfloat16, Master::float32>,
    FixedBundleFormats<DataType::bfloat16, Master::remainder>,
    FixedBundleFormats<DataType::bfloat16, Master::stochastic_rounding>,
    FixedBundleFormats<DataType::bfloat16, Master::none>,
    FixedBundleFormats<DataType::float16, Master::float32>,
    FixedBundleFormats<DataType::float16, Master::none>>;

/// A program's own rule has one such loop, since its compile time counts most.
using OwnRuleFormats = FormatList<FixedBundleFormats<DataType::bfloat16, Master::float32>>;

}  // namespace fusestep::detail
