// SPDX-License-Identifier: Apache-2.0
#pragma once

// What a search keeps beside its tensors' arrays, for the state_dict of fusestep.torch.

#include "bindings/python/handle.hpp"
#include "search/checks.hpp"
#include "search/search.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <cstdint>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace fusestep::detail {

/// The addresses of whole arrays of doubles in host memory, by name.
using SearchAddresses = std::map<std::string, std::uintptr_t>;

inline std::int64_t whole_size_of(const SearchArray& array) {
  return std::reduce(array.shape.begin(), array.shape.end(), std::int64_t{1}, std::multiplies());
}

/// The arrays must hold zeros. Collective.
inline NamedNumbers export_search(const OptimizerState& state, const SearchAddresses& addresses) {
  const Search& search = search_for(state, "state_dict");
  state.channel().agree("state_dict", [] {}, [] { return ""; });
  constexpr std::int64_t size = sizeof(double);
  for (const SearchArray& array : search.arrays()) {
    auto* whole = reinterpret_cast<std::uint8_t*>(addresses.at(std::string(array.name)));
    if (array.is_divided) {
      state.device.download(whole + array.owned.begin * size, array.data,
                            array.owned.size() * size);
      state.channel().merge_bits({whole, static_cast<std::size_t>(whole_size_of(array) * size)});
    } else {
      std::copy_n(array.data, array.owned.size(), reinterpret_cast<double*>(whole));
    }
  }
  NamedNumbers numbers;
  export_fields(search_fields(), &search.numbers, numbers);
  return numbers;
}

inline void import_search(const OptimizerState& state, const NamedNumbers& numbers,
                          const SearchAddresses& addresses) {
  Search& search = search_for(state, "load_state_dict");
  search.numbers = search.numbers_from(numbers);
  for (const SearchArray& array : search.arrays()) {
    const double* own =
        reinterpret_cast<double*>(addresses.at(std::string(array.name))) + array.owned.begin;
    if (array.is_divided) {
      state.device.upload(array.data, own, array.owned.size() * std::int64_t{sizeof(double)});
    } else {
      std::copy_n(own, array.owned.size(), array.data);
    }
  }
}

inline void bind_search_state(nb::class_<Handle>& handle) {
  handle
      .def("search_shapes",
           [](Handle& self) {
             return self.on_state([](const OptimizerState& state) {
               std::map<std::string, std::vector<std::int64_t>> shapes;
               for (const SearchArray& array : search_for(state, "state_dict").arrays())
                 shapes.emplace(array.name, array.shape);
               return shapes;
             });
           })
      .def("export_search",
           [](Handle& self, const SearchAddresses& addresses) {
             return self.on_state(
                 [&](const OptimizerState& state) { return export_search(state, addresses); });
           })
      .def("import_search",
           [](Handle& self, const NamedNumbers& numbers, const SearchAddresses& addresses) {
             self.on_state(
                 [&](const OptimizerState& state) { import_search(state, numbers, addresses); });
           });
}

}  // namespace fusestep::detail
