// SPDX-License-Identifier: Apache-2.0
#include "support/array.hpp"

#include <algorithm>
#include <memory>
#include <stdexcept>

namespace fusestep::test {
namespace {

using DeviceBytes = Kokkos::View<unsigned char*>;
using HostBytes = Kokkos::View<unsigned char*, Kokkos::HostSpace>;

constexpr std::size_t guard_bytes = 64;
constexpr unsigned char guard_value = 0x5A;
constexpr unsigned char gap_value = 0xFF;

detail::DataType data_type(Type type) {
  switch (type) {
    case Type::fp32: return detail::data_type_of<float>();
    case Type::fp64: return detail::data_type_of<double>();
    case Type::fp16: return detail::data_type_of<Float16>();
    default: return detail::data_type_of<BFloat16>();
  }
}

Type type_of(const AnyView& view) {
  for (const Type type : {Type::fp32, Type::fp64, Type::fp16, Type::bf16}) {
    if (data_type(type) == view.impl_record().type) return type;
  }
  throw std::invalid_argument("an Array holds floating-point numbers");
}

template <class T>
void upload(void* device, std::vector<T> host) {
  const std::size_t bytes = host.size() * sizeof(T);
  Kokkos::deep_copy(DeviceBytes(static_cast<unsigned char*>(device), bytes),
                    HostBytes(reinterpret_cast<unsigned char*>(host.data()), bytes));
}

template <class T>
std::vector<T> download(void* device, std::size_t count) {
  std::vector<T> host(count);
  Kokkos::deep_copy(HostBytes(reinterpret_cast<unsigned char*>(host.data()), count * sizeof(T)),
                    DeviceBytes(static_cast<unsigned char*>(device), count * sizeof(T)));
  return host;
}

/// Sets the record's strides. Returns the offset of its first element and the size of the memory
/// that it spans, both in elements.
std::pair<std::int64_t, std::int64_t> space_out(detail::ViewRecord& record, Spacing spacing) {
  const std::int64_t ghosts = spacing == Spacing::ghost_cells ? 2 : 0;
  std::int64_t stride = spacing == Spacing::one_component ? 3 : 1;
  std::int64_t first = stride - 1;
  for (int place = 0; place < record.rank; ++place) {
    const int axis = spacing == Spacing::transposed ? place : record.rank - 1 - place;
    const std::int64_t extent = record.extents[axis];
    record.strides[axis] = spacing == Spacing::reversed ? -stride : stride;
    first +=
        stride * (spacing == Spacing::reversed ? std::max<std::int64_t>(extent - 1, 0) : ghosts);
    stride *= extent + 2 * ghosts;
  }
  return {first, stride};
}

}  // namespace

template <class T>
std::vector<T> Array::span() const {
  return download<T>(start_, span_size_);
}

template <class T>
std::vector<T> Array::elements() const {
  std::vector<T> all = span<T>();
  if (span_size_ == size() && places_.empty()) return all;
  std::vector<T> picked;
  picked.reserve(places_.size());
  for (const std::size_t place : places_) picked.push_back(all[place]);
  return picked;
}

template <class T>
void Array::set_elements(const std::vector<T>& values) const {
  if (places_.empty()) return upload(start_, values);
  std::vector<T> all = span<T>();
  for (std::size_t i = 0; i < places_.size(); ++i) all[places_[i]] = values[i];
  upload(start_, all);
}

Array::Array(Type type, const Values& values, std::size_t offset, const Shape& shape,
             Spacing spacing)
    : type_(type) {
  const Shape extents = shape.empty() ? Shape{std::ssize(values)} : shape;
  detail::ViewRecord form{.rank = static_cast<int>(extents.size())};
  std::ranges::copy(extents, form.extents.begin());
  const auto [first, count] = space_out(form, spacing);
  span_size_ = static_cast<std::size_t>(count);
  allocation_ = DeviceBytes(Kokkos::view_alloc("test::Array", Kokkos::WithoutInitializing),
                            2 * guard_bytes + (offset + span_size_) * bytes_of(type));
  upload(allocation_.data(), std::vector<unsigned char>(allocation_.size(), guard_value));
  start_ = allocation_.data() + guard_bytes + offset * bytes_of(type);

  detail::ViewRecord record = detail::record_of(allocation_);
  record.data = static_cast<unsigned char*>(start_) + first * bytes_of(type);
  record.type = data_type(type);
  record.rank = form.rank;
  record.extents = form.extents;
  record.strides = form.strides;
  view_ = AnyView(record);
  if (spacing != Spacing::dense) {
    upload(start_, std::vector<unsigned char>(span_size_ * bytes_of(type), gap_value));
    places_.resize(values.size(), static_cast<std::size_t>(first));
  }
  for (std::size_t i = 0; i < places_.size(); ++i) {
    for (std::size_t rest = i, axis = extents.size(); axis-- > 0; rest /= extents[axis]) {
      places_[i] += rest % extents[axis] * record.strides[axis];
    }
  }
  write(values);
}

Array::Array(const AnyView& view)
    : type_(type_of(view)), start_(view.impl_record().data), view_(view) {
  span_size_ = size();
}

Shape Array::shape() const {
  const detail::ViewRecord& record = view_.impl_record();
  return {record.extents.begin(), record.extents.begin() + record.rank};
}

std::size_t Array::size() const {
  std::size_t count = 1;
  for (const std::int64_t extent : shape()) count *= extent;
  return count;
}

void Array::write(const Values& values) const {
  if (values.size() != size()) throw std::invalid_argument("wrong number of values for an Array");
  if (type_ == Type::fp64) {
    set_elements(values);
  } else if (type_ == Type::fp32) {
    set_elements(std::vector<float>(values.begin(), values.end()));
  } else {
    std::vector<std::uint16_t> bits(values.size());
    for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = encode(type_, values[i]);
    write_bits(bits);
  }
}

void Array::write_bits(const std::vector<std::uint16_t>& bits) const { set_elements(bits); }

Values Array::read() const {
  if (type_ == Type::fp64) return elements<double>();
  if (type_ == Type::fp32) {
    const std::vector<float> values = elements<float>();
    return {values.begin(), values.end()};
  }
  const std::vector<std::uint16_t> bits = elements<std::uint16_t>();
  Values values(bits.size());
  for (std::size_t i = 0; i < bits.size(); ++i) values[i] = decode(type_, bits[i]);
  return values;
}

bool Array::guards_intact() const {
  if (!allocation_.is_allocated()) return true;
  auto bytes = download<unsigned char>(allocation_.data(), allocation_.size());
  const auto first = bytes.begin() + (static_cast<unsigned char*>(start_) - allocation_.data());
  const auto end = bytes.end() - guard_bytes;
  if (!places_.empty()) {
    for (const std::size_t place : places_) {
      std::fill_n(first + static_cast<std::ptrdiff_t>(place * bytes_of(type_)), bytes_of(type_),
                  gap_value);
    }
    if (std::count(first, end, gap_value) != end - first) return false;
  }
  bytes.erase(first, end);
  return std::ranges::count(bytes, guard_value) == std::ssize(bytes);
}

AnyView device_flag(std::int32_t value) {
  const Kokkos::View<std::int32_t> flag("test::flag");
  upload(flag.data(), std::vector{value});
  return flag;
}

}  // namespace fusestep::test
