// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/striping.hpp"

#include <fusestep/config.hpp>
#include <fusestep/error.hpp>

#if FUSESTEP_HAS_MPI
#include "comm/mpi_calls.hpp"
#endif

#include <fcntl.h>
#include <unistd.h>

#include <charconv>

namespace fusestep::detail::hdf5 {
namespace {

[[noreturn]] void refuse_hint(const std::string& key, const std::string& value,
                              const char* expected) {
  throw Error("hint \"" + key + "\" is \"" + value + "\", expected " + expected);
}

}  // namespace

void check_hints(const Hints& hints) {
  for (const auto& [key, value] : hints) {
    // Open MPI's limits are the lowest.
    if (key.empty() || key.size() > 35 || value.empty() || value.size() > 255) {
      refuse_hint(key, value, "a key of 1 to 35 bytes and a value of 1 to 255");
    }
  }
  for (const char* key : {"cb_nodes", "striping_unit"}) number_among(hints, key);
}

std::optional<std::int64_t> number_among(const Hints& hints, const std::string& key) {
  const auto found = hints.find(key);
  if (found == hints.end()) return {};
  const std::string& text = found->second;
  std::int64_t number = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr != end || number < 1 || number > 1 << 30) {
    refuse_hint(key, text, "a whole number from 1 to 2^30");
  }
  return number;
}

#if FUSESTEP_HAS_MPI
bool create_with_hints(const std::filesystem::path& path, const Hints& hints) {
  if (hints.empty() || !mpi_is_running()) return false;
  int threads = MPI_THREAD_SINGLE;
  int is_main_thread = 0;
  MPI_Query_thread(&threads);
  MPI_Is_thread_main(&is_main_thread);
  if (threads != MPI_THREAD_MULTIPLE && is_main_thread == 0) return false;

  // Open MPI 5.0 overflows a buffer of 256 bytes with a long path, and ROMIO takes what stands
  // before a colon for the name of a file system. An open folder has a short name.
  std::string name = path;
  int folder = -1;
  if (name.size() > 200 || name.find(':') != std::string::npos) {
    folder = open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    name = "/proc/self/fd/" + std::to_string(folder) + '/' + path.filename().string();
  }
  MPI_Info info = MPI_INFO_NULL;
  MPI_Info_create(&info);
  for (const auto& [key, value] : hints) MPI_Info_set(info, key.c_str(), value.c_str());
  MPI_File file = MPI_FILE_NULL;
  // Not MPI_MODE_EXCL: on Lustre an MPI may create the file first and then open it.
  const int mode = MPI_MODE_CREATE | MPI_MODE_WRONLY;
  const bool is_created =
      MPI_File_open(MPI_COMM_SELF, name.c_str(), mode, info, &file) == MPI_SUCCESS &&
      MPI_File_close(&file) == MPI_SUCCESS;
  MPI_Info_free(&info);
  if (folder >= 0) close(folder);
  if (!is_created) unlink(path.c_str());
  return is_created;
}
#else
bool create_with_hints(const std::filesystem::path& /*path*/, const Hints& /*hints*/) {
  return false;
}
#endif

}  // namespace fusestep::detail::hdf5
