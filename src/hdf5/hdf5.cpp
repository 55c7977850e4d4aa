// SPDX-License-Identifier: Apache-2.0
#include "hdf5/hdf5.hpp"

#include <fusestep/config.hpp>

#if FUSESTEP_HAS_MPI
#include "comm/mpi_channel.hpp"
#endif

#include <algorithm>
#include <vector>

#if FUSESTEP_HAS_MPI && !defined(H5_HAVE_PARALLEL)
#error "Sharded checkpoints need parallel HDF5. Use one, or switch off MPI or HDF5 in FuseStep."
#endif
#if !H5_VERSION_GE(1, 10, 7)
#error "FuseStep needs HDF5 1.10.7 or later."
#endif

namespace fusestep::detail::hdf5 {
namespace {

Handle copy_of(hid_t type) { return {H5Tcopy(type), set_up}; }

Handle two_byte_float(std::size_t exponent_bits) {
  const std::size_t mantissa_bits = 15 - exponent_bits;
  Handle type = copy_of(H5T_IEEE_F32LE);
  check(H5Tset_fields(*type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits), set_up);
  check(H5Tset_size(*type, 2), set_up);
  check(H5Tset_ebias(*type, (std::size_t{1} << (exponent_bits - 1)) - 1), set_up);
  return type;
}

/// A box of an array, as HDF5 wants it.
struct Selection {
  Handle type;
  Handle in_memory;
  Handle in_file;
};

Selection select(const Types& types, hid_t dataset, const ArrayType& array, Box box) {
  Handle type;
  if (array.is_complex) {
    const std::size_t last = --box.axes;
    type = types.complex_of(array.element,
                            {box.start.at(last), box.start.at(last) + box.count.at(last)});
  } else {
    type = copy_of(types[array.element]);
  }
  constexpr std::string_view action = "select a part of a dataset";
  Handle in_file(H5Dget_space(dataset), action);
  if (box.axes > 0) {
    const std::vector<hsize_t> start(box.start.begin(), box.start.end());
    const std::vector<hsize_t> count(box.count.begin(), box.count.end());
    check(
        H5Sselect_hyperslab(*in_file, H5S_SELECT_SET, start.data(), nullptr, count.data(), nullptr),
        action);
  }
  return {std::move(type), make_space(Shape(box.count.begin(), box.count.begin() + box.axes)),
          std::move(in_file)};
}

herr_t refuse_link(const char* /*parent_file*/, const char* /*parent_group*/, const char* /*file*/,
                   const char* /*object*/, unsigned* /*flags*/, hid_t /*access*/, void* /*data*/) {
  return -1;
}

}  // namespace

void fail(std::string_view action) {
  struct Cause {
    std::string text;
    bool is_systems = false;
  } cause;
  const auto innermost = [](unsigned /*depth*/, const H5E_error2_t* error, void* data) -> herr_t {
    Cause& found = *static_cast<Cause*>(data);
    if (error->desc != nullptr) found.text = error->desc;
    // HDF5 has no class of errors for failed system calls, but always quotes their errno.
    found.is_systems = error->maj_num == H5E_RESOURCE || error->min_num == H5E_MPI ||
                       error->min_num == H5E_MPIERRSTR ||
                       found.text.find("errno = ") != std::string::npos;
    return 1;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &cause);
  H5Eclear2(H5E_DEFAULT);
  const std::string text =
      "cannot " + std::string(action) + (cause.text.empty() ? "" : " (HDF5: " + cause.text + ")");
  if (cause.is_systems) throw SystemFault(text);
  throw Error(text);
}

Silence::Silence()
    : changed_(H5Eget_auto2(H5E_DEFAULT, &printer_, &printer_data_) >= 0 &&
               H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr) >= 0) {}

Silence::~Silence() {
  if (changed_) H5Eset_auto2(H5E_DEFAULT, printer_, printer_data_);
}

Types::Types()
    : types_{copy_of(H5T_IEEE_F32LE), copy_of(H5T_IEEE_F64LE), two_byte_float(5),
             two_byte_float(8),       copy_of(H5T_STD_I8LE),   copy_of(H5T_STD_U8LE),
             copy_of(H5T_STD_I16LE),  copy_of(H5T_STD_U16LE),  copy_of(H5T_STD_I32LE),
             copy_of(H5T_STD_U32LE),  copy_of(H5T_STD_I64LE),  copy_of(H5T_STD_U64LE)} {}

Handle Types::complex_of(DataType element, Range parts) const {
  const auto size = static_cast<std::size_t>(size_of(element));
  Handle type(H5Tcreate(H5T_COMPOUND, parts.size() * size), set_up);
  for (std::int64_t part = parts.begin; part < parts.end; ++part) {
    check(H5Tinsert(*type, part == 0 ? "r" : "i", (part - parts.begin) * size, (*this)[element]),
          set_up);
  }
  return type;
}

ArrayType Types::array_of(hid_t type) const {
  const auto found =
      std::ranges::find_if(types_, [&](const Handle& ours) { return H5Tequal(*ours, type) > 0; });
  if (found != types_.end()) return {.element = static_cast<DataType>(found - types_.begin())};
  for (const DataType part :
       {DataType::float32, DataType::float64, DataType::float16, DataType::bfloat16}) {
    if (H5Tequal(*complex_of(part), type) > 0) return {.element = part, .is_complex = true};
  }
  throw Error("its type is not one that checkpoints use");
}

Handle make_space(const Shape& shape) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return {shape.empty() ? H5Screate(H5S_SCALAR)
                        : H5Screate_simple(static_cast<int>(shape.size()), extents.data(), nullptr),
          "describe a shape"};
}

Handle file_access() {
  Handle access(H5Pcreate(H5P_FILE_ACCESS), set_up);
  // A file never changes once it has its name, and many cluster file systems have no locks.
  check(H5Pset_file_locking(*access, false, true), set_up);
  // The cache counts bytes in the file; in memory an entry takes some twenty times as many.
  H5AC_cache_config_t cache{};
  cache.version = H5AC__CURR_CACHE_CONFIG_VERSION;
  check(H5Pget_mdc_config(*access, &cache), set_up);
  cache.set_initial_size = true;
  cache.initial_size = cache.min_size = cache.max_size = std::size_t{1} << 20;
  check(H5Pset_mdc_config(*access, &cache), set_up);
  return access;
}

SharedFile::SharedFile(const std::string& path, unsigned flags,
                       [[maybe_unused]] const Channel& ranks)
    : dataset_access_(H5Pcreate(H5P_DATASET_ACCESS), set_up) {
  check(H5Pset_elink_cb(*dataset_access_, refuse_link, nullptr), set_up);
  // Room for the chunks that h5repack makes, so that each is inflated once and not once a tile.
  check(H5Pset_chunk_cache(*dataset_access_, 1021, std::size_t{33} << 20, 1), set_up);
  const Handle access = file_access();
  check(H5Pset_fapl_sec2(*access), set_up);
#if FUSESTEP_HAS_MPI
  if (uses_mpi_io(ranks, path))
    check(H5Pset_fapl_mpio(*access, dynamic_cast<const MpiChannel&>(ranks).handle(), MPI_INFO_NULL),
          set_up);
#endif
  file_ = Handle(H5Fopen(path.c_str(), flags, *access), "open it as an HDF5 file");
}

Handle SharedFile::open(const std::string& path) const {
  return {H5Dopen2(*file_, path.c_str(), *dataset_access_), "open its dataset"};
}

void SharedFile::read(hid_t dataset, const ArrayType& array, const Box& box,
                      std::byte* elements) const {
  const auto [type, in_memory, in_file] = select(types_, dataset, array, box);
  check(H5Dread(dataset, *type, *in_memory, *in_file, H5P_DEFAULT, elements), "read its data");
}

void SharedFile::write(hid_t dataset, const ArrayType& array, const Box& box,
                       const std::byte* elements) const {
  const auto [type, in_memory, in_file] = select(types_, dataset, array, box);
  check(H5Dwrite(dataset, *type, *in_memory, *in_file, H5P_DEFAULT, elements),
        "write the data; the disk may be full");
}

}  // namespace fusestep::detail::hdf5
