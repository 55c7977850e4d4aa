// SPDX-License-Identifier: Apache-2.0
#include "hdf5/format/memory_driver.hpp"

#if __has_include(<H5FDdevelop.h>)
#include <H5FDdevelop.h>
#endif

#include <algorithm>
#include <limits>
#include <new>

namespace fusestep::detail::hdf5 {
namespace {

struct File {
  H5FD_t base;  // HDF5's part comes first
  SparseImage* image;
};

File& file_of(H5FD_t* file) { return *reinterpret_cast<File*>(file); }
const File& file_of(const H5FD_t* file) { return *reinterpret_cast<const File*>(file); }

template <class Work>
herr_t with_image(H5FD_t* file, const Work& work) try {
  work(*file_of(file).image);
  return 0;
} catch (const std::exception&) {
  file_of(file).image->fault = std::current_exception();
  return -1;
}

H5FD_t* open_file(const char* /*name*/, unsigned /*flags*/, hid_t access, haddr_t /*limit*/) {
  SparseImage* image = *static_cast<SparseImage* const*>(H5Pget_driver_info(access));
  return reinterpret_cast<H5FD_t*>(new (std::nothrow) File{.base = {}, .image = image});
}

herr_t read_bytes(H5FD_t* file, H5FD_mem_t type, hid_t /*transfer*/, haddr_t address,
                  std::size_t size, void* bytes) {
  return with_image(file, [&](SparseImage& image) {
    image.read(static_cast<std::int64_t>(address), {static_cast<std::byte*>(bytes), size},
               type != H5FD_MEM_DRAW);
  });
}

herr_t write_bytes(H5FD_t* file, H5FD_mem_t /*type*/, hid_t /*transfer*/, haddr_t address,
                   std::size_t size, const void* bytes) {
  return with_image(file, [&](SparseImage& image) {
    image.write(static_cast<std::int64_t>(address), {static_cast<const std::byte*>(bytes), size});
  });
}

H5FD_class_t driver_class() {
  H5FD_class_t driver{};
#ifdef H5FD_CLASS_VERSION
  driver.version = H5FD_CLASS_VERSION;
  driver.value = 511;  // from the range for drivers that are not registered with The HDF Group
#endif
  driver.name = "fusestep_memory";
  driver.maxaddr = std::numeric_limits<std::int64_t>::max();
  driver.fc_degree = H5F_CLOSE_WEAK;
  driver.fapl_size = sizeof(SparseImage*);
  driver.open = open_file;
  driver.close = [](H5FD_t* file) -> herr_t {
    delete &file_of(file);
    return 0;
  };
  driver.query = [](const H5FD_t* /*file*/, unsigned long* features) -> herr_t {
    *features = H5FD_FEAT_AGGREGATE_METADATA;
    return 0;
  };
  driver.get_eoa = [](const H5FD_t* file, H5FD_mem_t /*type*/) {
    return static_cast<haddr_t>(file_of(file).image->size);
  };
  driver.set_eoa = [](H5FD_t* file, H5FD_mem_t /*type*/, haddr_t end) -> herr_t {
    file_of(file).image->size = static_cast<std::int64_t>(end);
    return 0;
  };
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t /*type*/) {
    return static_cast<haddr_t>(file_of(file).image->end());
  };
  driver.read = read_bytes;
  driver.write = write_bytes;
  const H5FD_mem_t free_lists[] = H5FD_FLMAP_DICHOTOMY;
  std::ranges::copy(free_lists, driver.fl_map);
  return driver;
}

}  // namespace

MemoryDriver::MemoryDriver(SparseImage& image) : access_(H5Pcreate(H5P_FILE_ACCESS), set_up) {
#if H5_VERSION_GE(1, 12, 0)
  check(H5Pset_vol(*access_, H5VL_NATIVE, nullptr), set_up);  // whatever HDF5_VOL_CONNECTOR says
#endif
  H5AC_cache_config_t cache = cache_of(usual_cache_bytes);
  check(H5Pset_mdc_config(*access_, &cache), set_up);
  const H5FD_class_t driver = driver_class();
  driver_ = Handle(H5FDregister(&driver), "register a file driver");
  SparseImage* const pointer = &image;
  check(H5Pset_driver(*access_, *driver_, static_cast<const void*>(&pointer)),
        "select a file driver");
}

}  // namespace fusestep::detail::hdf5
