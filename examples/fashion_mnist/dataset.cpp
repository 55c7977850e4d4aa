// SPDX-License-Identifier: Apache-2.0
#include "fashion_mnist/dataset.hpp"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <stdexcept>

namespace example {
namespace {

/// An IDX file of unsigned bytes: 0, 0, 8, the number of axes, big-endian extents, then the data.
class IdxFile {
 public:
  explicit IdxFile(const std::filesystem::path& plain)
      : name_(plain.string() + (std::filesystem::exists(plain) ? "" : ".gz")),
        file_(gzopen(name_.c_str(), "rb"), gzclose) {
    if (!file_) {
      fail(std::string(std::strerror(errno)) +
           "; install Debian's dataset-fashion-mnist, or give the files' folder with --data");
    }
  }

  /// Returns all the data. Throws unless the file is a list of items with this shape.
  std::vector<std::uint8_t> read_items(const std::vector<std::size_t>& item_shape) {
    const std::size_t axes = item_shape.size() + 1;
    if (read_number() != 0x800 + axes)
      fail("not an IDX file of bytes in " + std::to_string(axes) + "-D");
    std::size_t size = read_number();
    if (size == 0) fail("holds no items");
    for (const std::size_t expected : item_shape) {
      const std::size_t found = read_number();
      if (found != expected) {
        fail("an extent is " + std::to_string(found) + ", expected " + std::to_string(expected));
      }
      size *= found;
    }
    std::vector<std::uint8_t> data = read_exactly(size);
    // Only a read past the data makes zlib check the file's checksum.
    std::uint8_t extra = 0;
    if (read_some(&extra, 1) != 0) fail("longer than its header says");
    return data;
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::runtime_error(name_ + ": " + cause);
  }

 private:
  std::size_t read_some(std::uint8_t* destination, std::size_t size) {
    const std::size_t got = gzfread(destination, 1, size, file_.get());
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_BUF_ERROR) fail("truncated");
    if (status == Z_ERRNO) fail(std::strerror(errno));
    if (status != Z_OK) fail("the compressed data is damaged");
    return got;
  }

  // Reads in blocks, so that a wrong size in the header cannot allocate much more memory than the
  // file has data.
  std::vector<std::uint8_t> read_exactly(std::size_t size) {
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < size) {
      const std::size_t done = bytes.size();
      const std::size_t block = std::min<std::size_t>(size - done, 1U << 20U);
      bytes.resize(done + block);
      if (read_some(&bytes[done], block) != block) fail("truncated");
    }
    return bytes;
  }

  std::size_t read_number() {
    std::size_t number = 0;
    for (const std::uint8_t byte : read_exactly(4)) number = number << 8U | byte;
    return number;
  }

  std::string name_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

Dataset read_dataset(const std::filesystem::path& folder, const std::string& part) {
  IdxFile images(folder / (part + "-images-idx3-ubyte"));
  IdxFile labels(folder / (part + "-labels-idx1-ubyte"));
  Dataset dataset{.pixels = images.read_items({image_side, image_side}),
                  .labels = labels.read_items({})};
  const std::size_t image_count = dataset.pixels.size() / image_size;
  if (dataset.labels.size() != image_count) {
    labels.fail(std::to_string(dataset.labels.size()) + " labels for " +
                std::to_string(image_count) + " images");
  }
  if (const int largest = std::ranges::max(dataset.labels); largest >= class_count) {
    labels.fail("a label is " + std::to_string(largest) + ", expected 0 to 9");
  }
  return dataset;
}

}  // namespace example
