// SPDX-License-Identifier: Apache-2.0
#include "support/custom_rules.hpp"
#include "support/twin.hpp"

#include <fusestep/config.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <cstdlib>
#include <fstream>
#include <iterator>
#include <sstream>

namespace fusestep::test {
namespace {

/// The lines that record_trajectories.py wrote, by name.
Readout recorded() {
  // The environment variable locates the file if the program was copied to another machine.
  const char* moved = std::getenv("FUSESTEP_TRAJECTORIES");
  std::ifstream file(moved != nullptr ? moved : FUSESTEP_TRAJECTORIES);
  Readout lines;
  for (std::string name, rest; file >> name && std::getline(file, rest);) {
    std::istringstream numbers(rest);
    if (name != "#") lines[name] = Values(std::istream_iterator<double>(numbers), {});
  }
  return lines;
}

struct Case {
  std::string name;
  Rule rule;
  Schedule schedule{};
  bool decay_b = true;
};

constexpr ScheduleFree schedule_free{
    .lr = 0.05, .beta1 = 0.8, .beta2 = 0.7, .eps = 1e-3, .weight_decay = 0.1, .warmup_steps = 3};

std::vector<Case> cases() {
  const auto adam = [](double decay, bool decoupled, bool amsgrad) {
    return Adam{.lr = 0.05,
                .beta1 = 0.8,
                .beta2 = 0.7,
                .eps = 1e-3,
                .weight_decay = decay,
                .decoupled_decay = decoupled,
                .amsgrad = amsgrad};
  };
  ScheduleFree with_powers = schedule_free;
  with_powers.r = 1.5;
  with_powers.weight_lr_power = 1;
  return {{"schedule_free", schedule_free},
          {"schedule_free_powers", with_powers},
          {"adam", adam(0, false, false)},
          {"adam_l2", adam(0.1, false, false)},
          {"adamw", adam(0.1, true, false)},
          {"amsgrad", adam(0.1, true, true)},
          {"sgd", Sgd{.lr = 0.05, .momentum = 0.8, .dampening = 0.3, .weight_decay = 0.1}},
          {"sgd_nesterov", Sgd{.lr = 0.05, .momentum = 0.8, .weight_decay = 0.1, .nesterov = true}},
          {"lion", Lion{.lr = 0.05, .beta1 = 0.6, .beta2 = 0.7, .weight_decay = 0.1}},
          {"lion_cosine",
           Lion{.lr = 0.05, .weight_decay = 0.1},
           {.decay = Decay::cosine, .total_steps = 4, .final_factor = 0.1}},
          {"lion_stable",
           Lion{.lr = 0.0625, .weight_decay = 0.1},
           {.decay = Decay::linear,
            .warmup_steps = 2,
            .total_steps = 7,
            .final_factor = 0.25,
            .stable_steps = 1}},
          {"lamb", Lamb{.lr = 0.05, .beta1 = 0.8, .beta2 = 0.7, .eps = 1e-3, .weight_decay = 0.1}},
          {"lamb_masked", Lamb{.lr = 0.05, .weight_decay = 0.1}, {}, false}};
}

/// Calls `check(twin, tensor, recorded weights)` after each step.
template <class Check>
void retrace(const Case& each, Type type, const Check& check) {
  static const Readout lines = recorded();
  Problem problem = one_group(
      each.rule,
      {{"a", lines.at("start.a"), type, false, {}, 0, {3, 2}},
       {"b", lines.at("start.b"), type, false, {.use_weight_decay = each.decay_b}, 0, {2, 4}}});
  problem.groups[0].options.schedule = each.schedule;
  Twin twin(problem);
  for (int step = 0; step < 6; ++step) {
    const auto line = [&](const std::string& label, const char* tensor) {
      return lines.at(label + "." + std::to_string(step) + "." + tensor);
    };
    CAPTURE(each.name, type, step);
    CHECK(twin.step_both({{"a", line("gradient", "a")}, {"b", line("gradient", "b")}}));
    for (const char* tensor : {"a", "b"}) check(twin, tensor, line(each.name, tensor));
  }
}

TEST_CASE("The library and the reference retrace PyTorch, optax and schedulefree", "[rules]") {
  const Type type = GENERATE(Type::fp64, Type::fp32, Type::fp16, Type::bf16);
  for (const Case& each : cases()) {
    retrace(each, type, [&](Twin& twin, const char* tensor, const Values& expected) {
      CHECK(near(twin.state(tensor, State::master), expected, type == Type::fp64 ? 1e-13 : 2e-6));
      CHECK(near(twin.reference.tensor(tensor).state.at(State::master), expected, 1e-13));
    });
  }
}

TEST_CASE("ScheduleFree's average is that of the schedulefree package", "[rules]") {
  const Type type = GENERATE(Type::fp64, Type::fp32);
  retrace({"schedule_free_average", schedule_free}, type,
          [&](Twin& twin, const char* tensor, const Values& expected) {
            twin.optimizer.swap_averages();
            CHECK(near(twin.weights(tensor), expected, type == Type::fp64 ? 1e-13 : 2e-6));
            twin.optimizer.swap_averages();
          });
}

TEST_CASE("The example's Adafactor retraces optax, factored and not", "[rules]") {
  const Type type = GENERATE(Type::fp64, Type::fp32, Type::fp16, Type::bf16);
  const bool is_factored = GENERATE(true, false);
  const Readout lines = recorded();
  Rig rig(one_group(adafactor(is_factored ? 2 : 3),
                    {{"a", lines.at("start.a"), type, false, {}, 0, {3, 2}},
                     {"b", lines.at("start.b"), type, false, {}, 0, {2, 4}}}));
  for (const std::string step : {".0.", ".1.", ".2.", ".3.", ".4.", ".5."}) {
    rig.step({{"a", lines.at("gradient" + step + "a")}, {"b", lines.at("gradient" + step + "b")}});
    for (const char* tensor : {"a", "b"}) {
      const std::string run = is_factored ? "adafactor_factored" : "adafactor";
      // optax computes the rate of forgetting in fp32.
      CHECK(near(rig.state(tensor, State::master), lines.at(run + step + tensor),
                 type == Type::fp64 ? 1e-8 : 2e-6));
    }
  }
}

TEST_CASE("The example's AdEMAMix retraces optax", "[rules]") {
  const Type type = GENERATE(Type::fp64, Type::fp32, Type::fp16, Type::bf16);
  const Readout lines = recorded();
  const Adam settings{.lr = 0.05, .beta1 = 0.8, .beta2 = 0.7, .eps = 1e-3, .weight_decay = 0.1};
  Rig rig(one_group(ademamix(settings, 0.9, 3), {{"a", lines.at("start.a"), type}}));
  for (const std::string step : {"0", "1", "2", "3", "4", "5"}) {
    rig.step({{"a", lines.at("gradient." + step + ".a")}});
    CHECK(near(rig.state("a", State::master), lines.at("ademamix." + step + ".a"),
               type == Type::fp64 ? 1e-13 : 2e-6));
  }
}

#if FUSESTEP_HAS_KOKKOS_KERNELS
TEST_CASE("Muon retraces optax, and PyTorch as far as its bf16 iteration allows", "[rules]") {
  Muon muon{.lr = 0.05, .weight_decay = 0.1, .momentum = 0.8};
  retrace({"muon_torch", muon}, Type::fp64,
          [](Twin& twin, const char* tensor, const Values& expected) {
            // A tenth of one step's move.
            CHECK(within(twin.weights(tensor), expected, Values(expected.size(), 0.005)));
          });
  muon.nesterov = false;
  muon.adjust_lr = RateAdjustment::match_rms_adamw;
  retrace({"muon", muon}, Type::fp64, [](Twin& twin, const char* tensor, const Values& expected) {
    CHECK(near(twin.weights(tensor), expected, 1e-6));  // optax keeps its coefficients in fp32
  });
}
#endif

#if FUSESTEP_HAS_LAPACK
// The other tensor's first basis is arbitrary, since two of its eigenvalues are 0.
TEST_CASE("SOAP retraces emerging-optimizers, which computes in fp32", "[rules]") {
  const Readout lines = recorded();
  for (const bool kl : {false, true}) {
    const Soap soap{.lr = 0.05,
                    .beta1 = 0.8,
                    .beta2 = 0.7,
                    .eps = 1e-3,
                    .weight_decay = 0.1,
                    .shampoo_beta = 0.6,
                    .precondition_frequency = 1,
                    .kl = kl};
    Rig rig(one_group(
        soap,
        {{.name = "a", .weights = lines.at("start.a"), .type = Type::fp64, .shape = {3, 2}}}));
    for (int step = 0; step < 6; ++step) {
      const std::string end = "." + std::to_string(step) + ".a";
      rig.step({{"a", lines.at("gradient" + end)}});
      CHECK(near(rig.weights("a"), lines.at((kl ? "soap_kl" : "soap") + end), 1e-5));
    }
  }
}
#endif

}  // namespace
}  // namespace fusestep::test
