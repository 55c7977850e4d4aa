// SPDX-License-Identifier: Apache-2.0
#include "limit.hpp"

#include "device/launch.hpp"
#include "formats/weights.hpp"

#include <type_traits>

namespace bench {
namespace {

using namespace fusestep::detail;
using fusestep::Master;

/// `zero` is always 0, but the compiler cannot know that. Every result thus seems to depend on all
/// that is read, and no load is optimised away.
template <Pass pass, class Bits, Master master = Master::none>
struct BareKernel {
  static constexpr const char* label = "bench::limit";
  using MasterWord = std::conditional_t<master == Master::float32, std::uint32_t, std::uint16_t>;

  const Limit::Arrays* arrays;
  const Chunk* chunks;
  std::uint32_t zero;
  Prefetching prefetching;

  template <class Walk, class Arrays, class Body>
  KOKKOS_FORCEINLINE_FUNCTION void each(int n, const Arrays& streams, int offset,
                                        const Body& body) const {
    int done = 0;
    if constexpr (Walk::is_one_thread) {
      constexpr int line = 16;
      for (; prefetching != Prefetching::none && done + line <= n; done += line) {
        if (prefetching == Prefetching::first_level) {
          streams.template prefetch_at<Cache::first_level>(offset + done + Walk::ahead);
        } else {
          streams.template prefetch_at<Cache::second_level>(offset + done + Walk::far_ahead);
        }
        Walk::template each_of<line>([&](int i) { body(done + i); });
      }
    }
    Walk::each(n - done, [&](int i) { body(done + i); });
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t item) const {
    const Chunk chunk = chunks[item];
    const Limit::Arrays tensor = arrays[chunk.tensor];
    Bits* gradient = static_cast<Bits*>(tensor.gradient) + chunk.begin;
    const auto mask = zero;
    if constexpr (pass == Pass::measure) {
      Bits seen[Walk::strip] = {};
      walk.strips(chunk.count, [&](int offset, int n) {
        const auto values = Walk::read(gradient + offset, n);
        each<Walk>(n, Feeds<1>{{{gradient, sizeof(Bits)}}}, offset + 1024,
                   [&](int i) { seen[i] |= values[i]; });
      });
      if (mask != 0) Walk::put(gradient, Walk::strip, seen);
    } else {
      walk.strips(chunk.count,
                  [&](int offset, int n) { move<Walk>(tensor, chunk.begin + offset, n, mask); });
    }
  }

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void move(const Limit::Arrays& tensor, std::int64_t at, int n,
                                        std::uint32_t mask) const {
    Bits narrow[2][Walk::strip];
    std::uint32_t wide[3][Walk::strip];
    MasterWord spare[Walk::strip];
    std::uint32_t bounds[2][Walk::strip];
    std::uint8_t bytes[Walk::strip];
    constexpr bool has_limits = pass == Pass::cell_limits;
    constexpr int moments = pass == Pass::one_moment ? 1 : pass == Pass::three_moments ? 3 : 2;
    constexpr bool reads_gradient = pass != Pass::lamb_update;
    Feeds<(reads_gradient ? 2 : 1) + (master == Master::none ? 0 : 1) + moments +
          (has_limits ? 3 : 0)>
        streams{};
    int taken = 0;
    const auto take = [&](void* array, bool is_used, auto* scratch) {
      if (!is_used) return scratch;
      auto* address = static_cast<decltype(scratch)>(array) + at;
      streams.arrays[taken++] = {address, sizeof(*address)};
      return Walk::borrow(Walk::read(address, n), scratch);
    };
    const auto give = [&](void* array, auto* values) {
      Walk::put(static_cast<decltype(values)>(array) + at, n, values);
    };
    Bits* gradient = take(tensor.gradient, reads_gradient, narrow[0]);
    Bits* weight = take(tensor.weight, true, narrow[1]);
    MasterWord* masters = take(tensor.master_data, master != Master::none, spare);
    std::uint32_t* first = take(tensor.moments[0], true, wide[0]);
    std::uint32_t* second = take(tensor.moments[1], moments >= 2, wide[1]);
    std::uint32_t* third = take(tensor.moments[2], moments == 3, wide[2]);
    const std::uint32_t* lower = take(tensor.bounds[0], has_limits, bounds[0]);
    const std::uint32_t* upper = take(tensor.bounds[1], has_limits, bounds[1]);
    const std::uint8_t* is_free = take(tensor.mask, has_limits, bytes);

    each<Walk>(n, streams, 0, [&](int i) {
      std::uint32_t all = first[i];
      if (reads_gradient) all ^= gradient[i];
      if (moments >= 2) all ^= second[i];
      if (moments == 3) all ^= third[i];
      if (master != Master::float32) all ^= weight[i];
      if (has_limits) all ^= lower[i] ^ upper[i];
      all &= mask;
      if (pass != Pass::lamb_update) first[i] ^= all;
      if (pass != Pass::lamb_update && moments >= 2) second[i] ^= all;
      if (moments == 3) third[i] ^= all;
      if (master != Master::none) masters[i] ^= static_cast<MasterWord>(all);
      if (master == Master::float32) {
        weight[i] = static_cast<Bits>(all);
      } else if (pass != Pass::lamb_direction) {
        weight[i] ^= static_cast<Bits>(all);
      }
    });

    if (has_limits) {
      // In the loop above, bytes would narrow the vectors of all the other arrays.
      std::uint8_t seen = 0;
      for (int i = 0; i < n; ++i) seen |= is_free[i];
      first[0] ^= seen & mask;
    }

    if (pass != Pass::lamb_update) give(tensor.moments[0], first);
    if (pass != Pass::lamb_update && moments >= 2) give(tensor.moments[1], second);
    if (moments == 3) give(tensor.moments[2], third);
    if (master != Master::none) give(tensor.master_data, masters);
    if (pass != Pass::lamb_direction) give(tensor.weight, weight);
  }
};

}  // namespace

Limit::Limit(const Model& model, Master master, Pass widest)
    : device_(Space{}),
      weights_(total(model.sizes)),
      is_16_bit_(model.type != DataType::float32),
      master_(master) {
  if (backend::has_device) {
    copy_.emplace(weights_ * bytes_of(widest));
    return;
  }
  std::int64_t extent = 0;
  for (const std::int64_t size : model.sizes) extent += round_up(size, 16);
  const std::int64_t third = widest == Pass::three_moments ? 4 : 0;
  for (const std::int64_t bytes : {master_bytes(master), std::int64_t{4}, std::int64_t{4}, third}) {
    state_.push_back(device_.allocate("bench::limit", extent * bytes));
  }
  std::vector<Arrays> arrays;
  std::vector<Chunk> chunks;
  std::int64_t at = 0;
  for (std::size_t k = 0; k < model.sizes.size(); ++k) {
    arrays.push_back({.gradient = model.gradients[k].impl_record().data,
                      .weight = model.weights[k].impl_record().data,
                      .master_data = state_[0].get() + at * master_bytes(master),
                      .moments = {state_[1].get() + at * 4, state_[2].get() + at * 4,
                                  state_[3].get() + at * third},
                      .bounds = {model.tensor_options[k].lower_bound.impl_record().data,
                                 model.tensor_options[k].upper_bound.impl_record().data},
                      .mask = model.tensor_options[k].step_factor.impl_record().data});
    append_chunks(chunks, static_cast<std::int32_t>(k), {.end = model.sizes[k]},
                  device_.tuning().chunk_size);
    at += round_up(model.sizes[k], 16);
  }
  arrays_ = {device_, "bench::arrays", arrays};
  chunks_ = {device_, "bench::chunks", chunks};
}

std::vector<std::function<void()>> Limit::variants(const std::vector<Pass>& passes) const {
  std::vector<std::function<void()>> all;
  for (const Pass pass : passes) {
    for (const Prefetching prefetching : ways)
      all.emplace_back([=, this] { run(pass, prefetching); });
  }
  return all;
}

std::int64_t Limit::bytes_of(Pass pass) const {
  const std::int64_t number = is_16_bit_ ? 2 : 4;
  const std::int64_t moment = 4;
  switch (pass) {
    case Pass::measure: return number;
    case Pass::one_moment: return number + weight_traffic(number, master_) + 2 * moment;
    case Pass::two_moments: return number + weight_traffic(number, master_) + 4 * moment;
    case Pass::three_moments: return number + weight_traffic(number, master_) + 6 * moment;
    case Pass::cell_limits: return bytes_of(Pass::two_moments) + 2 * number + 1;
    case Pass::lamb_direction: return 2 * number + 4 * moment;
    default: return 2 * number + 2 * moment;
  }
}

void Limit::run(Pass pass, Prefetching prefetching) const {
  if (copy_) return copy_->run(weights_ * bytes_of(pass));
  const auto launch = [&]<class Kernel>(Kernel /*type*/) {
    launch_walk(device_, static_cast<std::int64_t>(chunks_.size()),
                Kernel{arrays_.data(), chunks_.data(), 0, prefetching}, chunks_.data());
  };
  using Half = std::uint16_t;
  using Word = std::uint32_t;
  if (is_16_bit_) {
    if (pass == Pass::measure) return launch(BareKernel<Pass::measure, Half>{});
    if (master_ == Master::float32) {
      return launch(BareKernel<Pass::two_moments, Half, Master::float32>{});
    }
    if (master_ == Master::remainder) {
      return launch(BareKernel<Pass::two_moments, Half, Master::remainder>{});
    }
    return launch(BareKernel<Pass::two_moments, Half>{});
  }
  switch (pass) {
    case Pass::measure: return launch(BareKernel<Pass::measure, Word>{});
    case Pass::one_moment: return launch(BareKernel<Pass::one_moment, Word>{});
    case Pass::two_moments: return launch(BareKernel<Pass::two_moments, Word>{});
    case Pass::three_moments: return launch(BareKernel<Pass::three_moments, Word>{});
    case Pass::cell_limits: return launch(BareKernel<Pass::cell_limits, Word>{});
    case Pass::lamb_direction: return launch(BareKernel<Pass::lamb_direction, Word>{});
    case Pass::lamb_update: return launch(BareKernel<Pass::lamb_update, Word>{});
  }
}

}  // namespace bench
