// SPDX-License-Identifier: Apache-2.0
#include "race.hpp"
#include "results.hpp"
#include "sections.hpp"

#include "backend/runtime.hpp"
#include "device/tuning.hpp"

#include <fusestep/fusestep.hpp>

#include <CLI/CLI.hpp>
#include <Kokkos_Core.hpp>

#include <algorithm>
#include <array>
#include <exception>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

namespace backend = fusestep::detail::backend;

struct Section {
  const char* name;
  void (*run)(bench::Results&, const bench::Effort&);
  bool runs_by_default = true;
  bool is_sharded = false;
};

constexpr std::array sections{
    Section{"rules", &bench::time_rules},
    Section{"small", &bench::time_small_tensors},
    Section{"precision", &bench::time_precision},
    Section{"choices", &bench::time_choices},
    Section{"cached-lamb", &bench::time_cached_lamb},
    Section{"averages", &bench::time_averages_and_norms},
    Section{"own-rule", &bench::time_custom_rule},
    Section{"fields", &bench::time_fields},
    Section{"uses", &bench::time_uses},
    Section{"set-up", &bench::time_set_up},
    Section{"formats", &bench::time_formats, backend::has_device},
#if FUSESTEP_HAS_KOKKOS_KERNELS
    Section{"muon", &bench::time_muon, backend::has_device},
#endif
#if FUSESTEP_HAS_MPI
    Section{"views", &bench::time_separate_views, true, true},
    Section{"all-reduce", &bench::time_against_all_reduce, true, true},
#endif
#ifdef FUSESTEP_BENCH_NCCL
    Section{"nccl", &bench::time_against_nccl, false, true},
#endif
};

struct Request {
  std::vector<std::string> only;
  std::string json;
  bool only_describes = false;
  bench::Effort effort;
};

std::string describe_machine(int ranks) {
  constexpr std::array instruction_sets{"baseline", "AVX2", "AVX-512"};
  const Kokkos::DefaultExecutionSpace space;
  const std::string start =
      std::string("FuseStep ") + fusestep::version() + ", " + space.name() + ", ";
  if (backend::has_device) {
    return start + std::to_string(ranks) + " rank(s) on " + backend::device_name(space) +
           (backend::runs_on_cpu(space) ? " (a CPU)" : "");
  }
  return start + std::to_string(ranks) + " rank(s) of " + std::to_string(space.concurrency()) +
         " thread(s), host instructions " +
         instruction_sets.at(static_cast<std::size_t>(fusestep::detail::best_instruction_set()));
}

void run(const Request& request, int rank, int ranks) {
  std::ofstream json;
  if (rank == 0 && !request.json.empty()) {
    json.open(request.json);
    if (!json) throw std::runtime_error("cannot write " + request.json);
  }
  const Kokkos::ScopeGuard kokkos;
  std::string machine = describe_machine(ranks);
  if (request.only_describes) {
    std::cout << machine << '\n';
    if (backend::has_device) std::cout << "GPUs: " << backend::gpu_count() << '\n';
    return;
  }
  if (request.effort.shrink > 1) {
    machine += "; large lists are " + std::to_string(request.effort.shrink) + " times smaller";
  }
  bench::Results results(rank == 0 ? &std::cout : nullptr, machine);
  bench::warm_up_device();
  for (const Section& section : sections) {
    const bool is_wanted = request.only.empty()
                               ? section.runs_by_default
                               : std::ranges::count(request.only, section.name) > 0;
    if (section.is_sharded == (ranks > 1) && is_wanted) section.run(results, request.effort);
  }
  if (json.is_open()) results.write_json(json);
}

int parse_and_run(int argc, char** argv, int rank, int ranks) {
  Request request;
  std::vector<std::string> names;
  names.reserve(sections.size());
  for (const Section& section : sections) names.emplace_back(section.name);
  CLI::App app("Times FuseStep against the speed of memory. On several ranks, times sharding.");
  app.add_option("--only", request.only, "Sections to run; those from views on need several ranks")
      ->check(CLI::IsMember(names));
  app.add_option("--rounds", request.effort.rounds, "Timings of each contender")
      ->check(CLI::Range(1, 100'000))
      ->capture_default_str();
  app.add_option("--shrink", request.effort.shrink, "Make the large lists so many times smaller")
      ->check(CLI::Range(1, 1000));
  app.add_flag("--wide", request.effort.is_wide, "In uses: time them all, in each language");
  app.add_option("--seed", request.effort.seed, "In uses: draws the shapes and further pairs")
      ->capture_default_str();
  app.add_option("--matching", request.effort.matching, "In uses: a regular expression for names");
  app.add_option("--problems", request.effort.problems, "In uses: describe them in this file");
  app.add_flag("--describe", request.only_describes, "Name the device, and time nothing");
  app.add_option("--json", request.json, "Also write the table to this file");
  CLI11_PARSE(app, argc, argv);
  run(request, rank, ranks);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 1;
#if FUSESTEP_HAS_MPI
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
#endif
  try {
    const int status = parse_and_run(argc, argv, rank, ranks);
#if FUSESTEP_HAS_MPI
    MPI_Finalize();
#endif
    return status;
  } catch (const std::exception& error) {
    std::cerr << "fusestep-bench: " << error.what() << '\n';
    return 1;
  }
}
