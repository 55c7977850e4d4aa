// SPDX-License-Identifier: Apache-2.0
#include "fashion_mnist/dataset.hpp"

#include <unistd.h>
#include <zlib.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <fstream>

namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;

std::string idx(const std::vector<unsigned>& shape, const std::string& data) {
  std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
  for (const unsigned extent : shape) {
    for (const unsigned shift : {24U, 16U, 8U, 0U}) bytes += static_cast<char>(extent >> shift);
  }
  return bytes + data;
}

/// Two images, gzipped, and their labels, plain.
struct Files {
  fs::path folder = fs::temp_directory_path() / ("fusestep-idx-" + std::to_string(getpid()));
  fs::path images = folder / "train-images-idx3-ubyte.gz";
  fs::path labels = folder / "train-labels-idx1-ubyte";
  std::string pixels = std::string(784, 'a') + std::string(784, 'b');

  Files() {
    fs::create_directories(folder);
    write_images(idx({2, 28, 28}, pixels));
    write_labels(idx({2}, {3, 9}));
  }
  ~Files() {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  void write_images(const std::string& bytes) const {
    gzFile file = gzopen(images.c_str(), "wb");
    gzfwrite(bytes.data(), 1, bytes.size(), file);
    gzclose(file);
  }
  void write_labels(const std::string& bytes) const { std::ofstream(labels) << bytes; }

  void check_refused(const fs::path& file, const std::string& cause) const {
    CHECK_THROWS_WITH(example::read_dataset(folder, "train"),
                      ContainsSubstring(file.string()) && ContainsSubstring(cause));
  }
};

}  // namespace

TEST_CASE_METHOD(Files, "IDX files are read, gzipped or plain") {
  const example::Dataset dataset = example::read_dataset(folder, "train");
  CHECK(std::string(dataset.pixels.begin(), dataset.pixels.end()) == pixels);
  CHECK(dataset.labels == std::vector<std::uint8_t>{3, 9});
}

TEST_CASE_METHOD(Files, "A missing file is refused with a way to get it") {
  fs::remove(images);
  check_refused(images, "--data");
}

TEST_CASE_METHOD(Files, "A file cut at any byte is refused") {
  for (const fs::path& file : {labels, images}) {
    // zlib reads a gzip file cut to one byte as a plain file, which also counts as truncated.
    for (auto size = fs::file_size(file); size-- > 0;) {
      fs::resize_file(file, size);
      check_refused(file, "truncated");
    }
  }
}

TEST_CASE_METHOD(Files, "A wrong checksum is refused") {
  std::fstream(images).seekp(-8, std::ios::end).write("oops", 4);
  check_refused(images, "damaged");
}

TEST_CASE_METHOD(Files, "Files of another kind are refused") {
  write_labels(idx({2}, {3, 10}));
  check_refused(labels, "a label is 10");
  write_labels(idx({1}, {3}));
  check_refused(labels, "1 labels for 2 images");
  write_labels(idx({1}, {3, 4}));
  check_refused(labels, "longer than its header says");
  write_labels(idx({0}, {}));
  check_refused(labels, "no items");
  write_images(idx({0xFFFFFFFF, 28, 28}, pixels));
  check_refused(images, "truncated");
  write_images(idx({2, 14, 56}, pixels));
  check_refused(images, "an extent is 14, expected 28");
  write_images("<html>Not found</html>");
  check_refused(images, "not an IDX file");
}
