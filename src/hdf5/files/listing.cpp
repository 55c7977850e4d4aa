// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/listing.hpp"

#include "hdf5/bytes/disk.hpp"

#include <dirent.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <sstream>
#include <string_view>

namespace fusestep::detail::hdf5 {
namespace {

constexpr std::string_view label_prefix = "fusestep-label-";

std::optional<FileNumber> number_between(std::string_view name, std::string_view prefix,
                                         std::string_view suffix) {
  if (!name.starts_with(prefix)) return {};
  name.remove_prefix(prefix.size());
  const std::size_t length = std::min(name.find_first_not_of("0123456789"), name.size());
  const bool is_ours = length == 6 || (length > 6 && name[0] != '0');
  if (!is_ours || !name.substr(length).starts_with(suffix)) return {};
  return FileNumber{std::string(name.substr(0, length))};
}

std::optional<Label> label_in(const std::string& name) {
  const std::string visible = name.substr(name.starts_with('.') ? 1 : 0);
  if (!number_between(visible, label_prefix, "-")) return {};
  std::string text = visible.substr(label_prefix.size());
  std::ranges::replace(text, '-', ' ');
  std::istringstream fields(text);
  fields.imbue(std::locale::classic());
  Label label;
  fields >> label.id.number >> label.id.digest >> label.parent.number >> label.parent.digest >>
      label.run >> label.generation >> label.writer >> label.infinities;
  const bool is_sound =
      label.file_name() == name && FileNumber{label.parent.number} < FileNumber{label.id.number};
  return is_sound ? std::optional(label) : std::nullopt;
}

}  // namespace

std::optional<FileNumber> FileNumber::of_file(const std::string& name) {
  const auto number = number_between(name, "checkpoint-", ".h5");
  return number && name == number->file_name() ? number : std::nullopt;
}

FileNumber FileNumber::next() const {
  FileNumber sum = *this;
  std::size_t at = digits.size();
  while (at > 0 && sum.digits[at - 1] == '9') sum.digits[--at] = '0';
  if (at == 0) return {'1' + sum.digits};
  ++sum.digits[at - 1];
  return sum;
}

std::string Label::file_name() const {
  std::ostringstream name;
  name.imbue(std::locale::classic());
  name << (writer == 0 ? "." : "") << label_prefix << id.number << '-' << id.digest << '-'
       << parent.number << '-' << parent.digest << '-' << run << '-' << generation << '-' << writer
       << '-' << infinities;
  return name.str();
}

// Not with directory_iterator, which takes some errors for the end of the folder.
Listing::Listing(const std::filesystem::path& folder) {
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
  if (error == ENOENT && !entries && !std::filesystem::exists(folder)) {
    refuse_dangling_link(folder);
  } else if (error != 0) {
    fail_with_errno("list the folder", error, folder);
  }
}

void Listing::add(const std::filesystem::path& folder, const std::string& name) {
  if (const auto number = FileNumber::of_file(name)) files.insert(*number);
  if (const auto label = label_in(name)) labels.emplace(FileNumber{label->id.number}, *label);
  if (const auto number = number_between(name, ".fusestep-unusable-", "")) marked.insert(*number);
  if (const auto number = number_between(name, partial_prefix, "-")) {
    partials.emplace_back(*number, folder / name);
  } else if (name.starts_with(".fusestep-") && name.ends_with(".partial")) {
    partials.emplace_back(FileNumber(), folder / name);  // the first release's, or a single file's
  }
}

const Label* Listing::label_of(const FileNumber& number) const {
  return labels.count(number) == 1 ? &labels.find(number)->second : nullptr;
}

const Label* Listing::label_of(const CheckpointId& id) const {
  const Label* label = label_of(FileNumber{id.number});
  return label != nullptr && label->id == id ? label : nullptr;
}

std::vector<const Label*> Listing::line_of(const CheckpointId& id) const {
  std::vector<const Label*> line;
  for (const Label* each = label_of(id); each != nullptr; each = label_of(each->parent)) {
    line.push_back(each);
  }
  return line;
}

}  // namespace fusestep::detail::hdf5
