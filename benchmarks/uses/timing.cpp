// SPDX-License-Identifier: Apache-2.0
// Times many uses of the element-wise rules, and lists them with the slowest first.

#include "limit.hpp"
#include "sections.hpp"
#include "uses/interfaces.hpp"

#include <algorithm>
#include <fstream>
#include <regex>
#include <stdexcept>

namespace bench {
namespace {

struct Timing {
  std::string work;
  Series ours, reference;

  [[nodiscard]] double gap() const { return median(ours) / median(reference); }
};

/// What a use is compared with: the fastest of `ways`, times a factor for the problem's size.
struct Reference {
  std::string name;
  std::vector<Work> ways;
  std::function<double(const Problem&)> factor;
};

void time_against(Results& results, const Effort& effort, const std::vector<Use>& uses,
                  std::int64_t weights, int repeats, const Reference& reference,
                  std::ofstream& problems) {
  const bool is_large = repeats == 1;
  const Arena arena("bench::arena", arena_bytes(weights));
  std::vector<Interface> interfaces = compiled_interfaces();
  if (!effort.is_wide) interfaces.resize(1);
  std::vector<Timing> timings;
  for (const Use& use : uses) {
    std::seed_seq seeds(use.name.begin(), use.name.end());
    std::mt19937 random(std::mt19937(seeds)() + effort.seed);
    const Problem problem(use, weights, arena, random);
    if (problems.is_open()) problem.write_json(problems, arena, is_large);
    std::vector<Work> contenders;
    std::vector<std::string> names;
    for (const Interface& interface : interfaces) {
      const Work step = interface.stepper(problem);
      if (!step) continue;
      contenders.push_back(repeated(step, repeats * use.calls));
      names.push_back(use.name + ", " + interface.name);
    }
    for (const Work& way : reference.ways) contenders.push_back(repeated(way, repeats));
    const std::vector<Series> times = race(contenders, effort.rounds);
    const Series fastest =
        sum_of_fastest(std::span(times).subspan(names.size()), reference.ways.size());
    for (std::size_t k = 0; k < names.size(); ++k) {
      timings.push_back(
          {names[k], times[k] / repeats, fastest / (repeats / reference.factor(problem))});
    }
  }
  std::ranges::sort(timings, std::greater<>(), &Timing::gap);
  for (const Timing& timing : timings)
    results.add(timing.work, timing.ours, reference.name, timing.reference);
}

}  // namespace

void time_uses(Results& results, const Effort& effort) {
  std::ofstream problems;
  if (!effort.problems.empty()) {
    problems.open(effort.problems);
    if (!problems) throw std::runtime_error("cannot write " + effort.problems);
  }
  std::mt19937 random(effort.seed);
  std::vector<Use> uses = list_uses(effort.is_wide, effort.is_wide ? 30 : 0, random);
  const std::regex wanted(effort.matching);
  std::erase_if(uses, [&](const Use& use) { return !std::regex_search(use.name, wanted); });
  if (uses.empty()) throw std::runtime_error("no use's name matches " + effort.matching);

  // Plain AdamW moves 28 bytes for each weight.
  const std::int64_t many =
      (fusestep::detail::backend::has_device ? 64 : 10) * 1'000'000 / effort.shrink;
  const Model large({many});
  const Limit limit(large);
  time_against(results, effort, uses, many, 1,
               {"its bytes, from memory", limit.variants({Pass::two_moments}),
                [&](const Problem& problem) { return problem.traffic() / (28.0 * double(many)); }},
               problems);

  constexpr std::int64_t few = 65'536;
  const Model small({few});
  time_against(results, effort, uses, few, std::max(2, 40 / effort.shrink),
               {"plain AdamW, in the cache",
                {stepper(small.group(adamw))},
                [](const Problem& problem) {
                  return static_cast<double>(problem.weights * problem.use.calls) / few;
                }},
               problems);
}

}  // namespace bench
