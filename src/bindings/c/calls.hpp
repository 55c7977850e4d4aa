// SPDX-License-Identifier: Apache-2.0
#pragma once

// What surrounds each call of fusestep.h.

#include "bindings/c/handles.hpp"

#include <fusestep/fusestep.h>

#include <exception>
#include <string>
#include <string_view>
#include <vector>

namespace fusestep::detail {

/// Keeps the text for fusestep_last_error.
fusestep_status fail(fusestep_status status, std::string_view text);

template <class Body>
fusestep_status guarded(const Body& body) noexcept {
  try {
    body();
    return FUSESTEP_OK;
  } catch (const Unsupported& error) {
    return fail(FUSESTEP_UNSUPPORTED, error.what());
  } catch (const Error& error) {
    return fail(FUSESTEP_ERROR, error.what());
  } catch (const std::exception& error) {
    return fail(FUSESTEP_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(FUSESTEP_INTERNAL_ERROR, "an exception of unknown type");
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(std::string(name) + " is null, expected one");
  return pointer;
}

inline std::vector<std::string> names_in(const char* const* tensors, std::size_t count) {
  std::vector<std::string> names;
  names.reserve(count);
  for (std::size_t index = 0; index < count; ++index) {
    names.emplace_back(given(given(tensors, "the list of names")[index], "a name"));
  }
  return names;
}

/// Runs `body(optimizer)`.
template <class Body>
fusestep_status guarded(fusestep_optimizer* handle, const Body& body) noexcept {
  return guarded([&] { all_optimizers().at(handle).optimizer.call(body); });
}

/// Runs `body`. If it throws an error that the other ranks have not raised too, `announce` gets the
/// text, because those ranks may be waiting in the same call.
template <class Body, class Announce>
void raising_on_all(const Body& body, const Announce& announce) {
  const std::int64_t before = failed_agreements();
  try {
    body();
  } catch (const std::exception& error) {
    if (failed_agreements() == before) guarded([&] { announce(error.what()); });
    throw;
  }
}

/// As `guarded`, for a collective call.
template <class Body>
fusestep_status collective(fusestep_optimizer* handle, const Body& body) noexcept {
  return guarded([&] {
    PlacedOptimizer& optimizer = all_optimizers().at(handle).optimizer;
    raising_on_all([&] { optimizer.call(body); },
                   [&](const char* text) { optimizer.announce_error(text); });
  });
}

}  // namespace fusestep::detail
