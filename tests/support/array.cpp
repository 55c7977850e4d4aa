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

}  // namespace

Array::Array(Type type, const Values& values, std::size_t offset, const Shape& shape)
    : type_(type),
      allocation_(Kokkos::view_alloc("test::Array", Kokkos::WithoutInitializing),
                  2 * guard_bytes + (offset + values.size()) * bytes_of(type)) {
  upload(allocation_.data(), std::vector<unsigned char>(allocation_.size(), guard_value));
  detail::ViewRecord record = detail::record_of(allocation_);
  record.data = allocation_.data() + guard_bytes + offset * bytes_of(type);
  record.type = data_type(type);
  const Shape extents = shape.empty() ? Shape{std::ssize(values)} : shape;
  record.rank = static_cast<int>(extents.size());
  std::int64_t stride = 1;
  for (std::size_t axis = extents.size(); axis-- > 0;) {
    record.extents[axis] = extents[axis];
    record.strides[axis] = stride;
    stride *= extents[axis];
  }
  view_ = AnyView(record);
  write(values);
}

Array::Array(const AnyView& view) : type_(type_of(view)), view_(view) {}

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
    upload(view_.impl_record().data, values);
  } else if (type_ == Type::fp32) {
    upload(view_.impl_record().data, std::vector<float>(values.begin(), values.end()));
  } else {
    std::vector<std::uint16_t> bits(values.size());
    for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = encode(type_, values[i]);
    write_bits(bits);
  }
}

void Array::write_bits(const std::vector<std::uint16_t>& bits) const {
  upload(view_.impl_record().data, bits);
}

Values Array::read() const {
  void* const data = view_.impl_record().data;
  if (type_ == Type::fp64) return download<double>(data, size());
  if (type_ == Type::fp32) {
    const std::vector<float> values = download<float>(data, size());
    return {values.begin(), values.end()};
  }
  const std::vector<std::uint16_t> bits = download<std::uint16_t>(data, size());
  Values values(bits.size());
  for (std::size_t i = 0; i < bits.size(); ++i) values[i] = decode(type_, bits[i]);
  return values;
}

bool Array::guards_intact() const {
  if (!allocation_.is_allocated()) return true;
  auto bytes = download<unsigned char>(allocation_.data(), allocation_.size());
  const auto first =
      bytes.begin() + (static_cast<unsigned char*>(view_.impl_record().data) - allocation_.data());
  bytes.erase(first, bytes.end() - guard_bytes);
  return std::ranges::count(bytes, guard_value) == std::ssize(bytes);
}

AnyView device_flag(std::int32_t value) {
  const Kokkos::View<std::int32_t> flag("test::flag");
  upload(flag.data(), std::vector{value});
  return flag;
}

}  // namespace fusestep::test
