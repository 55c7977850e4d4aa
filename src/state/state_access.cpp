// SPDX-License-Identifier: Apache-2.0
#include "state/state_access.hpp"

#include "device/cpu_walk.hpp"
#include "formats/coded_moments.hpp"
#include "kernels/kernels.hpp"
#include "state/sharing.hpp"

#include <algorithm>
#include <vector>

namespace fusestep::detail {
namespace {

/// Conversions go through host buffers of so many elements.
constexpr std::int64_t host_batch = 1 << 16;

template <class Body>
void for_each_batch(Range range, const Body& body) {
  for (std::int64_t index = 0; index < divide_up(range.size(), host_batch); ++index) {
    body(range.slice(index, host_batch));
  }
}

/// Host buffers for a batch of 16-bit numbers and their remainders.
struct HostBatch {
  std::vector<std::uint16_t> visible;
  std::vector<std::int16_t> remainders;

  explicit HostBatch(Range range)
      : visible(static_cast<std::size_t>(std::min(host_batch, range.size()))),
        remainders(visible.size()) {}

  Weights as(DataType type, bool has_remainders) {
    return {.visible = Numbers{visible.data(), type},
            .master = has_remainders ? Master::remainder : Master::none,
            .master_data = remainders.data()};
  }
};

}  // namespace

void convert_coded(const CodedMoment& moment, float* values, Range elements, bool encodes) {
  for (std::int64_t at = 0; at < elements.size(); at += HostWalk::strip) {
    const CodedMoment strip{moment.codes + at, moment.bases + at / code_group, moment.is_signed};
    const auto count =
        static_cast<int>(std::min<std::int64_t>(elements.size() - at, HostWalk::strip));
    if (!encodes) {
      strip.decode<HostWalk>(0, count, values + at);
      continue;
    }
    float kept[HostWalk::strip];
    for (int i = 0; i < count; ++i) kept[i] = kept_in_state(values[at + i], moment.is_signed);
    std::uint32_t nudges[HostWalk::strip];
    Noise(0, {}, elements.begin + at).draw_for_moments<HostWalk>(0, count, nudges);
    strip.encode<HostWalk>(0, count, kept, nudges);
  }
}

StateAccess::StateAccess(const OptimizerState& state, std::size_t tensor)
    : state_(state),
      entry_(state.list.tensors()[tensor]),
      progress_(state.tables.progress.data() + tensor),
      binding_(state.list.bindings()[tensor]),
      record_(state.tables.tensors.read(state.device, tensor)) {
  wait_for_own_weights(state);
  entry_.weight_owner.use(false);
}

StateAccess StateAccess::at(const ArrayRow& row) const {
  StateAccess other = *this;
  other.copy_ = row.copy;
  return other;
}

Range StateAccess::owned(TensorArray array) const {
  return entry_.part_of(extent_of(array), record_.owned);
}

std::optional<TensorArray> StateAccess::find(std::string_view name) const {
  if (name == name_of(TensorArray::master)) return TensorArray::master;
  const ArrayRow* row = table().find(name);
  if (row == nullptr || row->array > TensorArray::average) return std::nullopt;
  return row->array;
}

DataType StateAccess::type_of(TensorArray array) const {
  const ArrayRow* row = table().find(array);
  return row != nullptr ? row->plain_type : arithmetic_type(record_.weight_type);
}

std::pair<StateAccess, Range> StateAccess::select(const Selection& elements) const {
  if (elements.is_range()) return {*this, elements.span()};
  StateAccess part = *this;
  part.selection_ = &elements;
  return {part, {0, elements.size()}};
}

StateAccess::Place StateAccess::selected(const Place& all) const {
  if (selection_ == nullptr) return all;
  Selection elements = *selection_;
  elements.first -= all.first;
  return {all.select(elements)};
}

StateAccess::Place StateAccess::locate(TensorArray array) const {
  return selected(locate_all(array));
}

StateAccess::Place StateAccess::locate_remainders() const {
  return selected({{{record_[TensorArray::master], DataType::int16}}, record_.owned.begin});
}

StateAccess::Place StateAccess::locate_all(TensorArray array) const {
  if (array == TensorArray::weight ||
      (array == TensorArray::master && record_.master != Master::float32)) {
    const Strides* strides = state_.list.strides().on_host(binding_.weight_strides);
    return {{{binding_.weight, record_.weight_type}, strides != nullptr ? *strides : Strides{}}};
  }
  if (array != TensorArray::window) {
    const Numbers copies{record_[array], table().find(array)->format};
    return {{copies.from(copy_ * copy_stride(record_.owned.size()))}, owned(array).begin};
  }
  if (record_.reduced != nullptr) return {{{record_.reduced, type_of(array)}}, record_.owned.begin};
  return {{{record_[array], record_.window_type}}};
}

void StateAccess::download(TensorArray array, Range range, void* target) const {
  const Place place = locate(array);
  place.download(state_.device, place.from_first(range), target);
}

void StateAccess::upload(TensorArray array, Range range, const void* source) const {
  const Place place = locate(array);
  place.upload(state_.device, place.from_first(range), source);
}

void* StateAccess::host_pointer(TensorArray array, Range range) const {
  const Place place = locate(array);
  const bool is_plain = state_.device.host_reaches_memory() && place.strides.is_dense() &&
                        place.origin.type == type_of(array);
  return is_plain ? place.origin.from(range.begin - place.first).data : nullptr;
}

template <class Body>
void StateAccess::visit_coded(TensorArray array, Range range, const Body& body) const {
  const Device& device = state_.device;
  const bool is_signed = has_bit(record_.signed_arrays, static_cast<int>(array));
  const Range touched{.begin = range.begin / code_group * code_group,
                      .end = std::min(record_.owned.end, round_up(range.end, code_group))};
  const std::int64_t most = std::min(host_batch, touched.size());
  std::vector<float> values(static_cast<std::size_t>(most));
  std::vector<std::uint8_t> bytes(static_cast<std::size_t>(moment_bytes(DataType::int8, most)));
  const CodedMoment host =
      CodedMoment::at(bytes.data(), CodedMoment::groups_of(most), 0, is_signed);

  for_each_batch(touched, [&](Range part) {
    const CodedMoment held = CodedMoment::at(record_[array], record_.code_groups,
                                             part.begin - record_.owned.begin, is_signed);
    const auto count = static_cast<int>(part.size());
    device.download(host.codes, held.codes, count);
    device.download(host.bases, held.bases, CodedMoment::groups_of(count));
    convert_coded(host, values.data(), part, false);
    const Range wanted = part.within(range);
    if (!body(wanted, &values[wanted.begin - part.begin])) return;
    convert_coded(host, values.data(), part, true);
    device.upload(held.codes, host.codes, count);
    device.upload(held.bases, host.bases, CodedMoment::groups_of(count));
  });
}

template <class Body>
void StateAccess::visit_coded_runs(TensorArray array, Range range, bool writes,
                                   const Body& body) const {
  // Runs that lie close together are decoded together, with what is between them.
  std::vector<std::pair<Range, std::int64_t>> runs;
  const auto flush = [&] {
    const Range span{runs.front().first.begin, runs.back().first.end};
    visit_coded(array, span, [&](Range part, float* values) {
      for (const auto& [run, done] : runs) {
        const Range both = run.within(part);
        body(done + both.begin - run.begin, both.size(), values + (both.begin - part.begin));
      }
      return writes;
    });
    runs.clear();
  };
  constexpr std::int64_t longest_gap = 2048;
  (selection_ != nullptr ? *selection_ : Selection::of(range))
      .for_each_run([&](Range run, std::int64_t done) {
        if (!runs.empty() && (run.begin - runs.back().first.end > longest_gap ||
                              run.end - runs.front().first.begin > host_batch / 2)) {
          flush();
        }
        runs.emplace_back(run, done);
      });
  flush();
}

void StateAccess::read(TensorArray array, Range range, void* target) const {
  if (range.empty()) return;
  if (is_coded(array)) {
    return visit_coded_runs(array, range, false, [&](auto done, auto count, const float* values) {
      std::copy_n(values, count, static_cast<float*>(target) + done);
    });
  }
  if (locate(array).origin.type == type_of(array)) {
    download(array, range, target);
  } else {
    read_converted(array, range, static_cast<float*>(target));
  }
}

void StateAccess::read_converted(TensorArray array, Range range, float* target) const {
  const bool has_remainders = array == TensorArray::master && record_.master == Master::remainder;
  const Place remainders = has_remainders ? locate_remainders() : Place{};
  HostBatch host(range);
  for_each_batch(range, [&](Range part) {
    download(array, part, host.visible.data());
    if (has_remainders) {
      remainders.download(state_.device, remainders.from_first(part), host.remainders.data());
    }
    host.as(locate(array).origin.type, has_remainders)
        .load<HostWalk>(0, static_cast<int>(part.size()), target + (part.begin - range.begin));
  });
}

void StateAccess::write(TensorArray array, Range range, const void* source) const {
  if (range.empty()) return;
  const Device& device = state_.device;
  if (is_coded(array)) {
    visit_coded_runs(array, range, true, [&](auto done, auto count, float* values) {
      std::copy_n(static_cast<const float*>(source) + done, count, values);
    });
  } else if (array == TensorArray::master && record_.master == Master::float32) {
    const Range kept = owned_part(range);
    if (!kept.empty()) {
      upload(array, kept, static_cast<const float*>(source) + (kept.begin - range.begin));
    }
    write_converted(array, range, static_cast<const float*>(source));
  } else if (locate(array).origin.type == type_of(array)) {
    upload(array, range, source);
  } else {
    write_converted(array, range, static_cast<const float*>(source));
  }
  device.wait("FuseStep::Optimizer::write_state");
}

void StateAccess::write_converted(TensorArray array, Range range, const float* source) const {
  const bool has_remainders = array == TensorArray::master && record_.master == Master::remainder;
  const Place remainders = has_remainders ? locate_remainders() : Place{};
  HostBatch host(range);
  for_each_batch(range, [&](Range part) {
    const TensorArray narrow = array == TensorArray::master ? TensorArray::weight : array;
    host.as(locate(narrow).origin.type, has_remainders)
        .store<HostWalk>(0, static_cast<int>(part.size()), source + (part.begin - range.begin));
    upload(narrow, part, host.visible.data());
    if (const Range kept = owned_part(part); has_remainders && !kept.empty()) {
      remainders.upload(state_.device, remainders.from_first(kept),
                        host.remainders.data() + (kept.begin - part.begin));
    }
  });
}

void StateAccess::zero(TensorArray array) const {
  const Numbers numbers = locate(array).origin;
  if (numbers.data == nullptr) return;
  state_.device.zero(numbers.data, moment_bytes(numbers.type, owned(array).size()));
}

void StateAccess::start_average() const {
  launch_start_state(state_.device, state_.tables.owned(), record_.chunks(), StartScope::averages);
}

void StateAccess::follow_weight() const {
  const bool master_follows = record_.master_follows_weight && keeps_master();
  if (!master_follows && record_.followers == 0) return;
  const Tables tables = state_.tables.owned();
  if (master_follows) launch_follow_weights(state_.device, tables, record_.chunks());
  if (record_.followers != 0)
    launch_start_state(state_.device, tables, record_.chunks(), StartScope::following);
  state_.device.wait("FuseStep::Optimizer::follow_weights");
}

void StateAccess::stop_following(TensorArray array) const {
  const unsigned bit = following_bit(array);
  if (bit == 0) return;
  std::uint16_t following = 0;
  state_.device.download(&following, &progress_->following, sizeof(following));
  store_on_device(state_.device, &progress_->following,
                  static_cast<std::uint16_t>(following & ~bit));
}

void StateAccess::follow_again() const {
  store_on_device(state_.device, &progress_->following, record_.followers);
}

void StateAccess::refresh_master() const {
  launch_refresh_masters(state_.device, state_.tables.owned(), record_.chunks());
}

}  // namespace fusestep::detail
