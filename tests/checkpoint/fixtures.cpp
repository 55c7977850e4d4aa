// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/fixtures.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>

namespace {

fusestep::detail::hdf5::IoTuning& current_io_tuning() {
  static fusestep::detail::hdf5::IoTuning tuning;
  return tuning;
}

}  // namespace

/// Replaces the library's definition, so that tests can set the I/O tuning.
fusestep::detail::hdf5::IoTuning fusestep::detail::hdf5::io_tuning() { return current_io_tuning(); }

namespace fusestep::test {

namespace fs = std::filesystem;

TunedFiles::TunedFiles(detail::hdf5::IoTuning tuning) { current_io_tuning() = std::move(tuning); }

TunedFiles::~TunedFiles() { current_io_tuning() = {}; }

Scratch::Scratch() : path_(fs::temp_directory_path() / "fusestep-test-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Names names_in(const std::string& folder) {
  Names names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

Names numbers_in(const std::string& folder) {
  Names numbers;
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with("checkpoint-"))
      numbers.push_back(std::to_string(std::stoll(name.substr(11))));
  }
  return numbers;
}

std::string read_file(const std::string& path) {
  std::string bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

void write_file(const std::string& path, const std::string& bytes) {
  // Not truncated first: ext4 would then flush the file as it closes.
  std::ofstream(path, std::ios::app).flush();
  std::ofstream(path, std::ios::binary | std::ios::in) << bytes;
  fs::resize_file(path, bytes.size());
}

Run run(const std::string& command) {
  FILE* pipe = popen((command + " 2>&1").c_str(), "r");  // NOLINT(bugprone-command-processor)
  if (pipe == nullptr) throw std::runtime_error("cannot run " + command);
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

std::string located(const char* variable, const char* built_in) {
  const char* moved = std::getenv(variable);
  return moved != nullptr ? moved : built_in;
}

FullDisk::FullDisk(rlim_t bytes) {
  std::signal(SIGXFSZ, SIG_IGN);
  getrlimit(RLIMIT_FSIZE, &former_);
  const rlimit limit{std::min(bytes, former_.rlim_max), former_.rlim_max};
  setrlimit(RLIMIT_FSIZE, &limit);
}

FullDisk::~FullDisk() { setrlimit(RLIMIT_FSIZE, &former_); }

Options busy_options() {
  return {.clip_norm = 0.5,
          .loss_scaling = LossScaling{.initial = 4, .interval = 2, .hysteresis = 2},
          .accumulation = {.calls = 3, .mean = true},
          .seed = 0xFEDCBA9876543210};
}

Problem small_problem(const Options& options) {
  Random random(5);
  Problem problem{{random_group(random, "adam", Adam{.lr = 0.05}, {"", Type::fp32}, {60, 0, 1}),
                   random_group(random, "lamb", Lamb{.lr = 0.05},
                                {"", Type::bf16, false, Master::remainder}, {37}),
                   random_group(random, "lion", Lion{.lr = 0.05}, {"", Type::fp16}, {21})},
                  options};
  problem.groups[0].tensors[0].shape = {6, 10};
  problem.groups[0].options.schedule = {
      .decay = Decay::cosine, .warmup_steps = 2, .total_steps = 9};
  return problem;
}

Problem version_1_problem() {
  return {
      {{"dense",
        Adam{.lr = 0.125},
        {{.name = "fc/w", .weights = {1, 2, 3, 4, 5, 6}, .shape = {2, 3}}}},
       {"narrow", Lion{.lr = 0x1p-12}, {{"b", {1, 2}, Type::bf16}}, {.master = Master::remainder}}},
      {.loss_scaling = LossScaling{.initial = 2}, .accumulation = {.calls = 2}}};
}

Problem disguised(Problem problem) {
  const auto other = [](auto settings) {
    settings.lr = 0.7;
    settings.beta1 = 0.3;
    settings.beta2 = 0.4;
    settings.weight_decay = 0.05;
    return settings;
  };
  for (GroupSpec& group : problem.groups) {
    if (group.rule.name() == Adam::rule_name) group.rule = other(group.rule.as<Adam>());
    if (group.rule.name() == Lion::rule_name) group.rule = other(group.rule.as<Lion>());
    if (group.rule.name() == Lamb::rule_name) group.rule = other(group.rule.as<Lamb>());
    if (group.rule.name() == Sgd::rule_name) group.rule = Sgd{.lr = 0.7, .nesterov = true};
    if (group.rule.name() == Muon::rule_name)
      group.rule = Muon{.lr = 0.7, .ns_steps = 1, .ns_schedule = {{}, {1, 2, 3}}};
    group.options = {
        .upper_bound = 0.125,
        .master = group.options.master,
        .moments = group.options.moments,
        .average = group.options.average ? std::optional(Average{.decay = 0.1}) : std::nullopt};
    for (TensorSpec& tensor : group.tensors) std::ranges::fill(tensor.weights, -3);
  }
  Options& options = problem.options;
  options.seed += 1;
  if (options.clip_norm) options.clip_norm = 77;
  if (options.loss_scaling) options.loss_scaling = LossScaling{};
  options.accumulation.calls = options.accumulation.calls > 1 ? 1 : 5;
  options.accumulation.mean = !options.accumulation.mean;
  return problem;
}

void train(Rig& rig, const Problem& problem, int first, int last, int seed, int overflow) {
  for (int call = first; call < last; ++call) {
    Random random(1000 * seed + call);
    Gradients gradients = random_gradients(random, problem, 1, 0.25);
    if (call == overflow) {
      for (auto& [name, values] : gradients) std::ranges::fill(values, infinity);
    }
    rig.step(gradients);
  }
}

Readout lasting_state(const Rig& rig) {
  Readout all = rig.readout();
  const Report report = rig.optimizer.report();
  all["skips"] = {static_cast<double>(report.skips)};
  all["window calls"] = {static_cast<double>(report.window_calls)};
  all["loss scale"] = {report.loss_scale};
  return all;
}

}  // namespace fusestep::test
