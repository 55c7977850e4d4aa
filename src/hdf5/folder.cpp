// SPDX-License-Identifier: Apache-2.0
#include "hdf5/folder.hpp"

#include <fusestep/error.hpp>

#include <charconv>
#include <filesystem>
#include <functional>
#include <map>
#include <string_view>

namespace fusestep::detail::hdf5 {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view prefix = "checkpoint-";

std::string file_name(std::int64_t number) {
  std::string digits = std::to_string(number);
  if (digits.size() < 6) digits.insert(0, 6 - digits.size(), '0');
  return std::string(prefix) + digits + ".h5";
}

std::map<std::int64_t, std::string, std::greater<>> by_number(const std::string& folder,
                                                              std::error_code& error) {
  std::map<std::int64_t, std::string, std::greater<>> paths;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix)) continue;
    std::uint32_t number = 0;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
    if (name == file_name(number)) paths[number] = entry.path();
  }
  return paths;
}

auto by_number(const std::string& folder) {
  std::error_code error;
  auto paths = by_number(folder, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error("cannot list the folder " + folder + ": " + error.message());
  }
  return paths;
}

}  // namespace

std::vector<std::string> list_checkpoints(const std::string& folder) {
  std::vector<std::string> paths;
  for (const auto& [number, path] : by_number(folder)) paths.push_back(path);
  return paths;
}

std::string next_checkpoint(const std::string& folder) {
  const auto paths = by_number(folder);
  return fs::path(folder) / file_name(paths.empty() ? 1 : paths.begin()->first + 1);
}

void prune_checkpoints(const std::string& folder, std::int64_t keep) {
  std::error_code ignored;
  for (const auto& [number, path] : by_number(folder, ignored)) {
    if (keep-- <= 0) fs::remove(path, ignored);
  }
}

}  // namespace fusestep::detail::hdf5
