// SPDX-License-Identifier: Apache-2.0
#include "comm/channel.hpp"

#include "formats/hash.hpp"

#include <algorithm>
#include <typeinfo>
#include <utility>

namespace fusestep::detail {
namespace {

thread_local std::int64_t failures_on_thread = 0;

/// The line of `text` that holds position `at`.
std::string line_at(const std::string& text, std::size_t at) {
  const std::size_t start = at == 0 ? 0 : text.rfind('\n', at - 1) + 1;
  if (start >= text.size()) return "nothing more";
  return "[" + text.substr(start, text.find('\n', start) - start) + "]";
}

}  // namespace

std::int64_t failed_agreements() { return failures_on_thread; }

void Channel::announce_error(const std::string& text) const {
  try {
    agree("an error", [&] { throw Error(text); }, [] { return ""; });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the caller raises its own
  }
}

bool Channel::has_ranks_of(const Channel& other) const { return typeid(other) == typeid(Channel); }

std::unique_ptr<const Channel> Channel::duplicate() const { return std::make_unique<Channel>(); }

int Channel::lowest(int value) const {
  std::int64_t least = value;
  minimum({&least, 1});
  return static_cast<int>(least);
}

std::string Channel::from_root(const std::function<std::string()>& work) const {
  std::string result;
  agree([&] {
    if (is_root()) result = work();
  });
  return text_of(0, std::move(result));
}

Channel::Failure Channel::failure_of(const std::exception& error, bool names_rank) const {
  return {.text = (names_rank ? name() : "") + error.what(),
          .is_damage = dynamic_cast<const Damaged*>(&error) != nullptr};
}

void Channel::compare(std::string_view call, const std::optional<Failure>& failure,
                      const std::string& facts) const {
  const std::string own = std::string("the call is ").append(call) + '\n' + facts;
  const auto digest = static_cast<std::int64_t>(hash_text(own) >> 1U);
  // One reduction finds the lowest failed rank and the least and greatest digest. The lowest bit of
  // the first number says whether that rank's error is a Damaged.
  const std::int64_t no_rank = 2 * std::int64_t{size_};
  Votes least{failure ? 2 * std::int64_t{rank_} + (failure->is_damage ? 1 : 0) : no_rank, digest,
              -digest};
  vote(least);
  if (least[0] == no_rank && least[1] == -least[2]) return;

  ++failures_on_thread;
  if (least[0] < no_rank) {
    const std::string text = text_of(static_cast<int>(least[0] / 2), failure ? failure->text : "");
    if (least[0] % 2 == 1) throw Damaged(text);
    throw Error(text);
  }
  const std::string first = text_of(0, own);
  const auto at = static_cast<std::size_t>(std::ranges::mismatch(own, first).in1 - own.begin());
  const int other = lowest(own == first ? size_ : rank_);
  throw Error(text_of(other, "the ranks disagree: rank " + std::to_string(rank_) + " has " +
                                 line_at(own, at) + " where rank 0 has " + line_at(first, at)));
}

}  // namespace fusestep::detail
