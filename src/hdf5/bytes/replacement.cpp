// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/replacement.hpp"

#include "hdf5/checksum.hpp"

#include <fusestep/error.hpp>

#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

/// Follows links, so that the file behind one is written, even a new one, and not the link.
fs::path resolve(const fs::path& target) {
  fs::path resolved = fs::weakly_canonical(fs::absolute(target));
  for (int links = 0; fs::is_symlink(resolved); ++links) {
    if (links == 40) fail_with_errno("follow its links", ELOOP);
    resolved = fs::weakly_canonical(resolved.parent_path() / fs::read_symlink(resolved));
  }
  if (!resolved.has_filename() || (fs::exists(resolved) && !fs::is_regular_file(resolved))) {
    throw Error("it is not a regular file");
  }
  if (is_read_only(resolved)) {
    throw Error("it is read-only, expected a file that may be replaced; save to another path");
  }
  return resolved;
}

/// Removes the partial files of `target` and names a new one. The name is unique, so two jobs that
/// save to one path never mix their data.
fs::path fresh_partial_path(const fs::path& target) {
  const std::string prefix =
      ".fusestep-" + std::to_string(checksum(target.filename().string())) + '-';
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(target.parent_path(), ignored)) {
    if (entry.path().filename().string().starts_with(prefix)) fs::remove(entry, ignored);
  }
  return target.parent_path() / (prefix + std::to_string(std::random_device()()) + ".partial");
}

OutputFile create(const fs::path& path, const Hints& hints) try {
  return {path,
          create_with_hints(path, hints) ? OutputFile::Mode::existing : OutputFile::Mode::create};
} catch (const Error&) {
  unlink(path.c_str());
  throw;
}

}  // namespace

Replacement::Replacement(const fs::path& target, const Hints& hints)
    : target_(resolve(target)), path_(fresh_partial_path(target_)), file_(create(path_, hints)) {
  std::error_code ignored;
  if (const fs::file_status former = fs::status(target_, ignored); fs::exists(former)) {
    fs::permissions(path_, former.permissions() | fs::perms::owner_read | fs::perms::owner_write,
                    ignored);
  }
}

Replacement::Replacement(fs::path target, const std::string& hidden_name, const Hints& hints)
    : target_(std::move(target)),
      path_(target_.parent_path() / hidden_name),
      file_(create(path_, hints)) {}

Replacement::~Replacement() { unlink(path_.c_str()); }

bool Replacement::commit() {
  // NFS repeats a request whose answer was lost, and reports that the repeat has failed.
  if (const int error = rename(path_.c_str(), target_.c_str()) < 0 ? errno : 0;
      error != 0 && !file_.is_at(target_)) {
    if (error == ENOENT) throw Error("its partial file is gone; another save to it may have begun");
    fail_with_errno("rename the new file", error);
  }
  return sync_folder(target_.parent_path());
}

}  // namespace fusestep::detail::hdf5
