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

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

struct Panel {
  const void* origin = nullptr;
  const Strides* strides = nullptr;
  std::int64_t element_bytes = 0;
  Range elements{};
  std::int64_t length = 0;  ///< of a row
  std::int64_t pitch = 0;   ///< the distance between rows
  /// It is kept from one launch to the next, since fresh pages are slow to touch.
  std::unique_ptr<CacheLine[]> memory{};
  std::int64_t lines = 0;

  /// Calls `body(address, done, bytes)` for each run of `part`, of which `done` bytes come before.
  template <class Body>
  void for_each_run(Range part, const Body& body) const {
    std::int64_t row = (part.begin - elements.begin) / length;
    std::int64_t column = part.begin - elements.begin - row * length;
    for (std::int64_t done = 0, n = 0; done < part.size(); done += n, ++row, column = 0) {
      n = pitch == length ? part.size() : std::min(part.size() - done, length - column);
      body(reinterpret_cast<std::byte*>(memory.get()) + (row * pitch + column) * element_bytes,
           done * element_bytes, n * element_bytes);
    }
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
  const std::int64_t least_run = length <= 8192 ? 256 : 128;
  const std::int64_t row = index / length;
  count[across] = std::min({count[across] - row % count[across], share / length + 2,
                            std::max(in_cache, least_run / panel.element_bytes)});
  // Long rows take an odd number of lines, so that they lie in different sets of the cache.
  const std::int64_t row_bytes = length * panel.element_bytes;
  panel.length = length;
  panel.pitch =
      row_bytes < 1024 ? length : (divide_up(row_bytes, 64) | 1) * 64 / panel.element_bytes;
  panel.elements = {};
  if (const std::int64_t lines = divide_up(count[across] * panel.pitch * panel.element_bytes, 64);
      lines > panel.lines) {
    panel.memory.reset(new (std::nothrow) CacheLine[lines]);
    panel.lines = panel.memory ? lines : 0;
    if (!panel.memory) return false;
  }
  panel.elements = {row * length, (row + count[across]) * length};
  from.data += strides.offset_of(panel.elements.begin) * panel.element_bytes;
  to.data = reinterpret_cast<std::byte*>(panel.memory.get());
  to.strides[across] = panel.pitch;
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
    const Range part{index, std::min(end, panel->elements.end)};
    std::byte* const target = static_cast<std::byte*>(room) + (index - first) * element_bytes;
    panel->for_each_run(part, [&](const std::byte* run, std::int64_t done, std::int64_t bytes) {
      std::memcpy(target + done, run, bytes);
    });
    index = part.end;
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
  const auto* source = static_cast<const std::byte*>(values) + (both.begin - first) * element_bytes;
  panel->for_each_run(both, [&](std::byte* run, std::int64_t done, std::int64_t bytes) {
    std::memcpy(run, source + done, bytes);
  });
}

}  // namespace fusestep::detail
