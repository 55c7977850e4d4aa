// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/reseal.hpp"

#include "hdf5/bytes/replacement.hpp"
#include "hdf5/files/reader.hpp"
#include "hdf5/format/file_image.hpp"

#include <filesystem>
#include <vector>

namespace fusestep::detail::hdf5 {

void reseal(const std::string& path, const std::string& copy) {
  if (std::filesystem::exists(copy)) throw Error(copy + " exists, expected the name of a new file");
  const Channel alone;
  Reader reader(alone, path, Edits::accepted);
  reader.verify();

  InputFile source(path);
  SparseImage image(&source);
  replace_checksums(image, reader.catalog().decode(), reader.checksums());
  Replacement target(copy);
  target.file().reserve(image.size);
  std::vector<std::byte> bytes;
  for (std::int64_t address = 0; address < image.size; address += usual_domain) {
    bytes.resize(static_cast<std::size_t>(std::min(usual_domain, image.size - address)));
    image.read(address, bytes);
    target.file().write(address, bytes);
  }
  target.file().sync();
  Reader(alone, target.path()).verify();
  target.commit();
}

}  // namespace fusestep::detail::hdf5
