// SPDX-License-Identifier: Apache-2.0
#include "results.hpp"

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <ostream>
#include <sstream>
#include <utility>

namespace bench {
namespace {

double quantile(Series& series, double fraction) {
  std::sort(series.begin(), series.end());
  const double place = fraction * static_cast<double>(series.size() - 1);
  const auto below = static_cast<std::size_t>(place);
  const std::size_t above = std::min(below + 1, series.size() - 1);
  return series[below] + (place - static_cast<double>(below)) * (series[above] - series[below]);
}

std::string time_text(double seconds) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1);
  if (seconds < 2e-3) {
    text << seconds * 1e6 << " us";
  } else {
    text << seconds * 1e3 << " ms";
  }
  return text.str();
}

void print_row(std::ostream& out, const std::string& work, const std::string& ours,
               const std::string& against, const std::string& theirs, const std::string& ratio) {
  out << std::left << std::setw(56) << work << std::right << std::setw(10) << ours << "  "
      << std::left << std::setw(30) << against << std::right << std::setw(10) << theirs << "  "
      << ratio << '\n'
      << std::flush;
}

}  // namespace

std::vector<Series> interleave(const std::vector<std::function<void()>>& contenders, int rounds,
                               const std::function<void()>& settle) {
  using Clock = std::chrono::steady_clock;
  std::vector<Series> times(contenders.size());
  settle();
  for (int round = -1; round < rounds; ++round) {
    for (std::size_t k = 0; k < contenders.size(); ++k) {
      const auto start = Clock::now();
      contenders[k]();
      settle();
      if (round >= 0)
        times[k].push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  return times;
}

double median(Series series) { return quantile(series, 0.5); }

Series operator+(Series first, const Series& second) {
  std::transform(first.begin(), first.end(), second.begin(), first.begin(), std::plus<>());
  return first;
}

Series operator/(Series series, double divisor) {
  for (double& value : series) value /= divisor;
  return series;
}

Series sum_of_fastest(std::span<const Series> times, std::size_t ways) {
  Series sum(times.front().size());
  for (std::size_t k = 0; k < times.size(); k += ways) {
    sum = sum + std::ranges::min(times.subspan(k, ways), {}, median);
  }
  return sum;
}

Results::Results(std::ostream* table, std::string machine)
    : table_(table), machine_(std::move(machine)) {
  if (table_ == nullptr) return;
  *table_ << machine_ << "\n\n";
  print_row(*table_, "work", "ours", "against", "its time", "speed-up (quartiles)");
}

Results::Spread Results::spread_of(Series series) {
  return {quantile(series, 0.25), quantile(series, 0.5), quantile(series, 0.75)};
}

void Results::add(const std::string& work, const Series& ours, const std::string& against,
                  const Series& reference) {
  Series ratios(ours.size());
  std::transform(reference.begin(), reference.end(), ours.begin(), ratios.begin(),
                 std::divides<>());
  const Row& row = rows_.emplace_back(
      Row{work, against, spread_of(ours), spread_of(reference), spread_of(ratios)});
  if (table_ == nullptr) return;
  std::ostringstream ratio;
  ratio << std::fixed << std::setprecision(2) << row.speedup.median << " ("
        << row.speedup.lower_quartile << " to " << row.speedup.upper_quartile << ")";
  print_row(*table_, work, time_text(row.seconds.median), against,
            time_text(row.reference_seconds.median), ratio.str());
}

void Results::write_json(std::ostream& out) const {
  const auto write = [&](const char* name, const Spread& spread) {
    out << ", " << std::quoted(name) << ": {\"lower_quartile\": " << spread.lower_quartile
        << ", \"median\": " << spread.median << ", \"upper_quartile\": " << spread.upper_quartile
        << "}";
  };
  out << "{\"machine\": " << std::quoted(machine_) << ", \"rows\": [";
  for (const Row& row : rows_) {
    out << (&row == rows_.data() ? "\n" : ",\n") << "  {\"work\": " << std::quoted(row.work)
        << ", \"against\": " << std::quoted(row.against);
    write("seconds", row.seconds);
    write("reference_seconds", row.reference_seconds);
    write("speedup", row.speedup);
    out << "}";
  }
  out << "\n]}\n";
}

}  // namespace bench
