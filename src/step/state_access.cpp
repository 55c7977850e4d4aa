// SPDX-License-Identifier: Apache-2.0
#include "step/state_access.hpp"

#include "device/cpu_walk.hpp"
#include "storage/coded_moments.hpp"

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

/// Host room for a batch of 16-bit numbers and for what stands behind them.
struct HostBatch {
  std::vector<std::uint16_t> visible;
  std::vector<std::int16_t> remainders;

  explicit HostBatch(Range range)
      : visible(static_cast<std::size_t>(std::min(host_batch, range.size()))),
        remainders(visible.size()) {}

  Weights as(DataType type, bool has_remainders) {
    return {.visible = {visible.data(), type},
            .master = has_remainders ? Master::remainder : Master::none,
            .behind = remainders.data()};
  }
};

}  // namespace

StateAccess::StateAccess(const Engine& engine, std::size_t tensor)
    : engine_(engine),
      entry_(engine.catalog().tensors()[tensor]),
      weight_(engine.catalog().bindings()[tensor].weight),
      record_(engine.tables().tensors.read(engine.device(), tensor)),
      owned_{.begin = record_.owned_begin,
             .end = std::min(
                 entry_.shape.size(),
                 record_.owned_begin + record_.chunk_count * engine.device().tuning().block)} {}

bool StateAccess::keeps(Array array) const {
  if (array == Array::weight || array == Array::window) return true;
  if (array == Array::master) return bytes_behind_weight(record_.master) > 0;
  return static_cast<int>(array) < engine_.catalog().group_of(entry_).kind().moment_count;
}

DataType StateAccess::type_of(Array array) const {
  return array == Array::weight ? record_.weight_type : arithmetic_type(record_.weight_type);
}

Numbers StateAccess::locate(Array array, std::int64_t first) const {
  const std::int64_t in_shard = first - owned_.begin;
  if (array == Array::master && record_.master == Master::float32) {
    return Numbers{record_.behind_weight, DataType::float32}.from(in_shard);
  }
  if (array == Array::master || array == Array::weight) {
    return Numbers{weight_, record_.weight_type}.from(first);
  }
  if (array != Array::window) {
    return Numbers{record_.moments[static_cast<int>(array)], record_.moment_type}.from(in_shard);
  }
  if (record_.reduced != nullptr) return Numbers{record_.reduced, type_of(array)}.from(in_shard);
  return Numbers{record_.window, record_.window_type}.from(first);
}

void* StateAccess::host_pointer(Array array, Range range) const {
  const Numbers numbers = locate(array, range.begin);
  const bool is_plain = engine_.device().host_reaches_memory() && numbers.type == type_of(array);
  return is_plain ? numbers.data : nullptr;
}

template <class Body>
void StateAccess::visit_coded(Array array, Range range, const Body& body) const {
  const Device& device = engine_.device();
  const bool is_signed = array == Array::first_moment;
  const Range touched{.begin = range.begin / code_group * code_group,
                      .end = std::min(owned_.end, round_up(range.end, code_group))};
  const std::int64_t most = std::min(host_batch, touched.size());
  std::vector<float> values(static_cast<std::size_t>(most));
  std::vector<std::uint8_t> bytes(static_cast<std::size_t>(moment_bytes(DataType::int8, most)));
  const CodedMoment host =
      CodedMoment::at(bytes.data(), CodedMoment::groups_of(most), 0, is_signed);

  for_each_batch(touched, [&](Range part) {
    const CodedMoment held =
        CodedMoment::at(record_.moments[static_cast<int>(array)], record_.code_groups,
                        part.begin - owned_.begin, is_signed);
    const auto count = static_cast<int>(part.size());
    device.download(host.codes, held.codes, count);
    device.download(host.bases, held.bases, CodedMoment::groups_of(count));
    for (int at = 0; at < count; at += HostWalk::strip) {
      host.decode<HostWalk>(at, std::min(count - at, HostWalk::strip), &values[at]);
    }
    const Range wanted = part.within(range);
    if (!body(wanted, &values[wanted.begin - part.begin])) return;
    for (int at = 0; at < count; at += HostWalk::strip) {
      host.encode<HostWalk>(at, std::min(count - at, HostWalk::strip), &values[at],
                            CodedMoment::noise_at(0, part.begin + at));
    }
    device.upload(held.codes, host.codes, count);
    device.upload(held.bases, host.bases, CodedMoment::groups_of(count));
  });
}

void StateAccess::read(Array array, Range range, void* target) const {
  if (range.empty()) return;
  if (is_coded(array)) {
    return visit_coded(array, range, [&](Range part, const float* values) {
      std::copy_n(values, part.size(), static_cast<float*>(target) + (part.begin - range.begin));
      return false;
    });
  }
  const Numbers numbers = locate(array, range.begin);
  if (numbers.type == type_of(array)) {
    engine_.device().download(target, numbers.data, range.size() * size_of(numbers.type));
  } else {
    read_converted(array, range, static_cast<float*>(target));
  }
}

void StateAccess::read_converted(Array array, Range range, float* target) const {
  const bool has_remainders = array == Array::master && record_.master == Master::remainder;
  const Numbers remainders{record_.behind_weight, DataType::int16};
  HostBatch host(range);
  for_each_batch(range, [&](Range part) {
    const Numbers numbers = locate(array, part.begin);
    engine_.device().download(host.visible.data(), numbers.data, 2 * part.size());
    if (has_remainders) {
      engine_.device().download(host.remainders.data(),
                                remainders.from(part.begin - owned_.begin).data, 2 * part.size());
    }
    host.as(numbers.type, has_remainders)
        .load<HostWalk>(0, static_cast<int>(part.size()), target + (part.begin - range.begin));
  });
}

void StateAccess::write(Array array, Range range, const void* source) const {
  if (range.empty()) return;
  const Device& device = engine_.device();
  if (is_coded(array)) {
    visit_coded(array, range, [&](Range part, float* values) {
      const float* first = static_cast<const float*>(source) + (part.begin - range.begin);
      std::transform(first, first + part.size(), values,
                     [](float x) { return flush_subnormal(x); });
      return true;
    });
  } else if (array == Array::master && record_.master == Master::float32) {
    const Range kept = range.within(owned_);
    if (!kept.empty()) {
      device.upload(locate(array, kept.begin).data,
                    static_cast<const float*>(source) + (kept.begin - range.begin),
                    kept.size() * size_of(DataType::float32));
    }
    write_converted(array, range, static_cast<const float*>(source));
  } else if (const Numbers numbers = locate(array, range.begin); numbers.type == type_of(array)) {
    device.upload(numbers.data, source, range.size() * size_of(numbers.type));
  } else {
    write_converted(array, range, static_cast<const float*>(source));
  }
  device.wait("FuseStep::Optimizer::write_state");
}

void StateAccess::write_converted(Array array, Range range, const float* source) const {
  const bool has_remainders = array == Array::master && record_.master == Master::remainder;
  const Numbers remainders{record_.behind_weight, DataType::int16};
  HostBatch host(range);
  for_each_batch(range, [&](Range part) {
    const Numbers numbers = locate(array == Array::master ? Array::weight : array, part.begin);
    host.as(numbers.type, has_remainders)
        .store<HostWalk>(0, static_cast<int>(part.size()), source + (part.begin - range.begin));
    engine_.device().upload(numbers.data, host.visible.data(), 2 * part.size());
    if (const Range kept = part.within(owned_); has_remainders && !kept.empty()) {
      engine_.device().upload(remainders.from(kept.begin - owned_.begin).data,
                              host.remainders.data() + (kept.begin - part.begin), 2 * kept.size());
    }
  });
}

void StateAccess::zero_moments() const {
  for (void* moment : record_.moments) {
    if (moment != nullptr)
      engine_.device().zero(moment, moment_bytes(record_.moment_type, owned_.size()));
  }
}

void StateAccess::refresh_master() const {
  launch_refresh_masters(engine_.device(), engine_.tables().owned(), record_.chunks());
}

}  // namespace fusestep::detail
