// SPDX-License-Identifier: Apache-2.0
#include "hdf5/format/source_file.hpp"

#include "comm/channel.hpp"
#include "hdf5/bytes/slice.hpp"

#include <cstring>
#include <vector>

namespace fusestep::detail::hdf5 {

SourceFile::SourceFile(InputFile& input) : image_(&input) {
  blaming_file([&] {
    file_ = Handle(H5Fopen("file", H5F_ACC_RDONLY, driver_.access()), "open it as an HDF5 file");
  });
}

void SourceFile::rethrow_as_found() const {
  if (image_.fault) std::rethrow_exception(image_.fault);
  try {
    throw;
  } catch (const SystemFault&) {
    throw;
  } catch (const Unreadable&) {
    throw;
  } catch (const Error& error) {
    throw Damaged(error.what());
  }
}

void SourceFile::read(const std::string& path, const ArrayType& array, Range elements,
                      std::byte* target) {
  const std::string action = "read the dataset " + path;
  if (path != dataset_path_) {
    const Handle access(H5Pcreate(H5P_DATASET_ACCESS), set_up);
    // Room for the chunks that h5repack makes, so that each is inflated once and not once a domain.
    check(H5Pset_chunk_cache(*access, 1021, std::size_t{33} << 20, 1), set_up);
    dataset_ = Handle(H5Dopen2(*file_, path.c_str(), *access), action);
    dataset_path_ = path;
  }
  const std::int64_t size = size_of(array.element);
  const std::int64_t parts = array.is_complex ? 2 : 1;
  const Range whole{elements.begin / parts, divide_up(elements.end, parts)};
  std::vector<std::byte> found(static_cast<std::size_t>(whole.size() * parts * size));

  const Handle complex = array.is_complex ? types_.complex_of(array.element) : Handle();
  const Shape shape = array.stored_shape();
  const Handle in_file = make_space(shape);
  std::byte* next = found.data();
  const auto read_selected = [&](const Shape& box) {
    check(H5Dread(*dataset_, array.is_complex ? *complex : types_[array.element], *make_space(box),
                  *in_file, H5P_DEFAULT, next),
          action);
    next += volume(box) * parts * size;
  };
  if (shape.empty()) {
    read_selected({});
  } else {
    for_each_box(shape, whole, [&](const PerAxis& start, const PerAxis& counts) {
      const std::vector<hsize_t> first(start.begin(), start.end());
      const std::vector<hsize_t> count(counts.begin(), counts.end());
      check(H5Sselect_hyperslab(*in_file, H5S_SELECT_SET, first.data(), nullptr, count.data(),
                                nullptr),
            action);
      read_selected(Shape(counts.begin(), counts.begin() + std::ssize(shape)));
    });
  }
  std::memcpy(target, &found[(elements.begin % parts) * size], elements.size() * size);
}

}  // namespace fusestep::detail::hdf5
