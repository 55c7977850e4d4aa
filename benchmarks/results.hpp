// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <functional>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

namespace bench {

/// Seconds, one value per round.
using Series = std::vector<double>;

/// Times each contender once per round, in turn, after a round of warm-up; so a change in the
/// machine's load falls on all alike. `settle` ends each timing: it waits for devices and ranks.
std::vector<Series> interleave(const std::vector<std::function<void()>>& contenders, int rounds,
                               const std::function<void()>& settle);

/// Each part of some work was timed in `ways` ways, one after the other. Adds up the fastest way of
/// each part.
Series sum_of_fastest(std::span<const Series> times, std::size_t ways);

double median(Series series);
Series operator+(Series first, const Series& second);
Series operator/(Series series, double divisor);

/// The rows of a run, printed as they come.
class Results {
 public:
  /// A null `table` prints nothing.
  Results(std::ostream* table, std::string machine);

  /// The speed-up is `reference` over `ours` in each round: 0.95 of a limit is 95% of its speed.
  void add(const std::string& work, const Series& ours, const std::string& against,
           const Series& reference);
  void write_json(std::ostream& out) const;

 private:
  struct Spread {
    double lower_quartile, median, upper_quartile;
  };
  struct Row {
    std::string work;
    std::string against;
    Spread seconds, reference_seconds, speedup;
  };
  static Spread spread_of(Series series);

  std::ostream* table_;
  std::string machine_;
  std::vector<Row> rows_;
};

}  // namespace bench
