// SPDX-License-Identifier: Apache-2.0
#include "hdf5/folder.hpp"

#include "hdf5/checksum.hpp"

#include <fusestep/error.hpp>

#include <dirent.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <fstream>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <sstream>
#include <string_view>
#include <thread>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

/// A checkpoint's number. It has six digits or more, since people also number files by date.
struct Number {
  std::string digits = "000000";

  static std::optional<Number> between(std::string_view name, std::string_view prefix,
                                       std::string_view suffix) {
    if (!name.starts_with(prefix)) return {};
    name.remove_prefix(prefix.size());
    const std::size_t length = std::min(name.find_first_not_of("0123456789"), name.size());
    const bool is_ours = length == 6 || (length > 6 && name[0] != '0');
    if (!is_ours || !name.substr(length).starts_with(suffix)) return {};
    return Number{std::string(name.substr(0, length))};
  }

  [[nodiscard]] Number next() const {
    Number sum = *this;
    std::size_t at = digits.size();
    while (at > 0 && sum.digits[at - 1] == '9') sum.digits[--at] = '0';
    if (at == 0) return {'1' + sum.digits};
    ++sum.digits[at - 1];
    return sum;
  }

  [[nodiscard]] std::string file_name() const { return "checkpoint-" + digits + ".h5"; }

  bool operator==(const Number&) const = default;
  bool operator<(const Number& other) const {
    return digits.size() != other.digits.size() ? digits.size() < other.digits.size()
                                                : digits < other.digits;
  }
};

std::optional<Number> number_of_file(const std::string& name) {
  const auto number = Number::between(name, "checkpoint-", ".h5");
  return number && name == number->file_name() ? number : std::nullopt;
}

// A partial file is named .fusestep-n<number>-<machine>-<process>-<random>.partial.
constexpr std::string_view partial_prefix = ".fusestep-n";
// An empty file .fusestep-unusable-<number> marks a file, for later jobs too.
constexpr std::string_view mark_prefix = ".fusestep-unusable-";

fs::path mark_of(const fs::path& folder, const Number& number) {
  return folder / (std::string(mark_prefix) + number.digits);
}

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

struct Listing {
  std::vector<Number> files;  ///< the newest first
  std::vector<std::pair<Number, fs::path>> partials;
  std::set<Number> marked;

  // Not with directory_iterator, which takes some errors for the end of the folder.
  explicit Listing(const fs::path& folder) {
    const auto close = [](DIR* open) { closedir(open); };
    const std::unique_ptr<DIR, decltype(close)> entries(opendir(folder.c_str()), close);
    int error = entries ? 0 : errno;
    while (entries) {
      errno = 0;
      const dirent* entry = readdir(entries.get());
      error = errno;
      if (entry == nullptr) break;
      add(folder, entry->d_name);
    }
    if (error == ENOENT && !entries && !fs::exists(folder)) {
      refuse_dangling_link(folder);
    } else if (error != 0) {
      fail_with_errno("list the folder", error, folder);
    }
    std::sort(files.rbegin(), files.rend());
  }

 private:
  void add(const fs::path& folder, const std::string& name) {
    if (const auto number = number_of_file(name)) files.push_back(*number);
    if (const auto number = Number::between(name, mark_prefix, "")) marked.insert(*number);
    if (const auto number = Number::between(name, partial_prefix, "-")) {
      partials.emplace_back(*number, folder / name);
    } else if (name.starts_with(".fusestep-") && name.ends_with(".partial")) {
      partials.emplace_back(Number(), folder / name);  // the first release's, or a single file's
    }
  }
};

/// This process's own record of the marks, since a full disk may refuse them.
class Marks {
 public:
  static void set(const fs::path& mark, bool is_set) {
    const std::scoped_lock lock(mutex);
    std::error_code ignored;
    if (is_set) {
      paths.insert(fs::absolute(mark, ignored).lexically_normal());
      std::ofstream(mark).flush();
    } else {
      paths.erase(fs::absolute(mark, ignored).lexically_normal());
      if (fs::exists(mark, ignored)) fs::remove(mark, ignored);
    }
  }

  static bool has(const fs::path& mark) {
    const std::scoped_lock lock(mutex);
    return paths.contains(mark.lexically_normal());
  }

 private:
  static inline std::mutex mutex;
  static inline std::set<fs::path> paths;
};

bool can_be_read(const fs::path& path) try {
  InputFile file(path);
  std::byte first{};
  file.read(0, {&first, file.size() > 0 ? 1U : 0U});
  return true;
} catch (const Error&) {
  return false;
}

void prune(const fs::path& saved, std::int64_t keep) {
  const fs::path folder = saved.parent_path();
  const Listing listing(folder);
  std::error_code ignored;
  for (const Number& number : listing.files) {
    const fs::path path = folder / number.file_name();
    if (listing.marked.contains(number) || Marks::has(mark_of(folder, number))) continue;
    if (can_be_read(path) && keep-- <= 0 && path != saved) fs::remove(path, ignored);
  }
  for (const Number& number : listing.marked) {
    if (std::ranges::count(listing.files, number) == 0) Marks::set(mark_of(folder, number), false);
  }
}

}  // namespace

std::vector<std::string> list_checkpoints(const std::string& folder) {
  const Listing listing(folder);
  std::vector<std::string> paths;
  paths.reserve(listing.files.size());
  for (const Number& number : listing.files) paths.push_back(fs::path(folder) / number.file_name());
  return paths;
}

// A job creates its partial file and then looks for another of that number. Of two that do so at
// once, at least one sees the other, and gives way.
std::unique_ptr<Replacement> start_checkpoint_in(const fs::path& folder, const Hints& hints) {
  make_folder(folder);
  for (std::random_device random;;) {
    const Listing before(folder);
    Number newest = before.files.empty() ? Number() : before.files.front();
    std::error_code ignored;
    for (const auto& [number, path] : before.partials) {
      if (!is_abandoned(path) || !fs::remove(path, ignored)) newest = std::max(newest, number);
    }
    const Number own = newest.next();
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

void commit_checkpoint(Replacement& file, std::int64_t keep) {
  if (fs::exists(fs::symlink_status(file.target()))) {
    throw Error("another program has taken that name meanwhile");
  }
  note_usable(file.target(), true);
  file.commit();
  try {
    prune(file.target(), keep);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the save has succeeded
  }
}

void note_usable(const fs::path& path, bool is_usable) {
  const auto number = number_of_file(path.filename());
  std::error_code ignored;
  if (!number || (!is_usable && fs::status(path, ignored).type() == fs::file_type::not_found))
    return;
  Marks::set(mark_of(path.parent_path(), *number), !is_usable);
}

}  // namespace fusestep::detail::hdf5
