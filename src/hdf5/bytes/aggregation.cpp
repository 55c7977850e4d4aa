// SPDX-License-Identifier: Apache-2.0
#include "hdf5/bytes/aggregation.hpp"

#include "hdf5/checksum.hpp"

#include <algorithm>
#include <cstring>
#include <exception>
#include <limits>
#include <memory>
#include <tuple>

namespace fusestep::detail::hdf5 {
namespace {

/// What one rank has of one domain. It travels as a list of regions, which are selections of the
/// domain's bytes, and as those bytes.
struct Parcel {
  std::int64_t domain = 0;
  std::int64_t regions = 0;
  std::int64_t bytes = 0;
  /// When the parcel travels: the round times the number of ranks, plus the distance from holder to
  /// aggregator. All ranks follow this order, so they cannot deadlock.
  std::int64_t turn = 0;
};

struct Overlap {
  std::int64_t domain;
  std::size_t slice;
};

template <class T>
LinkMessage message(int peer, T* data, std::int64_t count) {
  return {peer, data, count * static_cast<std::int64_t>(sizeof(T))};
}

void copy_region(const Selection& region, std::byte* domain, std::byte* packed, bool fills_domain) {
  region.for_each_run([&](Range run, std::int64_t done) {
    std::byte* const in_domain = domain + run.begin;
    std::memcpy(fills_domain ? in_domain : packed + done, fills_domain ? packed + done : in_domain,
                run.size());
  });
}

/// One rank's part in an aggregation.
class Mover {
 public:
  Mover(const Aggregation& task, bool saves) : task_(task), ranks_(task.ranks), saves_(saves) {
    std::vector<std::int64_t> counts;
    ranks_.agree([&] {
      plan_held();
      counts.resize(static_cast<std::size_t>(ranks_.size()));
      for (const Parcel& parcel : held_) ++counts[task_.domains.rank_of(parcel.domain)];
    });
    announce(counts, ranks_.all_to_all(counts));
    ranks_.agree([&] { allocate(); });
  }

  std::vector<std::uint64_t> gather(const auto& write) {
    for_each_turn([&](const Turn& turn) {
      const std::byte* const whole = turn.is_local ? gather_locally(turn) : gather_remotely(turn);
      if (turn.ends_domain) attempt([&] { write(turn.served.domain, whole); });
    });
    return std::move(sums_);
  }

  void scatter(const auto& read) {
    for_each_turn([&](const Turn& turn) {
      if (turn.starts_domain) attempt([&] { read(turn.served.domain, domain()); });
      turn.is_local ? scatter_locally(turn) : scatter_remotely(turn);
    });
  }

 private:
  /// Either parcel may be empty.
  struct Turn {
    Parcel held{};    ///< this rank's, in a domain of `aggregator`
    Parcel served{};  ///< that of `holder`, in a domain of this rank's
    int aggregator = 0;
    int holder = 0;
    bool is_local = false;
    bool starts_domain = false;
    bool ends_domain = false;
  };

  /// A tile in a domain.
  struct Part {
    const Tile& tile;
    const Slice& slice;
    std::int64_t element_size;
    Selection region;
    bool starts_in_domain;
  };

  // Planning

  void plan_held() {
    const Domains& domains = task_.domains;
    for (std::size_t index = 0; index < task_.slices.size(); ++index) {
      const Slice& slice = task_.slices[index];
      const StoredArray& array = task_.arrays[slice.array];
      Range bytes{std::numeric_limits<std::int64_t>::max(), 0};
      Tile::cover(slice, {0, array.elements}, [&](const Tile& tile) {
        const Range more = array.bytes_of(tile.in_file().span());
        bytes = {std::min(bytes.begin, more.begin), std::max(bytes.end, more.end)};
      });
      const std::int64_t end = divide_up(bytes.end, domains.length());
      for (std::int64_t domain = bytes.begin / domains.length(); domain < end; ++domain) {
        overlaps_.push_back({domain, index});
      }
    }
    std::ranges::sort(overlaps_, {}, [&](const Overlap& overlap) {
      const Slice& slice = task_.slices[overlap.slice];
      return std::tuple(overlap.domain, task_.arrays[slice.array].address, slice.range.begin);
    });
    for (std::size_t k = 0; k < overlaps_.size(); ++k) {
      const std::int64_t domain = overlaps_[k].domain;
      if (k > 0 && overlaps_[k - 1].domain == domain) continue;
      list_regions(domain);
      const int distance =
          (domains.rank_of(domain) + ranks_.size() - ranks_.rank()) % ranks_.size();
      Parcel parcel{.domain = domain,
                    .regions = std::ssize(held_regions_),
                    .turn = domains.round_of(domain) * ranks_.size() + distance};
      for (const Selection& region : held_regions_) parcel.bytes += region.size();
      if (parcel.bytes > 0) held_.push_back(parcel);
    }
  }

  /// Tells each aggregator of this rank's parcels for it.
  void announce(const std::vector<std::int64_t>& sent, const std::vector<std::int64_t>& received) {
    const int size = ranks_.size();
    ranks_.agree([&] {
      std::ranges::sort(held_, {}, [&](const Parcel& parcel) { return parcel.turn % size; });
      std::int64_t total = 0;
      for (const std::int64_t count : received) total += count;
      served_.resize(static_cast<std::size_t>(total));
    });
    Parcel* held = held_.data();
    Parcel* served = served_.data();
    for (int distance = 0; distance < size; ++distance) {
      const int to = (ranks_.rank() + distance) % size;
      const int from = (ranks_.rank() + size - distance) % size;
      if (distance == 0) {
        std::copy_n(held, sent[to], served);
      } else {
        ranks_.send_and_receive(message(to, held, sent[to]), message(from, served, received[from]),
                                Waiting::busy);
      }
      held += sent[to];
      served += received[from];
    }
    std::ranges::sort(held_, {}, &Parcel::turn);
    std::ranges::sort(served_, {}, &Parcel::turn);
  }

  /// Allocates every buffer that the turns need. Pages that stay unused cost nothing.
  void allocate() {
    const auto largest = [](const std::vector<Parcel>& parcels, std::int64_t Parcel::* field) {
      return parcels.empty() ? 0 : std::ranges::max(parcels, {}, field).*field;
    };
    const auto room = [](std::int64_t bytes) {
      return std::make_unique_for_overwrite<std::byte[]>(static_cast<std::size_t>(bytes));
    };
    held_bytes_ = room(largest(held_, &Parcel::bytes));
    spare_ = room(largest(held_, &Parcel::bytes));
    served_bytes_ = room(largest(served_, &Parcel::bytes));
    served_regions_.resize(static_cast<std::size_t>(largest(served_, &Parcel::regions)));
    if (!served_.empty()) domain_ = room(task_.domains.length() + 2 * domain_margin);
    if (saves_) sums_.resize(task_.arrays.size());
  }

  // This rank's elements

  void for_each_part(std::int64_t domain, const auto& visit) const {
    const Range bytes = task_.domains.bytes_of(domain);
    for (const Overlap& overlap :
         std::ranges::equal_range(overlaps_, domain, {}, &Overlap::domain)) {
      const Slice& slice = task_.slices[overlap.slice];
      const StoredArray& array = task_.arrays[slice.array];
      const auto visit_tile = [&](const Tile& tile, bool starts_in_domain) {
        Selection region = tile.in_file();
        region.first = array.address + region.first * array.element_size - bytes.begin;
        region.counts[region.axes - 1] *= array.element_size;
        for (std::size_t axis = 0; axis + 1 < region.axes; ++axis) {
          region.strides[axis] *= array.element_size;
        }
        visit(Part{tile, slice, array.element_size, region, starts_in_domain});
      };
      const Range inside = array.starting_in(bytes);
      // Two domains each write their bytes of an element that lies in both.
      if (saves_ && array.bytes_of(inside).begin > bytes.begin && inside.begin > 0) {
        Tile::cover(slice, {inside.begin - 1, inside.begin},
                    [&visit_tile](const Tile& tile) { visit_tile(tile, false); });
      }
      Tile::cover(slice, inside, [&visit_tile](const Tile& tile) { visit_tile(tile, true); });
    }
  }

  /// Fills `held_regions_` for this domain. Returns the address of the parcel's bytes if they can
  /// be sent without packing, or null. Only the first call for a domain may allocate.
  std::byte* list_regions(std::int64_t domain) {
    held_regions_.clear();
    std::byte* start = nullptr;
    std::int64_t done = 0;
    for_each_part(domain, [&](const Part& part) {
      std::byte* const address = part.tile.as_it_lies(part.element_size);
      if (done == 0) start = address;
      if (start != nullptr && address != start + done) start = nullptr;
      done += part.region.size();
      Selection* const last = held_regions_.empty() ? nullptr : &held_regions_.back();
      if (last != nullptr && last->span().end == part.region.first && last->is_range() &&
          part.region.is_range()) {
        *last = Selection::of({last->first, part.region.span().end});
      } else {
        held_regions_.push_back(part.region);
      }
    });
    return start;
  }

  /// Adds the part to its array's checksum. With `packs`, it first packs the part into `bytes`.
  void take(const Part& part, std::byte* bytes, bool packs) {
    if (packs) part.tile.pack(part.element_size, bytes, spare_.get());
    if (!part.starts_in_domain) return;
    part.slice.inspect(bytes, part.tile.in_file().size());
    part.tile.in_file().for_each_run([&](Range run, std::int64_t done) {
      sums_[part.slice.array] +=
          checksum(bytes + done * part.element_size, part.element_size, run.begin, run.size());
    });
  }

  void take_all(std::int64_t domain, std::byte* bytes, bool packs) {
    attempt([&] {
      for_each_part(domain, [&](const Part& part) {
        take(part, bytes, packs);
        bytes += part.region.size();
      });
    });
  }

  // The turns

  /// A rank that has failed goes on exchanging, so that none is left waiting.
  void attempt(const auto& work) try {
    if (!failure_) work();
  } catch (const std::exception&) {
    failure_ = std::current_exception();
  }

  void for_each_turn(const auto& visit) {
    constexpr std::int64_t never = std::numeric_limits<std::int64_t>::max();
    const int size = ranks_.size();
    for (std::size_t h = 0, s = 0; h < held_.size() || s < served_.size();) {
      const std::int64_t next_held = h < held_.size() ? held_[h].turn : never;
      const std::int64_t next_served = s < served_.size() ? served_[s].turn : never;
      const auto distance = static_cast<int>(std::min(next_held, next_served) % size);
      Turn turn{.aggregator = (ranks_.rank() + distance) % size,
                .holder = (ranks_.rank() + size - distance) % size,
                .is_local = distance == 0};
      if (next_held <= next_served) turn.held = held_[h++];
      if (next_served <= next_held) {
        turn.served = served_[s];
        turn.starts_domain = s == 0 || served_[s - 1].domain != turn.served.domain;
        ++s;
        turn.ends_domain = s == served_.size() || served_[s].domain != turn.served.domain;
      }
      visit(turn);
    }
    ranks_.agree([&] {
      if (failure_) std::rethrow_exception(failure_);
    });
  }

  [[nodiscard]] std::byte* domain() const {
    return domain_ ? domain_.get() + domain_margin : nullptr;
  }

  /// Returns where the held parcel's bytes are to lie, and whether that is the slices' own memory.
  std::pair<std::byte*, bool> prepare_held(const Turn& turn) {
    std::byte* const own = turn.held.bytes > 0 ? list_regions(turn.held.domain) : nullptr;
    return {own != nullptr ? own : held_bytes_.get(), own != nullptr};
  }

  /// Returns where the served parcel's bytes are to lie: in the domain, if they are one range.
  std::byte* exchange_regions(const Turn& turn) {
    ranks_.send_and_receive(message(turn.aggregator, held_regions_.data(), turn.held.regions),
                            message(turn.holder, served_regions_.data(), turn.served.regions),
                            saves_ ? Waiting::idle : Waiting::busy);
    const bool is_range = turn.served.regions == 1 && served_regions_[0].is_range();
    return is_range ? domain() + served_regions_[0].first : served_bytes_.get();
  }

  void copy_served(const Turn& turn, std::byte* bytes) {
    if (bytes != served_bytes_.get()) return;
    for (const Selection& region : std::span(served_regions_).first(turn.served.regions)) {
      copy_region(region, domain(), bytes, saves_);
      bytes += region.size();
    }
  }

  // Both return the domain's bytes.

  const std::byte* gather_locally(const Turn& turn) {
    const auto [bytes, is_own] = prepare_held(turn);
    if (is_own && turn.ends_domain && turn.held.regions == 1 && held_regions_[0].is_range()) {
      take_all(turn.held.domain, bytes, false);
      return bytes - held_regions_[0].first;
    }
    attempt([&] {
      for_each_part(turn.held.domain, [&](const Part& part) {
        if (part.region.is_range()) return take(part, domain() + part.region.first, true);
        take(part, held_bytes_.get(), true);
        copy_region(part.region, domain(), held_bytes_.get(), true);
      });
    });
    return domain();
  }

  const std::byte* gather_remotely(const Turn& turn) {
    const auto [held, is_own] = prepare_held(turn);
    if (turn.held.bytes > 0) take_all(turn.held.domain, held, !is_own);
    // The holder sleeps until the aggregator has written its previous domain and asks for more.
    std::byte asking{};
    std::byte asked{};
    ranks_.send_and_receive(message(turn.holder, &asking, turn.served.bytes > 0 ? 1 : 0),
                            message(turn.aggregator, &asked, turn.held.bytes > 0 ? 1 : 0),
                            Waiting::idle);
    std::byte* const served = exchange_regions(turn);
    ranks_.send_and_receive(message(turn.aggregator, held, turn.held.bytes),
                            message(turn.holder, served, turn.served.bytes), Waiting::busy);
    copy_served(turn, served);
    return domain();
  }

  void scatter_locally(const Turn& turn) {
    attempt([&] {
      for_each_part(turn.held.domain, [&](const Part& part) {
        const bool is_range = part.region.is_range();
        if (!is_range) copy_region(part.region, domain(), held_bytes_.get(), false);
        part.tile.unpack(part.element_size,
                         is_range ? domain() + part.region.first : held_bytes_.get(), spare_.get());
      });
    });
  }

  void scatter_remotely(const Turn& turn) {
    const auto [start, is_own] = prepare_held(turn);
    std::byte* held = start;
    std::byte* const served = exchange_regions(turn);
    copy_served(turn, served);
    ranks_.send_and_receive(message(turn.holder, served, turn.served.bytes),
                            message(turn.aggregator, held, turn.held.bytes), Waiting::busy);
    if (is_own || turn.held.bytes == 0) return;
    attempt([&] {
      for_each_part(turn.held.domain, [&](const Part& part) {
        part.tile.unpack(part.element_size, held, spare_.get());
        held += part.region.size();
      });
    });
  }

  const Aggregation& task_;
  const Channel& ranks_;
  bool saves_;
  std::vector<Overlap> overlaps_;  // by domain, and then by address
  std::vector<Parcel> held_;       // both by turn
  std::vector<Parcel> served_;
  std::vector<Selection> held_regions_;
  std::vector<Selection> served_regions_;
  std::unique_ptr<std::byte[]> held_bytes_;
  std::unique_ptr<std::byte[]> served_bytes_;
  std::unique_ptr<std::byte[]> spare_;
  std::unique_ptr<std::byte[]> domain_;
  std::vector<std::uint64_t> sums_;
  std::exception_ptr failure_;
};

}  // namespace

Range StoredArray::starting_in(Range range) const {
  const auto first_from = [&](std::int64_t byte) {
    return std::min(elements, divide_up(std::max<std::int64_t>(byte - address, 0), element_size));
  };
  return {first_from(range.begin), first_from(range.end)};
}

void share_arrays(const Channel& ranks, std::vector<StoredArray>& arrays) {
  const std::string bytes = ranks.from_root([&] {
    return std::string(reinterpret_cast<const char*>(arrays.data()),
                       std::span(arrays).size_bytes());
  });
  ranks.agree([&] {
    arrays.resize(bytes.size() / sizeof(StoredArray));
    std::ranges::copy(bytes, reinterpret_cast<char*>(arrays.data()));
  });
}

std::vector<std::uint64_t> Aggregation::gather(
    const std::function<void(std::int64_t, const std::byte*)>& write) const {
  return Mover(*this, true).gather(write);
}

void Aggregation::scatter(const std::function<void(std::int64_t, std::byte*)>& read) const {
  Mover(*this, false).scatter(read);
}

}  // namespace fusestep::detail::hdf5
