// SPDX-License-Identifier: Apache-2.0
#include "exchange/run_kernels.hpp"

#include "device/launch.hpp"
#include "formats/strided_numbers.hpp"
#include "kernels/window_sum.hpp"

#include <Kokkos_Core.hpp>

namespace fusestep::detail {
namespace {

/// The elements that one team or thread takes at a time.
constexpr std::int64_t tile_length = 8192;

std::int64_t tiles_in(Range range) { return divide_up(range.size(), tile_length); }

KOKKOS_FORCEINLINE_FUNCTION Range tile_of(Range range, std::int64_t index) {
  return {.begin = range.begin + index * tile_length,
          .end = Kokkos::min(range.end, range.begin + (index + 1) * tile_length)};
}

template <class T, class Walk>
KOKKOS_FORCEINLINE_FUNCTION void copy_run(const Walk& walk, const StridedNumbers& target,
                                          const StridedNumbers& source, int count) {
  walk.strips(count, [&](int offset, int n) {
    if (source.exists()) {
      copy_strip<Walk, T>(target, source, offset, n);
    } else {
      target.zero<Walk, T>(offset, n);
    }
  });
}

/// Copies `count` elements without conversion. A missing source gives zeros.
template <class Walk>
KOKKOS_FORCEINLINE_FUNCTION void copy_bits(const Walk& walk, const StridedNumbers& target,
                                           const StridedNumbers& source, int count) {
  if (target.type() == DataType::float64) {
    copy_run<double>(walk.template of<double>(), target, source, count);
  } else if (target.type() == DataType::float32) {
    copy_run<float>(walk, target, source, count);
  } else {
    copy_run<std::uint16_t>(walk.template of<std::uint16_t>(), target, source, count);
  }
}

/// Calls `body(run, position, count)` for the parts of runs that cover `range`.
template <class Body>
FUSESTEP_FLAT_FUNCTION void for_each_part(RunList list, Range range, const Body& body) {
  std::int64_t next = 0;  // the last run that starts at or before the range
  for (std::int64_t past = list.count; past - next > 1;) {
    const std::int64_t middle = next + (past - next) / 2;
    if (list.runs[middle].position <= range.begin) {
      next = middle;
    } else {
      past = middle;
    }
  }
  for (; next < list.count && list.runs[next].position < range.end; ++next) {
    const Run run = list.runs[next];
    const std::int64_t begin = Kokkos::max(run.position, range.begin);
    const std::int64_t end = Kokkos::min(run.position + run.count, range.end);
    if (begin < end) body(run, begin, static_cast<int>(end - begin));
  }
}

KOKKOS_FORCEINLINE_FUNCTION StridedNumbers numbers_at(const Address* addresses, DataType type,
                                                      const Run& run, std::int64_t position) {
  const Address& address = addresses[run.member];
  return StridedNumbers({address.data, type}, address.strides)
      .from(run.begin + position - run.position - address.first);
}

/// As `numbers_at`, for the library's own arrays, which are always dense.
KOKKOS_FORCEINLINE_FUNCTION Numbers dense_at(const Address* addresses, DataType type,
                                             const Run& run, std::int64_t position) {
  return {numbers_at(addresses, type, run, position).dense_data(), type};
}

struct CopyRunsKernel {
  static constexpr const char* label = "FuseStep::Exchange::copy_runs";
  RunList runs;
  MemberArrays arrays;
  Range range;
  std::int64_t long_run;
  void* buffer;
  std::int64_t packs;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const auto type = static_cast<DataType>(arrays.type);
    const auto copy = [&](const Run& run, std::int64_t position, int count) {
      const StridedNumbers scattered = numbers_at(arrays.addresses, type, run, position);
      if (run.count >= long_run && scattered.dense_data() != nullptr) return;
      const StridedNumbers packed = Numbers{buffer, type}.from(position);
      copy_bits(walk, packs != 0 ? packed : scattered, packs != 0 ? scattered : packed, count);
    };
    for_each_part(runs, tile_of(range, item), copy);
  }
};

struct PackWindowsKernel {
  static constexpr const char* label = "FuseStep::Exchange::pack_windows";
  RunList runs;
  MemberArrays windows;
  MemberArrays gradients;
  void* buffer;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const auto pack = [&](const Run& run, std::int64_t position, int count) {
      const Numbers window =
          dense_at(windows.addresses, static_cast<DataType>(windows.type), run, position);
      const StridedNumbers gradient =
          numbers_at(gradients.addresses, static_cast<DataType>(gradients.type), run, position);
      const Numbers packed = Numbers{buffer, window.type}.from(position);
      if (!gradient.exists()) {
        copy_bits(walk, packed, window, count);
      } else if (window.type == DataType::float64) {
        add_to_window<double>(walk.template of<double>(), window, gradient, packed, count);
      } else {
        add_to_window<float>(walk, window, gradient, packed, count);
      }
    };
    for_each_part(runs, tile_of(runs.span, item), pack);
  }
};

struct SumRunsKernel : SumArguments {
  static constexpr const char* label = "FuseStep::Exchange::sum_runs";

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const auto add = [&](const Run& run, std::int64_t position, int count) {
      const std::int64_t index = position - begin;
      const StridedNumbers own = own_arrays != nullptr
                                     ? numbers_at(own_arrays, own_type, run, position)
                                     : Numbers{own_buffer, own_type}.from(index);
      const Numbers target = target_arrays != nullptr
                                 ? dense_at(target_arrays, sum_type, run, position)
                                 : Numbers{target_buffer, sum_type}.from(index);
      const Numbers first = run.count >= long_run ? target : terms_of(0, index);
      if (sum_type == DataType::float64) {
        add_part(walk.template of<double>(), own, first, index, count, target.at<double>(0));
      } else {
        add_part(walk, own, first, index, count, target.at<float>(0));
      }
    };
    for_each_part(RunList{runs, run_count}, tile_of(Range{begin, end}, item), add);
  }

  [[nodiscard]] KOKKOS_FORCEINLINE_FUNCTION Numbers terms_of(int sender, std::int64_t index) const {
    return Numbers{incoming + received[sender].byte_offset,
                   static_cast<DataType>(received[sender].type)}
        .from(index);
  }

  // This rank's terms are added in the first sender's loop, and on a CPU the last loop writes the
  // target. With two ranks, the sum is thus a single pass that feeds all three arrays.
  template <class Real, class Walk>
  FUSESTEP_FLAT_FUNCTION void add_part(const Walk& walk, const StridedNumbers& own, Numbers first,
                                       std::int64_t index, int count, Real* target) const {
    const Feed targets{target, sizeof(Real)};
    walk.strips(count, [&](int offset, int n) {
      alignas(64) Real sums[Walk::strip];
      alignas(64) Real scratch[Walk::strip];
      Real* const result = Walk::is_one_thread && !onto_target ? target + offset : sums;
      const auto fetched = own.fetch_or_zero<Walk, Real>(offset, n);
      const Real* so_far = own.widen_or_zero<Walk>(fetched, offset, n, sums);
      auto factor = static_cast<Real>(own_factor);
      if (received_count == 0) Walk::each(n, [&](int i) { result[i] = factor * so_far[i]; });
      for (int k = 0; k < received_count; ++k) {
        const Numbers terms = k == 0 ? first : terms_of(k, index);
        const Real* more = load<Walk>(terms, offset, n, scratch);
        const auto weight = static_cast<Real>(received[k].factor);
        Real* const next = k + 1 == received_count ? result : sums;
        const Feeds<3> feeds{
            {own.dense_data() != nullptr ? own.feed() : targets, terms.feed(), targets}};
        Walk::each(n, feeds, offset,
                   [&](int i) { next[i] = factor * so_far[i] + weight * more[i]; });
        so_far = next;
        factor = 1;
      }
      if (onto_target) {
        const auto earlier = Walk::read(target + offset, n);
        Walk::write(target + offset, n, [&](int i) { return earlier[i] + sums[i]; });
      } else {
        Walk::put(target + offset, n, result);
      }
    });
  }
};

template <class Real>
struct AddKernel {
  static constexpr const char* label = "FuseStep::Exchange::add";
  Real* sums;
  const Real* terms;

  KOKKOS_FUNCTION void operator()(std::int64_t i) const { sums[i] += terms[i]; }
};

}  // namespace

void launch_pack_runs(const Device& device, RunList runs, MemberArrays arrays, Range range,
                      std::int64_t long_run, void* buffer) {
  launch_walk(device, tiles_in(range), CopyRunsKernel{runs, arrays, range, long_run, buffer, 1});
}

void launch_unpack_runs(const Device& device, RunList runs, MemberArrays arrays, Range range,
                        std::int64_t long_run, void* buffer) {
  launch_walk(device, tiles_in(range), CopyRunsKernel{runs, arrays, range, long_run, buffer, 0});
}

void launch_pack_windows(const Device& device, RunList runs, MemberArrays windows,
                         MemberArrays gradients, void* buffer) {
  launch_walk(device, tiles_in(runs.span), PackWindowsKernel{runs, windows, gradients, buffer});
}

void launch_sum_runs(const Device& device, const SumArguments& arguments) {
  launch_walk(device, tiles_in({arguments.begin, arguments.end}), SumRunsKernel{arguments});
}

void launch_add(const Device& device, Numbers sums, const void* terms, std::int64_t count) {
  with_arithmetic(sums.type, [&]<class Real>(Real /*type*/) {
    launch_each(device, count, AddKernel<Real>{sums.at<Real>(0), static_cast<const Real*>(terms)});
  });
}

}  // namespace fusestep::detail
