// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/folder.hpp"

#include "hdf5/checksum.hpp"
#include "hdf5/files/labels.hpp"

#include <fusestep/error.hpp>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <random>
#include <sstream>
#include <thread>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

/// Identifies the host and PID namespace, within which process IDs can be compared.
std::uint64_t this_machine() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::error_code ignored;
  return checksum(host.data() + fs::read_symlink("/proc/self/ns/pid", ignored).string());
}

/// Whether the save that wrote this partial file was killed. On another machine, only time tells.
bool is_abandoned(const fs::path& partial) {
  std::string fields = partial.filename().string().substr(partial_prefix.size());
  std::ranges::replace(fields, '-', ' ');
  std::string number;
  std::uint64_t machine = 0;
  pid_t process = 0;
  std::istringstream(fields) >> number >> machine >> process;
  if (machine == this_machine() && kill(process, 0) < 0 && errno == ESRCH) return true;
  std::error_code error;
  const auto written = fs::last_write_time(partial, error);
  return !error && fs::file_time_type::clock::now() - written > std::chrono::minutes(15);
}

}  // namespace

// A job creates its partial file and then looks for another of that number. Of two that do so at
// once, at least one sees the other, and gives way.
std::unique_ptr<Replacement> start_checkpoint_in(const fs::path& path, const Hints& hints,
                                                 Lineage& lineage) {
  make_folder(path);
  const fs::path folder =
      fs::canonical(path);  // the program may change its folder before a thread writes
  find_ancestors(lineage, folder);
  for (std::random_device random;;) {
    const Listing before(folder);
    FileNumber newest = before.files.empty() ? FileNumber() : *before.files.rbegin();
    std::error_code ignored;
    for (const auto& [number, partial] : before.partials) {
      if (!is_abandoned(partial) || !fs::remove(partial, ignored))
        newest = std::max(newest, number);
    }
    const FileNumber own = newest.next();
    std::ostringstream name;
    name.imbue(std::locale::classic());
    name << partial_prefix << own.digits << '-' << this_machine() << '-' << getpid() << '-'
         << random() << ".partial";
    auto file = std::make_unique<Replacement>(folder / own.file_name(), name.str(), hints);
    const auto is_rival = [&](const auto& other) {
      return other.first == own && other.second != file->path();
    };
    // Check the partial files first: a rival that is renamed meanwhile is then seen as the target.
    if (std::ranges::none_of(Listing(folder).partials, is_rival) &&
        !fs::exists(fs::symlink_status(file->target()))) {
      return file;
    }
    file.reset();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 5000));
  }
}

void commit_checkpoint(Replacement& file, Summary summary, std::int64_t keep, Lineage& lineage) {
  if (fs::exists(fs::symlink_status(file.target()))) {
    throw Error("another program has taken that name meanwhile");
  }
  const fs::path folder = file.target().parent_path();
  const Label label = add_label(lineage, file.target(), summary);
  const bool is_durable = file.commit();
  note_written(lineage, folder, label);
  try {
    if (is_durable) prune(lineage, folder, keep);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the save has succeeded
  }
}

}  // namespace fusestep::detail::hdf5
