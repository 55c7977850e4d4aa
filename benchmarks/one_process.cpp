// SPDX-License-Identifier: Apache-2.0
#include "composed.hpp"
#include "limit.hpp"
#include "model.hpp"
#include "race.hpp"
#include "sections.hpp"

#include "backend/runtime.hpp"
#include "formats/weights.hpp"

#include <fusestep/fusestep.hpp>

#include <string>

namespace bench {
namespace {

using fusestep::Master;
using fusestep::Moments;

void against_limit(Results& results, const Effort& effort, const std::string& name,
                   const Work& ours, std::vector<Work> contenders) {
  contenders.push_back(ours);
  const auto times = race(contenders, effort.rounds);
  results.add(name, times.back(), Limit::name,
              sum_of_fastest({times.begin(), times.end() - 1}, Limit::ways.size()));
}

struct Choice {
  const char* name;
  const Model* model;
  Master master;
  Moments moments;
};

/// All choices are timed in each round, so that a busy machine slows them alike.
void against_fp32(Results& results, const Effort& effort, const std::string& rule_name,
                  const fusestep::Rule& rule, const Model& fp32,
                  const std::vector<Choice>& choices) {
  std::vector<Work> contenders{stepper(fp32.group(rule))};
  for (const Choice& choice : choices) {
    contenders.push_back(
        stepper(choice.model->group(rule, {.master = choice.master, .moments = choice.moments})));
  }
  const auto times = race(contenders, effort.rounds);
  for (std::size_t k = 0; k < choices.size(); ++k) {
    results.add("GPT-2 small, " + rule_name + ", " + choices[k].name, times[k + 1],
                "the same rule in fp32", times[0]);
  }
}

/// Does nothing in a build without Kokkos Kernels.
void against_composed([[maybe_unused]] Results& results, [[maybe_unused]] const Effort& effort,
                      [[maybe_unused]] const std::string& name, [[maybe_unused]] const Model& model,
                      [[maybe_unused]] int repeats) {
#if FUSESTEP_HAS_KOKKOS_KERNELS
  const auto times = race({repeated(stepper(model.group(adamw)), repeats),
                           repeated(composed_adamw(model, adamw), repeats)},
                          effort.rounds);
  results.add(name, times[0] / repeats, "Kokkos Kernels calls", times[1] / repeats);
#endif
}

}  // namespace

void time_rules(Results& results, const Effort& effort) {
  const Model model(gpt2_small(effort.shrink));
  const Limit limit(model);
  against_limit(results, effort, "GPT-2 small, AdamW", stepper(model.group(adamw)),
                limit.variants({Pass::two_moments}));
  against_limit(results, effort, "GPT-2 small, Lion", stepper(model.group(fusestep::Lion{})),
                limit.variants({Pass::one_moment}));
  against_limit(results, effort, "GPT-2 small, schedule-free",
                stepper(model.group(fusestep::ScheduleFree{})),
                limit.variants({Pass::two_moments}));
  against_limit(results, effort, "GPT-2 small, LAMB", stepper(model.group(lamb)),
                limit.variants({Pass::lamb_direction, Pass::lamb_update}));
  against_limit(results, effort, "GPT-2 small, AdamW, clipped",
                stepper(model.group(adamw), {.clip_norm = 1.0}),
                limit.variants({Pass::measure, Pass::two_moments}));
  against_composed(results, effort, "GPT-2 small, AdamW", model, 1);

  Model field({(std::int64_t{1} << 25U) / effort.shrink});
  field.add_cell_limits();
  const Limit of_field(field, Master::none, Pass::cell_limits);
  against_limit(results, effort, "a field, AdamW, bounds and a mask for each cell",
                stepper(field.group(adamw)), of_field.variants({Pass::cell_limits}));
}

void time_small_tensors(Results& results, const Effort& effort) {
  const Model many(many_small_tensors());
  const Model one({total(many.sizes)});
  for (const fusestep::Rule& rule :
       {fusestep::Rule(adamw), fusestep::Rule(fusestep::Lion{}), fusestep::Rule(lamb)}) {
    constexpr int repeats = 10;
    const auto times = race(
        {repeated(stepper(many.group(rule)), repeats), repeated(stepper(one.group(rule)), repeats)},
        effort.rounds);
    results.add("10,000 small tensors, " + std::string(rule.name()), times[0] / repeats,
                "one tensor of the same total", times[1] / repeats);
  }
  against_composed(results, effort, "10,000 small tensors, adam", many, 1);

  constexpr int repeats = 200;
  const Model network(small_network());
  against_composed(results, effort, "20 tensors, 133k weights, adam", network, repeats);
  // With one element a tensor, nearly all of a step's time is its overhead.
  const Model hollow(Sizes(network.sizes.size(), 1));
  const Space single = fusestep::detail::backend::with_threads(1);
  const auto times = race({repeated(stepper(hollow.group(adamw), {}, single), repeats),
                           repeated(stepper(network.group(adamw), {}, single), repeats)},
                          effort.rounds);
  results.add("overhead on one thread: 20 tensors of 1 weight", times[0] / repeats,
              "the same with 133k weights", times[1] / repeats);
}

void time_precision(Results& results, const Effort& effort) {
  const auto time_mode = [&](const Model& model, Master master, const std::string& name) {
    const Limit limit(model, fusestep::detail::master_bytes(master) > 0 ? master : Master::none);
    const fusestep::Options options{.clip_norm = 1.0,
                                    .loss_scaling = fusestep::LossScaling{.initial = 8}};
    against_limit(results, effort, "GPT-2 small, scaled, clipped, " + name,
                  stepper(model.group(adamw, {.master = master}), options),
                  limit.variants({Pass::measure, Pass::two_moments}));
  };
  {
    const Model model(gpt2_small(effort.shrink), DataType::bfloat16);
    time_mode(model, Master::remainder, "bf16 remainder");
    time_mode(model, Master::stochastic_rounding, "bf16 stochastic");
    time_mode(model, Master::none, "bf16 plain");
    time_mode(model, Master::float32, "bf16 master");
  }
  const Model model(gpt2_small(effort.shrink), DataType::float16);
  time_mode(model, Master::none, "fp16 plain");
  time_mode(model, Master::float32, "fp16 master");
}

void time_choices(Results& results, const Effort& effort) {
  const Model fp32(gpt2_small(effort.shrink));
  const Model bf16(gpt2_small(effort.shrink), DataType::bfloat16);
  const Model fp16(gpt2_small(effort.shrink), DataType::float16);
  const Choice all_bf16{"bf16 remainder, bf16 moments", &bf16, Master::remainder,
                        Moments::bfloat16};
  against_fp32(
      results, effort, "AdamW", adamw, fp32,
      {{"fp32, bf16 moments", &fp32, Master::none, Moments::bfloat16},
       {"fp32, 8-bit moments", &fp32, Master::none, Moments::int8},
       {"fp16 master", &fp16, Master::float32, Moments::full},
       {"bf16 master", &bf16, Master::float32, Moments::full},
       {"bf16 remainder", &bf16, Master::remainder, Moments::full},
       all_bf16,
       {"bf16 stochastic, bf16 moments", &bf16, Master::stochastic_rounding, Moments::bfloat16},
       {"bf16 remainder, 8-bit moments", &bf16, Master::remainder, Moments::int8}});
  against_fp32(results, effort, "Lion", fusestep::Lion{}, fp32, {all_bf16});
  against_fp32(results, effort, "LAMB", lamb, fp32, {all_bf16});
}

void time_cached_lamb(Results& results, const Effort& effort) {
  const Model model(Sizes(2000 / effort.shrink, 32768));
  const auto times = race({stepper(model.group(lamb)), stepper(model.group(adamw))}, effort.rounds);
  results.add("2,000 tensors of 32,768 elements, LAMB", times[0], "our AdamW", times[1]);
}

void time_averages_and_norms(Results& results, const Effort& effort) {
  const Model model(gpt2_small(effort.shrink));
  {
    const Limit limit(model, Master::none, Pass::three_moments);
    against_limit(results, effort, "GPT-2 small, AdamW, averaged",
                  stepper(model.group(adamw, {.average = fusestep::Average{}})),
                  limit.variants({Pass::three_moments}));
  }
  fusestep::Optimizer optimizer(Space{}, {model.group(adamw)});
  const auto times = race(
      {[&] { optimizer.step({.tensor_norms = true}); }, [&] { optimizer.step(); }}, effort.rounds);
  results.add("GPT-2 small, AdamW, with tensor norms", times[0], "the same without", times[1]);
  const auto in_turn = [&] {
    optimizer.step();
    optimizer.zero_grad();
  };
  const auto zeroing = race({[&] { optimizer.step({.zero_grad = true}); }, in_turn}, effort.rounds);
  results.add("GPT-2 small, AdamW, with zero_grad", zeroing[0], "a step, then zero_grad",
              zeroing[1]);

  fusestep::Snapshot snapshot = optimizer.snapshot();
  const auto copies = race({[&] { optimizer.snapshot(snapshot); },
                            [&] { optimizer.restore(snapshot); }, [&] { optimizer.step(); }},
                           effort.rounds);
  results.add("GPT-2 small, AdamW, snapshot", copies[0], "a step", copies[2]);
  results.add("GPT-2 small, AdamW, restore", copies[1], "a step", copies[2]);
}

}  // namespace bench
