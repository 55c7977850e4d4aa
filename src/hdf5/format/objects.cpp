// SPDX-License-Identifier: Apache-2.0
#include "hdf5/format/objects.hpp"

#include <algorithm>
#include <limits>
#include <memory>

namespace fusestep::detail::hdf5 {
namespace {

/// HDF5 allocates a whole chunk to inflate it.
constexpr std::int64_t largest_chunk_bytes = std::int64_t{1} << 30;

/// The product, or an error if it would not fit the bytes of any file.
std::int64_t checked_volume(const Shape& shape) {
  std::int64_t product = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0 || extent > (std::numeric_limits<std::int64_t>::max() / 16) / product) {
      throw Error("its shape is too large");
    }
    product *= std::max<std::int64_t>(extent, 1);
  }
  return volume(shape);
}

Shape shape_of(hid_t space) {
  const int axes = check(H5Sget_simple_extent_ndims(space), reading_metadata);
  if (axes > static_cast<int>(max_axes) || H5Sget_simple_extent_type(space) == H5S_NULL) {
    throw Unreadable("its shape is not one that checkpoints use");
  }
  std::array<hsize_t, max_axes> extents{};
  check(H5Sget_simple_extent_dims(space, extents.data(), nullptr), reading_metadata);
  Shape shape(extents.begin(), extents.begin() + axes);
  checked_volume(shape);
  return shape;
}

void require_whole_chunks(hid_t dataset, hid_t creation, hid_t space, std::int64_t element_size) {
  for (int index = check(H5Pget_nfilters(creation), reading_metadata); index-- > 0;) {
    const H5Z_filter_t filter =
        H5Pget_filter2(creation, index, nullptr, nullptr, nullptr, 0, nullptr, nullptr);
    // Any other filter is lossy, or would make HDF5 load a plugin.
    if (filter != H5Z_FILTER_DEFLATE && filter != H5Z_FILTER_SHUFFLE &&
        filter != H5Z_FILTER_FLETCHER32 && filter != H5Z_FILTER_SZIP && filter != H5Z_FILTER_NBIT) {
      throw Unreadable("it uses filter " + std::to_string(filter) +
                       ", expected deflate, shuffle, fletcher32, szip or nbit");
    }
    if (H5Zfilter_avail(filter) <= 0) {
      throw Unreadable("it uses filter " + std::to_string(filter) + ", which this HDF5 lacks");
    }
  }
  const Shape shape = shape_of(space);
  std::array<hsize_t, max_axes> extents{};
  const int axes = check(H5Pget_chunk(creation, max_axes, extents.data()), reading_metadata);
  if (axes != std::ssize(shape)) throw Error("its chunks do not fit its shape");
  const Shape chunk(extents.begin(), extents.begin() + axes);
  const std::int64_t chunk_bytes = checked_volume(chunk) * element_size;
  if (chunk_bytes == 0 || chunk_bytes > largest_chunk_bytes) {
    throw Unreadable("its chunks have " + std::to_string(chunk_bytes) +
                     " bytes, expected 1 to 2^30");
  }
  hsize_t expected = 1;
  for (int axis = 0; axis < axes; ++axis) expected *= (shape[axis] + chunk[axis] - 1) / chunk[axis];
  hsize_t stored = 0;
  check(H5Dget_num_chunks(dataset, space, &stored), reading_metadata);
  if (stored != expected) throw Error("its shape is larger than the data in the file");
}

/// The dataset's shape, once it is known that this file holds that many elements.
Shape stored_shape(const SourceFile& file, hid_t dataset, std::optional<std::int64_t> address,
                   std::int64_t element_size) {
  Handle creation;
  // The creation properties are slow to get, and a dataset with an address needs no check of them.
  if (!address) {
    creation = Handle(H5Dget_create_plist(dataset), reading_metadata);
    // Check this before asking for the shape, which makes a virtual dataset open its sources.
    if (H5Pget_layout(*creation) == H5D_VIRTUAL) {
      throw Unreadable("it is a virtual dataset, which would read other files");
    }
    if (H5Pget_external_count(*creation) != 0) {
      throw Unreadable("it has external storage, which would read other files");
    }
  }
  const Handle space(H5Dget_space(dataset), reading_metadata);
  Shape shape = shape_of(*space);
  const std::int64_t bytes = volume(shape) * element_size;
  if (!address && H5Pget_layout(*creation) == H5D_CHUNKED) {
    require_whole_chunks(dataset, *creation, *space, element_size);
  } else if (H5Dget_storage_size(dataset) != static_cast<hsize_t>(bytes) ||
             bytes > file.size() - address.value_or(0)) {
    throw Error("its shape is larger than the data in the file");
  }
  return shape;
}

template <class Read>
std::string read_string(const SourceFile& file, hid_t type, const Read& read) {
  if (H5Tis_variable_str(type) > 0) {
    char* text = nullptr;
    check(read(static_cast<void*>(&text)), reading_metadata);
    const std::unique_ptr<void, herr_t (*)(void*)> owner(text, H5free_memory);
    return text != nullptr ? text : "";
  }
  const std::size_t size = H5Tget_size(type);
  if (size == 0 || size > static_cast<std::size_t>(file.size())) {
    throw Error("a string is larger than the file");
  }
  std::string text(size, '\0');
  check(read(text.data()), reading_metadata);
  if (text.back() == '\0') text.pop_back();
  return text;
}

}  // namespace

Value read_attribute(const SourceFile& file, hid_t object, const std::string& name) {
  const Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT), reading_metadata);
  const Handle type(H5Aget_type(*attribute), reading_metadata);
  const Handle space(H5Aget_space(*attribute), reading_metadata);
  const auto number = [&](auto value, DataType wanted) {
    check(H5Aread(*attribute, file.types()[wanted], &value), reading_metadata);
    return value;
  };
  if (H5Sget_simple_extent_type(*space) == H5S_SCALAR) {
    const H5T_class_t kind = H5Tget_class(*type);
    if (kind == H5T_INTEGER || kind == H5T_ENUM) return number(std::int64_t{0}, DataType::int64);
    if (kind == H5T_FLOAT) return number(0.0, DataType::float64);
    if (kind == H5T_STRING) {
      return read_string(file, *type, [&](void* text) { return H5Aread(*attribute, *type, text); });
    }
  }
  throw Unreadable("its attribute '" + name + "' is not of a type that checkpoints use");
}

Dataset describe_dataset(const SourceFile& file, hid_t dataset) {
  Dataset found;
  if (const haddr_t address = H5Dget_offset(dataset);
      address <= static_cast<haddr_t>(file.size())) {
    found.address = static_cast<std::int64_t>(address);
  }
  const Handle type(H5Dget_type(dataset), reading_metadata);
  const auto element_size = static_cast<std::int64_t>(H5Tget_size(*type));
  found.array = file.types().array_of(*type);
  if (!found.array && H5Tget_class(*type) != H5T_STRING) {
    throw Unreadable("its type is not one that checkpoints use");
  }
  // A string of any length is stored as a reference of 16 bytes.
  const bool is_reference = !found.array && H5Tis_variable_str(*type) > 0;
  Shape shape = stored_shape(file, dataset, found.address, is_reference ? 16 : element_size);
  if (!found.array) {
    if (!shape.empty()) throw Unreadable("it is an array of strings");
    found.text = read_string(file, *type, [&](void* text) {
      return H5Dread(dataset, *type, H5S_ALL, H5S_ALL, H5P_DEFAULT, text);
    });
    return found;
  }
  if (found.array->is_complex) shape.push_back(2);
  if (shape.size() > max_axes) throw Unreadable("its shape is not one that checkpoints use");
  found.array->shape = std::move(shape);
  return found;
}

}  // namespace fusestep::detail::hdf5
