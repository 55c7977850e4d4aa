// SPDX-License-Identifier: Apache-2.0
#include "hdf5/metadata.hpp"

#include "hdf5/checksum.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <new>

namespace fusestep::detail::hdf5 {
namespace {

constexpr std::string_view reading_metadata = "read its metadata";
constexpr int deepest_group = 8;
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
    throw Error("its shape is not one that checkpoints use");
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
    // Any other would have HDF5 load a plugin, or is lossy.
    if (filter != H5Z_FILTER_DEFLATE && filter != H5Z_FILTER_SHUFFLE &&
        filter != H5Z_FILTER_FLETCHER32 && filter != H5Z_FILTER_SZIP && filter != H5Z_FILTER_NBIT) {
      throw Error("it uses filter " + std::to_string(filter) +
                  ", expected deflate, shuffle, fletcher32, szip or nbit");
    }
  }
  const Shape shape = shape_of(space);
  std::array<hsize_t, max_axes> extents{};
  const int axes = check(H5Pget_chunk(creation, max_axes, extents.data()), reading_metadata);
  if (axes != std::ssize(shape)) throw Error("its chunks do not fit its shape");
  const Shape chunk(extents.begin(), extents.begin() + axes);
  const std::int64_t chunk_bytes = checked_volume(chunk) * element_size;
  if (chunk_bytes == 0 || chunk_bytes > largest_chunk_bytes) {
    throw Error("its chunks have " + std::to_string(chunk_bytes) + " bytes, expected 1 to 2^30");
  }
  hsize_t expected = 1;
  for (int axis = 0; axis < axes; ++axis) expected *= (shape[axis] + chunk[axis] - 1) / chunk[axis];
  hsize_t stored = 0;
  check(H5Dget_num_chunks(dataset, space, &stored), reading_metadata);
  if (stored != expected) throw Error("its shape is larger than the data in the file");
}

hsize_t size_of_file(const SharedFile& file) {
  hsize_t size = 0;
  check(H5Fget_filesize(file.id(), &size), reading_metadata);
  return size;
}

/// The dataset's shape, once it is known that this file holds that many elements.
Shape stored_shape(const SharedFile& file, hid_t dataset, std::int64_t element_size) {
  const Handle creation(H5Dget_create_plist(dataset), reading_metadata);
  const H5D_layout_t layout = H5Pget_layout(*creation);
  // Before asking for the shape, for which a virtual dataset opens its sources.
  if (layout == H5D_VIRTUAL) throw Error("it is a virtual dataset, which would read other files");
  if (H5Pget_external_count(*creation) != 0) {
    throw Error("it has external storage, which would read other files");
  }
  const Handle space(H5Dget_space(dataset), reading_metadata);
  Shape shape = shape_of(*space);
  const auto bytes = static_cast<hsize_t>(volume(shape) * element_size);
  if (layout == H5D_CHUNKED) {
    require_whole_chunks(dataset, *creation, *space, element_size);
  } else if (H5Dget_storage_size(dataset) != bytes || bytes > size_of_file(file)) {
    throw Error("its shape is larger than the data in the file");
  }
  return shape;
}

ArrayType array_of(const SharedFile& file, hid_t dataset) {
  const Handle type(H5Dget_type(dataset), reading_metadata);
  ArrayType array = file.types().array_of(*type);
  array.shape = stored_shape(file, dataset, size_of(array.element) * (array.is_complex ? 2 : 1));
  if (array.is_complex) array.shape.push_back(2);
  if (array.shape.size() > max_axes) throw Error("its shape is not one that checkpoints use");
  return array;
}

bool is_string(hid_t type) {
  return H5Tget_class(type) == H5T_STRING && H5Tis_variable_str(type) == 0;
}

template <class Read>
std::string read_string(const SharedFile& file, hid_t type, const Read& read) {
  const std::size_t size = H5Tget_size(type);
  if (size == 0 || size > size_of_file(file)) throw Error("a string is larger than the file");
  std::string text(size, '\0');
  check(read(text.data()), reading_metadata);
  text.pop_back();
  return text;
}

Value read_attribute(const SharedFile& file, hid_t object, const std::string& name) {
  const Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT), reading_metadata);
  const Handle type(H5Aget_type(*attribute), reading_metadata);
  const Handle space(H5Aget_space(*attribute), reading_metadata);
  const auto read = [&](void* value) { return H5Aread(*attribute, *type, value); };
  const auto number = [&](auto value) {
    check(read(&value), reading_metadata);
    return value;
  };
  if (H5Sget_simple_extent_type(*space) == H5S_SCALAR) {
    if (H5Tequal(*type, file.types()[DataType::int64]) > 0) return number(std::int64_t{0});
    if (H5Tequal(*type, file.types()[DataType::float64]) > 0) return number(0.0);
    if (is_string(*type)) return read_string(file, *type, read);
  }
  throw Error("its attribute '" + name + "' is not of a type that checkpoints use");
}

/// A positive result ends the iteration, and is not HDF5's own.
constexpr herr_t out_of_memory = 1;

template <class Info>
herr_t collect_name(hid_t /*object*/, const char* name, const Info* /*info*/, void* names) try {
  static_cast<std::vector<std::string>*>(names)->emplace_back(name);
  return 0;
} catch (const std::bad_alloc&) {
  return out_of_memory;
}

void check_collected(herr_t status) {
  if (check(status, reading_metadata) == out_of_memory) throw std::bad_alloc();
}

Attributes read_attributes(const SharedFile& file, hid_t object) {
  std::vector<std::string> names;
  check_collected(
      H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect_name, &names));
  Attributes attributes;
  for (const std::string& name : names)
    attributes[unescape(name)] = read_attribute(file, object, name);
  return attributes;
}

/// Walks the tree of hard links.
class Walker {
 public:
  explicit Walker(const SharedFile& file)
      // Every link takes room, so more links than this are the same ones reached many ways.
      : file_(file), links_left_(static_cast<std::int64_t>(size_of_file(file) / 32)) {}

  Catalog walk() try {
    add_group(file_.id(), "", 0);
    return std::move(catalog_);
  } catch (const SystemFault&) {
    throw;
  } catch (const Error& error) {
    throw Error((place_.empty() ? "the root group" : place_) + ": " + error.what());
  }

 private:
  void add_group(hid_t group, const std::string& path, int depth) {
    if (depth > deepest_group) throw Error("its groups are nested too deeply");
    catalog_[path].attributes = read_attributes(file_, group);
    std::vector<std::string> links;
    check_collected(
        H5Literate(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect_name, &links));
    // Sorted, the links come in the order of the objects in the file.
    std::ranges::sort(links);
    for (const std::string& link : links) add_member(group, path, link, depth);
  }

  void add_member(hid_t group, const std::string& parent, const std::string& link, int depth) {
    const std::string path = place_ = parent + '/' + link;
    if (--links_left_ < 0) throw Error("the file has more links than objects");
    if (escape(unescape(link)) != link) throw Error("its name is not one that checkpoints use");
    H5L_info_t info{};
    check(H5Lget_info(group, link.c_str(), &info, H5P_DEFAULT), reading_metadata);
    if (info.type != H5L_TYPE_HARD) throw Error("it is an external link or a soft one");
    const Handle object(H5Oopen(group, link.c_str(), H5P_DEFAULT), reading_metadata);
    if (H5Iget_type(*object) == H5I_GROUP) return add_group(*object, path, depth + 1);

    const Handle type(H5Dget_type(*object), reading_metadata);
    if (!is_string(*type)) {
      catalog_[path] = {.attributes = read_attributes(file_, *object),
                        .array = array_of(file_, *object)};
      return;
    }
    if (!stored_shape(file_, *object, static_cast<std::int64_t>(H5Tget_size(*type))).empty()) {
      throw Error("it is an array of strings");
    }
    catalog_[parent].attributes[unescape(link)] = read_string(file_, *type, [&](void* text) {
      return H5Dread(*object, *type, H5S_ALL, H5S_ALL, H5P_DEFAULT, text);
    });
  }

  const SharedFile& file_;
  std::int64_t links_left_;
  Catalog catalog_;
  std::string place_;
};

}  // namespace

std::int64_t read_version(const SharedFile& file) {
  const auto has = [&](const char* name) {
    return check(H5Aexists(file.id(), name), reading_metadata) > 0;
  };
  try {
    if (has("format") && has("version") &&
        read_attribute(file, file.id(), "format") == Value(format_name)) {
      const Value version = read_attribute(file, file.id(), "version");
      if (const auto* number = std::get_if<std::int64_t>(&version); number && *number > 0) {
        return *number;
      }
    }
  } catch (const SystemFault&) {
    throw;
  } catch (const Error& error) {
    throw Error(std::string("it is damaged or not a FuseStep checkpoint: ") + error.what());
  }
  throw Error("it is an HDF5 file, but not a FuseStep checkpoint");
}

Metadata read_metadata(const SharedFile& file) {
  Metadata result{.catalog = Walker(file).walk()};
  Attributes& root = result.catalog[""].attributes;
  const Value stated = root["checksum"];
  for (const char* name : {"format", "version", "checksum"}) root.erase(name);
  const auto table = result.catalog.extract(checksums_path);
  const std::uint64_t catalog_checksum = checksum(encode(result.catalog));
  if (stated != Value(std::bit_cast<std::int64_t>(catalog_checksum))) {
    throw Error("the checksum of its names, shapes and settings is wrong: the file was altered");
  }

  result.checksums.resize(std::ranges::count_if(
      result.catalog, [](const auto& entry) { return entry.second.array.has_value(); }));
  const ArrayType expected = checksum_table(result.checksums.size());
  if (table.empty() || table.mapped().array != expected) {
    throw Error("its table of checksums is missing or of the wrong size");
  }
  if (!result.checksums.empty()) {
    file.read(*file.open(checksums_path), expected, whole(expected.shape),
              reinterpret_cast<std::byte*>(result.checksums.data()));
  }
  for (std::uint64_t& sum : result.checksums) sum -= catalog_checksum;
  return result;
}

void require_array(const SharedFile& file, hid_t dataset, const ArrayType& expected) {
  if (array_of(file, dataset) != expected) throw Error("the file changed while it was opened");
}

}  // namespace fusestep::detail::hdf5
