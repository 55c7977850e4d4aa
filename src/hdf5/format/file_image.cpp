// SPDX-License-Identifier: Apache-2.0
#include "hdf5/format/file_image.hpp"

#include "hdf5/format/hdf5.hpp"
#include "hdf5/format/memory_driver.hpp"

#include <algorithm>
#include <bit>

namespace fusestep::detail::hdf5 {
namespace {

/// A group's string above this length becomes a dataset, as h5repack cannot copy large attributes.
constexpr std::size_t longest_attribute = 4096;

class Builder {
 public:
  /// Opens the file that `image` holds.
  explicit Builder(SparseImage& image) : driver_(image) {
    set_properties();
    file_ = Handle(H5Fopen("file", H5F_ACC_RDWR, driver_.access()), "open it for editing");
  }

  /// Creates a new file in `image`.
  Builder(SparseImage& image, std::size_t nodes) : driver_(image) {
    set_properties();
    // The format of 1.8 is the first with checksums on all metadata, and every reader takes it.
    check(H5Pset_libver_bounds(driver_.access(), H5F_LIBVER_V18, H5F_LIBVER_V18), set_up);
    // Keeps the metadata together, in a few blocks.
    check(H5Pset_meta_block_size(driver_.access(), std::max<std::size_t>(2048, 32 * nodes)),
          set_up);
    const Handle root(H5Pcreate(H5P_FILE_CREATE), set_up);
    check(H5Pset_obj_track_times(*root, false), set_up);
    file_ = Handle(H5Fcreate("file", H5F_ACC_EXCL, *root, driver_.access()), "lay out the file");
  }

  /// Removes the root's link or attribute of this name, if there is one.
  void remove_from_root(const char* name) {
    if (check(H5Aexists(*file_, name), set_up) > 0) check(H5Adelete(*file_, name), set_up);
    if (check(H5Lexists(*file_, name, H5P_DEFAULT), set_up) > 0) {
      check(H5Ldelete(*file_, name, H5P_DEFAULT), set_up);
    }
  }

  void add_group(const std::string& path, const Attributes& attributes) {
    const Handle group(path.empty()
                           ? H5Gopen2(*file_, "/", H5P_DEFAULT)
                           : H5Gcreate2(*file_, path.c_str(), *link_, *group_, H5P_DEFAULT),
                       "create the group " + path);
    for (const auto& [name, value] : attributes) {
      const auto* text = std::get_if<std::string>(&value);
      if (text != nullptr && text->size() > longest_attribute) {
        const Handle type = string_type(*text);
        const Handle dataset = create_dataset(child_path(path, name), *type, {});
        check(H5Dwrite(*dataset, *type, H5S_ALL, H5S_ALL, H5P_DEFAULT, text->c_str()),
              "write the string " + name);
      } else {
        add_attribute(*group, name, value);
      }
    }
  }

  StoredArray add_array(const std::string& path, const ArrayType& array,
                        const Attributes& attributes) {
    const Handle dataset =
        array.is_complex
            ? create_dataset(path, *types_.complex_of(array.element), array.stored_shape())
            : create_dataset(path, types_[array.element], array.shape);
    for (const auto& [name, value] : attributes) add_attribute(*dataset, name, value);
    if (array.bytes() == 0) return {};
    const haddr_t address = H5Dget_offset(*dataset);
    if (address == HADDR_UNDEF) fail("place the dataset " + path);
    return {static_cast<std::int64_t>(address), volume(array.shape), size_of(array.element)};
  }

  void finish() {
    parent_.close(set_up);
    file_.close("lay out the file");
  }

 private:
  void set_properties() {
    check(H5Pset_char_encoding(*link_, H5T_CSET_UTF8), set_up);
    check(H5Pset_char_encoding(*attribute_, H5T_CSET_UTF8), set_up);
    // Without times, the same state gives the same file.
    for (const hid_t list : {*group_, *dataset_})
      check(H5Pset_obj_track_times(list, false), set_up);
    check(H5Pset_alloc_time(*dataset_, H5D_ALLOC_TIME_EARLY), set_up);
    check(H5Pset_fill_time(*dataset_, H5D_FILL_TIME_NEVER), set_up);
  }

  /// The type includes the terminator, because HDF5 has no strings of size 0.
  static Handle string_type(const std::string& text) {
    Handle type(H5Tcopy(H5T_C_S1), set_up);
    check(H5Tset_size(*type, text.size() + 1), "store a string of this length");
    check(H5Tset_cset(*type, H5T_CSET_UTF8), set_up);
    return type;
  }

  Handle create_dataset(const std::string& path, hid_t type, const Shape& shape) {
    if (shape != space_shape_) space_ = make_space(space_shape_ = shape);
    // Neighbours share a group, which is then looked up once.
    const std::size_t link = path.rfind('/') + 1;
    if (std::string_view(path).substr(0, link) != parent_path_) {
      parent_path_ = path.substr(0, link);
      parent_ = Handle(H5Gopen2(*file_, parent_path_.c_str(), H5P_DEFAULT), set_up);
    }
    const hid_t dataset =
        H5Dcreate2(*parent_, &path[link], type, *space_, *link_, *dataset_, H5P_DEFAULT);
    if (dataset < 0) fail("create the dataset " + path);
    return {dataset, set_up};
  }

  void add_attribute(hid_t object, const std::string& name, const Value& value) {
    const auto add = [&](hid_t type, const void* data) {
      const hid_t id =
          H5Acreate2(object, escape(name).c_str(), type, *scalar_, *attribute_, H5P_DEFAULT);
      if (id < 0) fail("create the attribute " + name);
      check(H5Awrite(*Handle(id, set_up), type, data), "write an attribute");
    };
    if (const auto* integer = std::get_if<std::int64_t>(&value)) {
      add(types_[DataType::int64], integer);
    } else if (const auto* real = std::get_if<double>(&value)) {
      add(types_[DataType::float64], real);
    } else {
      const auto& text = std::get<std::string>(value);
      if (text.size() != text_size_) text_type_ = string_type(text);
      text_size_ = text.size();
      add(*text_type_, text.c_str());
    }
  }

  MemoryDriver driver_;
  Types types_;
  Handle scalar_ = make_space({});
  Handle link_{H5Pcreate(H5P_LINK_CREATE), set_up};
  Handle attribute_{H5Pcreate(H5P_ATTRIBUTE_CREATE), set_up};
  Handle group_{H5Pcreate(H5P_GROUP_CREATE), set_up};
  Handle dataset_{H5Pcreate(H5P_DATASET_CREATE), set_up};
  // The latest dataspace and string type are kept, as consecutive objects often share them.
  Shape space_shape_;
  Handle space_ = make_space({});
  std::size_t text_size_ = 0;
  Handle text_type_ = string_type("");
  Handle file_;
  std::string parent_path_;
  Handle parent_;
};

/// Adds the list of names to the root's attributes, and then the checksum, which it returns.
std::uint64_t seal(Catalog& catalog) {
  std::string names = list_names(catalog);
  Attributes& root = catalog[""].attributes;
  root[names_attribute] = std::move(names);
  const std::uint64_t sum = checksum_of(catalog);
  root["checksum"] = std::bit_cast<std::int64_t>(sum);
  return sum;
}

}  // namespace

FileImage build_file_image(Catalog catalog) {
  const Silence silence;
  FileImage file{.catalog_checksum = seal(catalog)};
  catalog[""].attributes.insert({{"format", format_name}, {"version", newest_format_version}});
  Builder builder(file.bytes, catalog.size());
  // A path sorts before those below it, so groups come before their members.
  for (const auto& [path, node] : catalog) {
    if (node.array) {
      file.arrays.resize(std::max(file.arrays.size(), node.number + 1));
      file.arrays[node.number] = builder.add_array(path, *node.array, node.attributes);
      file.listed.push_back(node.number);
    } else {
      builder.add_group(path, node.attributes);
    }
  }
  file.arrays.push_back(builder.add_array(checksums_path, checksum_table(file.listed.size()), {}));
  builder.finish();
  return file;
}

void replace_checksums(SparseImage& image, Catalog catalog, std::vector<std::uint64_t> sums) {
  const Silence silence;
  const std::uint64_t catalog_checksum = seal(catalog);
  for (std::uint64_t& sum : sums) sum += catalog_checksum;
  Builder builder(image);
  for (const char* name : {"checksum", "checksums", names_attribute})
    builder.remove_from_root(name);
  builder.add_group("", catalog[""].attributes);
  const StoredArray table = builder.add_array(checksums_path, checksum_table(sums.size()), {});
  builder.finish();
  image.write(table.address, std::as_bytes(std::span(sums)));
}

}  // namespace fusestep::detail::hdf5
