// SPDX-License-Identifier: Apache-2.0
#include "hdf5/files/reader.hpp"
#include "hdf5/files/reseal.hpp"
#include "tools/inspect/norms.hpp"
#include "tools/inspect/printing.hpp"

#include <fusestep/config.hpp>

#include <exception>
#include <iostream>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace {

using fusestep::detail::Channel;
using fusestep::detail::Damaged;
using namespace fusestep::detail::hdf5;

constexpr std::string_view usage = R"(usage: fusestep-inspect [--verify] [--json] FILE
       fusestep-inspect --reseal FILE COPY
       fusestep-inspect --version

Prints a checkpoint's step counts, its settings and a table of its tensors with their norms.

  --verify   only check the file against its checksums
  --json     print JSON
  --reseal   write a copy of a file that you have edited, with new checksums, so that it loads
  --version  print the version, the commit, the backend and the optional parts

The exit status is 0 if the file is a whole checkpoint, 1 if not, 2 for bad arguments, and 3 if that
cannot be told, as the file could not be read or has a newer format.
)";

void inspect(const std::string& path, bool verify, bool json) {
  const Channel alone;
  Reader reader(alone, path);
  reader.verify();
  if (verify) {
    std::cout << (json ? R"({"valid": true})" : path + ": valid") << '\n';
    return;
  }
  Catalog catalog = reader.catalog().decode();
  const Norms norms = read_norms(reader, catalog);
  catalog[""].attributes["version"] = reader.version();
  json ? print_json(std::cout, catalog, norms) : print_text(std::cout, catalog, norms);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): `quote` replaces the bytes that it would throw for
int main(int argc, char** argv) {
  bool verify = false;
  bool json = false;
  bool reseals = false;
  std::vector<std::string> others;
  for (const std::string_view argument : std::span(argv + 1, argv + argc)) {
    if (argument == "--verify") {
      verify = true;
    } else if (argument == "--json") {
      json = true;
    } else if (argument == "--reseal") {
      reseals = true;
    } else if (argument == "--version") {
      std::cout << fusestep::build_info() << '\n';
      return 0;
    } else if (argument == "--help" || argument == "-h") {
      std::cout << usage;
      return 0;
    } else {
      others.emplace_back(argument);
    }
  }
  if (others.size() != (reseals ? 2 : 1) || (reseals && (verify || json)) ||
      others.front().starts_with('-') || others.back().starts_with('-')) {
    std::cerr << usage;
    return 2;
  }
  try {
    reseals ? reseal(others[0], others[1]) : inspect(others[0], verify, json);
  } catch (const std::exception& error) {
    const bool is_damaged = dynamic_cast<const Damaged*>(&error) != nullptr;
    if (json) {
      std::cout << R"({"valid": )" << (is_damaged ? "false" : "null") << R"(, "error": )"
                << quote(error.what()) << "}\n";
    }
    std::cerr << "fusestep-inspect: " << others[0] << ": " << error.what() << '\n';
    return is_damaged ? 1 : 3;
  }
  return 0;
}
