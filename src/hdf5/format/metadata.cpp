// SPDX-License-Identifier: Apache-2.0
#include "hdf5/format/metadata.hpp"

#include "hdf5/checksum.hpp"
#include "hdf5/format/objects.hpp"

#include <algorithm>
#include <bit>
#include <new>
#include <ranges>
#include <set>
#include <unordered_map>

namespace fusestep::detail::hdf5 {
namespace {

constexpr int deepest_group = 8;

// Opening an object where its link points takes half as long as looking its name up again.
#if H5_VERSION_GE(1, 12, 0) && !defined(H5_USE_110_API) && !defined(H5_USE_18_API)
using Target = H5O_token_t;
Target target_of(const H5L_info_t& link) { return link.u.token; }
hid_t open_object(hid_t group, Target target) { return H5Oopen_by_token(group, target); }
#else
using Target = haddr_t;
Target target_of(const H5L_info_t& link) { return link.u.address; }
hid_t open_object(hid_t group, Target target) { return H5Oopen_by_addr(group, target); }
#endif

/// A link or an attribute.
struct Name {
  std::string text;
  /// FuseStep declares every name to be UTF-8. h5py does so only for links that need it, and
  /// h5repack drops the declaration.
  bool is_utf8 = false;
  std::optional<Target> target{};  ///< of a hard link
};

/// A callback's result. It is positive, so it ends the iteration and is not one of HDF5's errors.
constexpr herr_t out_of_memory = 1;

template <class Info>
herr_t collect_name(hid_t /*object*/, const char* text, const Info* info, void* names) try {
  Name name{.text = text, .is_utf8 = info->cset == H5T_CSET_UTF8};
  if constexpr (std::is_same_v<Info, H5L_info_t>) {
    if (info->type == H5L_TYPE_HARD) name.target = target_of(*info);
  }
  static_cast<std::vector<Name>*>(names)->push_back(std::move(name));
  return 0;
} catch (const std::bad_alloc&) {
  return out_of_memory;
}

/// Sorts the names, which puts them in the order of their objects in the file.
template <class Iterate>
std::vector<Name> collect(const Iterate& iterate) {
  std::vector<Name> names;
  if (check(iterate(&names), reading_metadata) == out_of_memory) throw std::bad_alloc();
  std::ranges::sort(names, {}, &Name::text);
  return names;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(text, separator))
    parts.emplace_back(part.begin(), part.end());
  return parts;
}

/// Which names a walk takes, beside those in the file's list.
enum class Unlisted : std::uint8_t {
  none,
  plausible,  ///< in unlisted nodes, whatever has a form that FuseStep writes
  utf8        ///< as `plausible`, but only names that are declared to be UTF-8
};

/// Walks the tree of hard links.
class Walker {
 public:
  Walker(const SourceFile& file, std::string_view list, Unlisted unlisted)
      // Every link takes room in the file, so a walk that exceeds this count is revisiting links.
      : file_(file), unlisted_(unlisted), links_left_(file.size() / 32) {
    for (const std::string_view line : split(list, '\n')) {
      const std::size_t tab = std::min(line.find('\t'), line.size());
      listed_.emplace(line.substr(0, tab), line.substr(tab));
    }
  }

  Metadata walk() try {
    add_group(file_.id(), "", 0);
    std::vector<std::optional<std::int64_t>> addresses;
    for (auto& [path, node] : found_.catalog) {
      if (!node.array) continue;
      addresses.push_back(found_.addresses[node.number]);
      node.number = addresses.size() - 1;
    }
    found_.addresses = std::move(addresses);
    return std::move(found_);
  } catch (const SystemFault&) {
    throw;
  } catch (const Unreadable& error) {
    throw Unreadable(place() + error.what());
  } catch (const Error& error) {
    throw Error(place() + error.what());
  }

  /// Why the first name that was not listed could not be taken.
  [[nodiscard]] const std::string& first_misfit() const { return first_misfit_; }

 private:
  /// A node's line in the list.
  struct Listed {
    bool exists = false;
    std::vector<std::string_view> attributes;  ///< sorted

    [[nodiscard]] bool has(std::string_view name) const {
      return std::ranges::binary_search(attributes, name);
    }
  };

  [[nodiscard]] std::string place() const {
    return (place_.empty() ? "the root group" : place_) + ": ";
  }

  [[nodiscard]] Listed listed(const std::string& path) const {
    const auto line = listed_.find(path);
    if (line == listed_.end()) return {};
    Listed result{.exists = true, .attributes = split(line->second, '\t')};
    std::ranges::sort(result.attributes);
    return result;
  }

  void take(const Name& name, bool is_listed, bool may_be_ours, const auto& read) {
    if (is_listed) return read();
    if (!may_be_ours || unlisted_ == Unlisted::none) return;
    if (unlisted_ == Unlisted::utf8 && !name.is_utf8) return;
    try {
      if (escape(unescape(name.text)) == name.text) read();
    } catch (const Unreadable& error) {
      if (first_misfit_.empty()) first_misfit_ = place() + error.what();
    }
  }

  Attributes read_attributes(hid_t object, const std::string& path, const Listed& line) {
    Attributes attributes;
    if (path.empty() || (line.exists && line.attributes.empty())) return attributes;
    for (const Name& name : collect([&](void* names) {
           return H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect_name, names);
         })) {
      take(name, line.has(name.text), !line.exists, [&] {
        Value value = read_attribute(file_, object, name.text);
        attributes.insert_or_assign(attributes.end(), unescape(name.text), std::move(value));
      });
    }
    return attributes;
  }

  void set_cache(std::size_t bytes) const {
    H5AC_cache_config_t cache = cache_of(bytes);
    check(H5Fset_mdc_config(file_.id(), &cache), set_up);
  }

  void add_group(hid_t group, const std::string& path, int depth) {
    if (depth > deepest_group) throw Unreadable("its groups are nested too deeply");
    const Listed line = listed(path);
    // A group's names lie in large blocks, and come in no order. So all must stay in the cache.
    set_cache(std::size_t{128} << 20);
    Attributes& attributes = found_.catalog[path].attributes = read_attributes(group, path, line);
    const std::vector<Name> links = collect([&](void* names) {
      return H5Literate(group, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect_name, names);
    });
    set_cache(usual_cache_bytes);
    for (const Name& link : links) {
      const std::string member = path + '/' + link.text;
      const bool is_long_string = line.has(link.text) && !attributes.contains(unescape(link.text));
      const bool may_be_ours = !path.empty() || std::ranges::count(top_groups, member) > 0;
      take(link, listed_.contains(member) || is_long_string, may_be_ours,
           [&] { add_member(group, member, link, depth, attributes); });
    }
  }

  void add_member(hid_t group, const std::string& path, const Name& link, int depth,
                  Attributes& of_group) {
    place_ = path;
    if (--links_left_ < 0) throw Error("the file has more links than objects");
    if (!link.target) throw Unreadable("it is an external link or a soft one");
    const Handle object(open_object(group, *link.target), reading_metadata);
    const H5I_type_t kind = H5Iget_type(*object);
    if (kind == H5I_GROUP) return add_group(*object, path, depth + 1);
    if (kind != H5I_DATASET) throw Unreadable("it is neither a group nor a dataset");

    Dataset dataset = describe_dataset(file_, *object);
    if (!dataset.array) {
      of_group.try_emplace(unescape(link.text), std::move(dataset.text));
      return;
    }
    Node node{.attributes = read_attributes(*object, path, listed(path)),
              .array = std::move(dataset.array),
              .number = found_.addresses.size()};
    found_.catalog.insert_or_assign(found_.catalog.end(), path, std::move(node));
    found_.addresses.push_back(dataset.address);
  }

  const SourceFile& file_;
  std::unordered_map<std::string_view, std::string_view> listed_;
  Unlisted unlisted_;
  std::int64_t links_left_;
  Metadata found_;
  std::string place_;
  std::string first_misfit_;
};

/// A dataset in the root group, without following a link into another file.
std::optional<Dataset> find_dataset(const SourceFile& file, const char* name) {
  H5L_info_t info{};
  if (check(H5Lexists(file.id(), name, H5P_DEFAULT), reading_metadata) == 0) return {};
  check(H5Lget_info(file.id(), name, &info, H5P_DEFAULT), reading_metadata);
  if (info.type != H5L_TYPE_HARD)
    throw Unreadable(name + std::string(" is an external link or a soft one"));
  return describe_dataset(file, *Handle(H5Dopen2(file.id(), name, H5P_DEFAULT), reading_metadata));
}

std::optional<Value> find_attribute(const SourceFile& file, const char* name) {
  if (check(H5Aexists(file.id(), name), reading_metadata) == 0) return {};
  return read_attribute(file, file.id(), name);
}

std::int64_t read_version(const SourceFile& file) {
  std::optional<Value> version;
  try {
    if (find_attribute(file, "format") == Value(format_name))
      version = find_attribute(file, "version");
  } catch (const SystemFault&) {
    throw;
  } catch (const Error& error) {
    throw Error(std::string("it is damaged or not a FuseStep checkpoint: ") + error.what());
  }
  const auto* number = version ? std::get_if<std::int64_t>(&*version) : nullptr;
  if (number == nullptr || *number < 1)
    throw Error("it is an HDF5 file, but not a FuseStep checkpoint");
  if (*number > newest_format_version) {
    throw Unreadable("its format has version " + std::to_string(*number) +
                     ", newer than this FuseStep's, which is " +
                     std::to_string(newest_format_version));
  }
  return *number;
}

/// Reads the list of names. Files of the first release have none, and give an empty string.
std::string read_list(const SourceFile& file) {
  if (auto value = find_attribute(file, names_attribute)) {
    auto* text = std::get_if<std::string>(&*value);
    return text != nullptr ? std::move(*text) : "";
  }
  return find_dataset(file, names_attribute).value_or(Dataset{}).text;
}

/// Each name in the list stands for an object that takes room in the rest of the file.
void check_list(const SourceFile& file, const std::string& list) {
  const std::int64_t names = std::ranges::count(list, '\n') + std::ranges::count(list, '\t');
  if (names <= (file.size() - std::ssize(list)) / 16) return;
  throw Error(std::string(names_attribute) + " lists " + std::to_string(names) +
              " names, more than a file of this size can hold");
}

/// The catalog whose checksum is `stated`.
Metadata read_unedited(const SourceFile& file, const std::string& list, std::uint64_t stated) {
  std::string misfit;
  std::set<std::uint64_t> sums;
  const auto attempt = [&](Unlisted unlisted) -> std::optional<Metadata> {
    Walker walker(file, list, unlisted);
    Metadata found = walker.walk();
    if (misfit.empty()) misfit = walker.first_misfit();
    Attributes& root = found.catalog[""].attributes;
    if (!list.empty()) root[names_attribute] = list;
    if (*sums.insert(checksum_of(found.catalog)).first != stated) return {};
    root.clear();
    return found;
  };
  // Without a list, only the checksum can say which names are ours.
  auto found = attempt(list.empty() ? Unlisted::utf8 : Unlisted::none);
  if (!found && list.empty()) found = attempt(Unlisted::plausible);
  if (found) return std::move(*found);
  if (!misfit.empty()) throw Unreadable(misfit);
  const std::string fault =
      "the checksum of its names, shapes and settings is wrong: " + std::string(altered);
  // An object that a user added, and that looks like ours, may be the cause, rather than damage.
  if (sums.size() > 1) throw Unreadable(fault);
  throw Error(fault);
}

}  // namespace

Metadata read_metadata(SourceFile& file, Edits edits) {
  return file.blaming_file([&] {
    const std::int64_t version = read_version(file);
    const std::string list = read_list(file);
    check_list(file, list);
    const std::optional<Value> value = find_attribute(file, "checksum");
    const auto* number = value ? std::get_if<std::int64_t>(&*value) : nullptr;
    const auto stated = std::bit_cast<std::uint64_t>(number != nullptr ? *number : 0);
    Metadata found = edits == Edits::accepted ? Walker(file, list, Unlisted::plausible).walk()
                                              : read_unedited(file, list, stated);
    found.version = version;
    if (edits == Edits::accepted) return found;

    found.checksums.resize(found.addresses.size());
    const ArrayType expected = checksum_table(found.checksums.size());
    if (find_dataset(file, checksums_path).value_or(Dataset{}).array != expected) {
      throw Error("its table of checksums is missing or of the wrong size");
    }
    if (!found.checksums.empty()) {
      file.read(checksums_path, expected, {0, expected.shape[0]},
                reinterpret_cast<std::byte*>(found.checksums.data()));
    }
    found.digest = digest_of(stated, {reinterpret_cast<const char*>(found.checksums.data()),
                                      found.checksums.size() * sizeof(std::uint64_t)});
    for (std::uint64_t& sum : found.checksums) sum -= stated;
    return found;
  });
}

}  // namespace fusestep::detail::hdf5
