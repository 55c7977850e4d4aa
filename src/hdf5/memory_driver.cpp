// SPDX-License-Identifier: Apache-2.0
#include "hdf5/memory_driver.hpp"

#if __has_include(<H5FDdevelop.h>)
#include <H5FDdevelop.h>
#endif

#include <algorithm>
#include <cstring>
#include <limits>
#include <new>

namespace fusestep::detail::hdf5 {
namespace {

struct File {
  H5FD_t base;  // HDF5's part comes first
  SparseImage* image;
  haddr_t written;  // the end of the last byte
};

File& file_of(H5FD_t* file) { return *reinterpret_cast<File*>(file); }
const File& file_of(const H5FD_t* file) { return *reinterpret_cast<const File*>(file); }

/// Calls `visit(page address, offset in the page, offset in the range, length)`.
template <class Visit>
void for_each_page(haddr_t address, std::size_t size, const Visit& visit) {
  for (std::size_t done = 0; done < size;) {
    const std::size_t offset = (address + done) % SparseImage::page_size;
    const std::size_t length = std::min(size - done, SparseImage::page_size - offset);
    visit(static_cast<std::int64_t>(address + done - offset), offset, done, length);
    done += length;
  }
}

H5FD_t* open_file(const char* /*name*/, unsigned /*flags*/, hid_t access, haddr_t /*limit*/) {
  SparseImage* image = *static_cast<SparseImage* const*>(H5Pget_driver_info(access));
  return reinterpret_cast<H5FD_t*>(new (std::nothrow)
                                       File{.base = {}, .image = image, .written = 0});
}

herr_t read_bytes(H5FD_t* file, H5FD_mem_t /*type*/, hid_t /*transfer*/, haddr_t address,
                  std::size_t size, void* bytes) {
  const auto& pages = file_of(file).image->pages;
  std::memset(bytes, 0, size);
  for_each_page(address, size, [&](auto page, auto offset, auto done, auto length) {
    if (const auto found = pages.find(page); found != pages.end()) {
      std::memcpy(static_cast<std::byte*>(bytes) + done, &found->second[offset], length);
    }
  });
  return 0;
}

herr_t write_bytes(H5FD_t* file, H5FD_mem_t /*type*/, hid_t /*transfer*/, haddr_t address,
                   std::size_t size, const void* bytes) try {
  auto& pages = file_of(file).image->pages;
  for_each_page(address, size, [&](auto page, auto offset, auto done, auto length) {
    std::memcpy(&pages[page][offset], static_cast<const std::byte*>(bytes) + done, length);
  });
  file_of(file).written = std::max<haddr_t>(file_of(file).written, address + size);
  return 0;
} catch (const std::bad_alloc&) {
  return -1;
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
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t /*type*/) { return file_of(file).written; };
  driver.read = read_bytes;
  driver.write = write_bytes;
  const H5FD_mem_t free_lists[] = H5FD_FLMAP_DICHOTOMY;
  std::ranges::copy(free_lists, driver.fl_map);
  return driver;
}

}  // namespace

MemoryDriver::MemoryDriver(SparseImage& image) : access_(file_access()) {
  const H5FD_class_t driver = driver_class();
  driver_ = Handle(H5FDregister(&driver), "register a file driver");
  SparseImage* const pointer = &image;
  check(H5Pset_driver(*access_, *driver_, static_cast<const void*>(&pointer)),
        "select a file driver");
}

}  // namespace fusestep::detail::hdf5
