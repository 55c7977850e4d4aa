// SPDX-License-Identifier: Apache-2.0
// Every element-wise rule in every format, against a copy that moves as many bytes.

#include "copy.hpp"
#include "race.hpp"
#include "sections.hpp"

#include "formats/coded_moments.hpp"

#include <array>
#include <optional>
#include <string>

namespace bench {
namespace {

using fusestep::Master;
using fusestep::Moments;

struct Format {
  const char* name;
  DataType type;
  Master master = Master::none;
  Moments moments = Moments::full;
};

constexpr std::array formats{
    Format{"fp64", DataType::float64},
    Format{"fp32", DataType::float32},
    Format{"fp32, 8-bit moments", DataType::float32, Master::none, Moments::int8},
    Format{"fp32, bf16 moments", DataType::float32, Master::none, Moments::bfloat16},
    Format{"bf16 master", DataType::bfloat16, Master::float32},
    Format{"bf16 remainder", DataType::bfloat16, Master::remainder},
    Format{"bf16 remainder, 8-bit moments", DataType::bfloat16, Master::remainder, Moments::int8},
    Format{"bf16 remainder, bf16 moments", DataType::bfloat16, Master::remainder,
           Moments::bfloat16},
    Format{"bf16 stochastic", DataType::bfloat16, Master::stochastic_rounding},
    Format{"bf16 plain", DataType::bfloat16},
    Format{"fp16 master", DataType::float16, Master::float32},
    Format{"fp16 plain", DataType::float16}};

struct TimedRule {
  const char* name;
  fusestep::Rule rule;
  int moments;
};

/// The bytes that a step reads and writes.
std::int64_t traffic_of(const Format& format, int moments, std::int64_t weights) {
  using namespace fusestep::detail;
  const DataType moment_type = format.moments == Moments::int8       ? DataType::int8
                               : format.moments == Moments::bfloat16 ? DataType::bfloat16
                                                                     : arithmetic_type(format.type);
  return weights * (size_of(format.type) + weight_traffic(size_of(format.type), format.master)) +
         moment_bytes(moment_type, weights) * 2 * moments;
}

}  // namespace

void time_formats(Results& results, const Effort& effort) {
  const std::array rules{TimedRule{"AdamW", adamw, 2},
                         TimedRule{"AMSGrad", fusestep::Adam{.lr = adamw.lr, .amsgrad = true}, 3},
                         TimedRule{"Lion", fusestep::Lion{}, 1},
                         TimedRule{"SGD", fusestep::Sgd{.lr = adamw.lr, .momentum = 0.9}, 1}};
  const Sizes sizes = gpt2_small(effort.shrink);
  const Copy copy(traffic_of(formats[0], 3, total(sizes)));
  std::optional<Model> model;
  for (const Format& format : formats) {
    if (!model || model->type != format.type) model.emplace(sizes, format.type);
    for (const TimedRule& timed : rules) {
      const std::int64_t traffic = traffic_of(format, timed.moments, total(sizes));
      const auto times = race(
          {stepper(model->group(timed.rule, {.master = format.master, .moments = format.moments})),
           [&] { copy.run(traffic); }},
          effort.rounds);
      const auto rate = static_cast<int>(static_cast<double>(traffic) / median(times[1]) / 1e9);
      results.add(std::string(timed.name) + ", " + format.name, times[0],
                  "a copy at " + std::to_string(rate) + " GB/s", times[1]);
    }
  }
}

}  // namespace bench
