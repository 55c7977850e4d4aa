// SPDX-License-Identifier: Apache-2.0
#include "exchange/packing_kernels.hpp"

#include "exchange/tiles.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

/// Calls `body(numbers, position, count)` for runs that cover `range`. For a gap between two
/// arrays, `numbers` has no data.
template <class Body>
FUSESTEP_FLAT_FUNCTION void for_each_run(DeviceSegments array, Range range, const Body& body) {
  const auto type = static_cast<DataType>(array.type);
  int next = 0;  // the first segment that ends after `at`
  for (int past = array.count; next < past;) {
    const int middle = next + (past - next) / 2;
    if (array.segments[middle].position + array.segments[middle].size <= range.begin) {
      next = middle + 1;
    } else {
      past = middle;
    }
  }
  for (std::int64_t at = range.begin; at < range.end;) {
    StridedNumbers numbers({nullptr, type}, nullptr);
    std::int64_t end = next < array.count ? array.segments[next].position : range.end;
    if (end <= at) {
      const Segment& segment = array.segments[next++];
      numbers = StridedNumbers({segment.data, type}, segment.strides).from(at - segment.position);
      end = segment.position + segment.size;
    }
    end = Kokkos::min(end, range.end);
    body(numbers, at, static_cast<int>(end - at));
    at = end;
  }
}

struct CopyKernel {
  static constexpr const char* label = "FuseStep::Exchange::copy";
  DeviceSegments array;
  Slots slots;
  void* buffer;
  std::int64_t tiles_per_slot;
  std::int64_t packs;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const std::int64_t slot = item / tiles_per_slot;
    const Range held = slots.parts == nullptr
                           ? slots.only
                           : slice_of(slots.parts[slot], slots.round, slots.slot_length);
    const auto copy = [&](const StridedNumbers& scattered, std::int64_t position, int count) {
      const StridedNumbers packed =
          Numbers{buffer, scattered.type()}.from(slot * slots.slot_length + position - held.begin);
      const StridedNumbers target = packs != 0 ? packed : scattered;
      const StridedNumbers source = packs != 0 ? scattered : packed;
      if (target.exists()) copy_bits(walk, target, source, count);
    };
    for_each_run(array, tile_of(held, item % tiles_per_slot), copy);
  }
};

/// Terms and the factor on them.
struct Weighted {
  StridedNumbers terms;
  double factor;
};

/// Adds `first`, and then `second` if that has data.
template <class Real, class Walk>
KOKKOS_FORCEINLINE_FUNCTION void add_run_as(const Walk& walk, Real* sum, int count, bool adds,
                                            Weighted first, Weighted second) {
  const auto factor = static_cast<Real>(first.factor);
  const auto second_factor = static_cast<Real>(second.factor);
  walk.strips(count, [&](int offset, int n) {
    alignas(64) Real scratch[2][Walk::strip];
    const auto first_terms = first.terms.fetch_or_zero<Walk, Real>(offset, n);
    const auto second_terms = second.terms.fetch_or_zero<Walk, Real>(offset, n);
    const auto before = adds ? Walk::read(sum + offset, n) : Pack<Walk, Real>{};
    const Real* values = first.terms.widen_or_zero<Walk>(first_terms, offset, n, scratch[0]);
    const auto finish = [&](const auto& partial) {
      if (!second.terms.exists()) return Walk::write(sum + offset, n, partial);
      const Real* more = second.terms.widen<Walk>(second_terms, offset, n, scratch[1]);
      Walk::write(sum + offset, n, [&](int i) { return partial(i) + second_factor * more[i]; });
    };
    if (adds) {
      finish([&](int i) { return before[i] + factor * values[i]; });
    } else {
      finish([&](int i) { return factor * values[i]; });
    }
  });
}

template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void add_run(const Walk& walk, const SumTarget& target,
                                         std::int64_t position, int count, bool adds,
                                         Weighted first, Weighted second = {}) {
  const std::int64_t index = position - target.range.begin;
  if (first.terms.type() == DataType::float64) {
    add_run_as(walk.template of<double>(), static_cast<double*>(target.sum) + index, count, adds,
               first, second);
  } else {
    add_run_as(walk, static_cast<float*>(target.sum) + index, count, adds, first, second);
  }
}

struct AddOwnKernel {
  static constexpr const char* label = "FuseStep::Exchange::add_own";
  DeviceSegments array;
  double factor;
  Terms received;
  SumTarget target;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const auto add = [&](const StridedNumbers& own, std::int64_t position, int count) {
      const Numbers other = Numbers{received.data, own.type()}.from(position - target.range.begin);
      add_run(walk, target, position, count, target.adds != 0, {own, factor},
              {other, received.factor});
    };
    for_each_run(array, tile_of(target.range, item), add);
  }
};

struct AddTermsKernel {
  static constexpr const char* label = "FuseStep::Exchange::add_received";
  Terms terms;
  SumTarget target;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Range part = tile_of(target.range, item);
    const Numbers all{terms.data, static_cast<DataType>(terms.type)};
    for (int term = 0; term < terms.count; ++term) {
      add_run(walk, target, part.begin, static_cast<int>(part.end - part.begin),
              target.adds != 0 || term > 0,
              {all.from(term * terms.stride + part.begin - target.range.begin),
               terms.factors == nullptr ? terms.factor : terms.factors[term]});
    }
  }
};

void launch_copy(const Device& device, DeviceSegments array, const Slots& slots, void* buffer,
                 bool packs) {
  const std::int64_t tiles = tiles_in({0, slots.slot_length});
  launch_walk(device, slots.slots * tiles, CopyKernel{array, slots, buffer, tiles, packs ? 1 : 0});
}

}  // namespace

void launch_pack(const Device& device, DeviceSegments array, const Slots& slots, void* buffer) {
  launch_copy(device, array, slots, buffer, true);
}

void launch_unpack(const Device& device, DeviceSegments array, const Slots& slots, void* buffer) {
  launch_copy(device, array, slots, buffer, false);
}

void launch_add_own(const Device& device, DeviceSegments array, double factor,
                    const SumTarget& target, const Terms& received) {
  launch_walk(device, tiles_in(target.range), AddOwnKernel{array, factor, received, target});
}

void launch_add_terms(const Device& device, const Terms& terms, const SumTarget& target) {
  launch_walk(device, tiles_in(target.range), AddTermsKernel{terms, target});
}

}  // namespace fusestep::detail
