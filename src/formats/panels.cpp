// SPDX-License-Identifier: Apache-2.0
#include "formats/panels.hpp"

#include "formats/strided.hpp"
#include "plan/range.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <new>

namespace fusestep::detail {
namespace {

struct Panel {
  const void* origin = nullptr;
  const Strides* strides = nullptr;
  std::int64_t element_bytes = 0;
  Range elements{};
  /// It is kept from one launch to the next, since fresh pages are slow to touch.
  std::unique_ptr<std::byte[]> memory{};
  std::int64_t capacity = 0;

  [[nodiscard]] std::byte* at(std::int64_t index) const {
    return memory.get() + (index - elements.begin) * element_bytes;
  }
};

struct ThreadPanels {
  std::array<Panel, 5> all{};  ///< for a tensor's weight, gradient, bounds and factor
  std::size_t used = 0;
  std::int64_t share = 0;  ///< 0 outside a scope

  Panel* find(const Strides& strides, const void* origin, std::int64_t element_bytes) {
    for (std::size_t k = 0; k < std::min(used, all.size()); ++k) {
      Panel& panel = all[k];
      if (panel.origin == origin && panel.strides == &strides &&
          panel.element_bytes == element_bytes) {
        return &panel;
      }
    }
    return nullptr;
  }
};

thread_local ThreadPanels thread_panels;  // NOLINT(*-avoid-non-const-global-variables)

/// Fills the panel with the row that holds element `index`, and some that follow.
bool fill_panel(Panel& panel, std::byte* origin, std::int64_t index, std::int64_t share) {
  const Strides& strides = *panel.strides;
  const int across = strides.crossed_axis();
  Strided from{origin, {}}, to{nullptr, {}};
  PerAxis count{};
  std::int64_t length = 1;  // of a row
  for (int axis = 0; axis <= across; ++axis) {
    count[axis] = strides.axes[axis].extent;
    from.strides[axis] = strides.axes[axis].stride;
    to.strides[axis] = length;
    if (axis < across) length *= count[axis];
  }
  if (share < 2 * length) return false;
  // Memory is faster in runs of several lines, but the panel should stay in the cache.
  constexpr std::int64_t cache_bytes = std::int64_t{1} << 18U;
  const std::int64_t in_line = std::max<std::int64_t>(16, 64 / panel.element_bytes);
  const std::int64_t in_cache = cache_bytes / (length * panel.element_bytes) / in_line * in_line;
  const std::int64_t row = index / length;
  count[across] = std::min({count[across] - row % count[across], share / length + 2,
                            std::max(in_cache, 128 / panel.element_bytes)});
  const std::int64_t bytes = count[across] * length * panel.element_bytes;
  panel.elements = {};
  if (bytes > panel.capacity) {
    panel.memory.reset(new (std::nothrow) std::byte[bytes]);
    panel.capacity = panel.memory ? bytes : 0;
    if (!panel.memory) return false;
  }
  panel.elements = {row * length, (row + count[across]) * length};
  from.data += strides.offset_of(panel.elements.begin) * panel.element_bytes;
  to.data = panel.memory.get();
  copy_strided(panel.element_bytes, to, from, count);
  return true;
}

}  // namespace

PanelScope::PanelScope(std::int64_t elements) : is_outermost_(thread_panels.share == 0) {
  if (!is_outermost_) return;
  thread_panels.share = elements;
  thread_panels.used = 0;
}

PanelScope::~PanelScope() {
  if (is_outermost_) thread_panels.share = 0;
}

bool gather_from_panels(const Strides& strides, void* origin, std::int64_t element_bytes,
                        std::int64_t first, std::int64_t count, void* room) {
  ThreadPanels& own = thread_panels;
  if (own.share == 0) return false;
  Panel* panel = own.find(strides, origin, element_bytes);
  if (panel == nullptr) {
    panel = &own.all[own.used++ % own.all.size()];
    panel->origin = origin;
    panel->strides = &strides;
    panel->element_bytes = element_bytes;
    panel->elements = {};
  }
  for (std::int64_t index = first, end = first + count; index < end;) {
    if ((index < panel->elements.begin || index >= panel->elements.end) &&
        !fill_panel(*panel, static_cast<std::byte*>(origin), index, own.share)) {
      return false;
    }
    const std::int64_t n = std::min(end, panel->elements.end) - index;
    std::memcpy(static_cast<std::byte*>(room) + (index - first) * element_bytes, panel->at(index),
                n * element_bytes);
    index += n;
  }
  return true;
}

void update_panel(const Strides& strides, const void* origin, std::int64_t element_bytes,
                  std::int64_t first, std::int64_t count, const void* values) {
  const Panel* panel =
      thread_panels.share == 0 ? nullptr : thread_panels.find(strides, origin, element_bytes);
  if (panel == nullptr) return;
  const Range both = panel->elements.within({first, first + count});
  if (both.empty()) return;
  std::memcpy(panel->at(both.begin),
              static_cast<const std::byte*>(values) + (both.begin - first) * element_bytes,
              both.size() * element_bytes);
}

}  // namespace fusestep::detail
