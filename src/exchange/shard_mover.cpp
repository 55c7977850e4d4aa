// SPDX-License-Identifier: Apache-2.0
#include "exchange/shard_mover.hpp"

#include "formats/numbers.hpp"

#include <algorithm>

namespace fusestep::detail {
namespace {

std::int64_t rounds_of(const DividedArray& divided, std::int64_t length) {
  std::int64_t longest = 0;
  for (const Range& part : divided.parts) longest = std::max(longest, part.size());
  return divide_up(longest, length);
}

/// The address of `range`, if it is one run of memory as it stands; otherwise null.
void* in_place(const FlatArray& array, Range range) {
  auto segment = std::partition_point(array.segments.begin(), array.segments.end(),
                                      [&](const Segment& candidate) {
                                        return candidate.position + candidate.reach <= range.begin;
                                      });
  void* start = nullptr;
  for (std::int64_t at = range.begin; at < range.end; ++segment) {
    if (segment == array.segments.end() || segment->position > at || segment->data == nullptr ||
        segment->strides != nullptr) {
      return nullptr;
    }
    void* address = Numbers{segment->data, array.type}.from(at - segment->position).data;
    if (start == nullptr) start = address;
    if (address != Numbers{start, array.type}.from(at - range.begin).data) return nullptr;
    at = segment->position + segment->reach;
  }
  return start;
}

/// The positions of `range` in a sum that starts at `own.begin`.
SumTarget target_of(void* sum, DataType terms, Range own, Range range, bool adds) {
  return {.sum = Numbers{sum, arithmetic_type(terms)}.from(range.begin - own.begin).data,
          .range = range,
          .adds = adds ? 1 : 0};
}

/// In each round, a rank sends to the one `distance` ahead and receives from the one as far behind.
struct Hop {
  std::int64_t round;
  int distance;
  std::size_t to;
  std::size_t from;

  Hop(const Channel& ranks, std::int64_t index)
      : round(index / (ranks.size() - 1)),
        distance(static_cast<int>(index % (ranks.size() - 1)) + 1),
        to(static_cast<std::size_t>((ranks.rank() + distance) % ranks.size())),
        from(static_cast<std::size_t>((ranks.rank() + ranks.size() - distance) % ranks.size())) {}
};

}  // namespace

ShardMover::ShardMover(const Device& device, const Options& options)
    : options_(options), bucket_(device.tuning().bucket), capacity_(bucket_) {
  const auto ranks = static_cast<std::size_t>(options.ranks);
  if (options.uses_collectives) {
    // A buffer has a slot for each rank; all eight buffers together stay under 64 MiB.
    capacity_ = std::max<std::int64_t>(options.ranks, bucket_ * std::min(options.ranks, 3));
    parts_ = {device, "FuseStep::Exchange::parts", ranks};
    factors_ = {device, "FuseStep::Exchange::factors", ranks};
  }
  const std::int64_t bytes = options.ranks == 1 ? 0 : capacity_ * size_of(DataType::float64);
  for (Buffers& buffers : buffers_) {
    buffers.outgoing = device.allocate("FuseStep::Exchange::outgoing", bytes);
    buffers.incoming = device.allocate("FuseStep::Exchange::incoming", bytes);
    if (!options.stages_on_host) continue;
    buffers.staged_outgoing = Device::allocate_pinned("FuseStep::Exchange::staging_out", bytes);
    buffers.staged_incoming = Device::allocate_pinned("FuseStep::Exchange::staging_in", bytes);
  }
}

void ShardMover::cancel() {
  for (Buffers& buffers : buffers_) buffers.transfer.cancel();
}

DeviceSegments ShardMover::upload(const DividedArray& divided) {
  segments_.write(divided.device, 0, divided.array.segments);
  if (options_.uses_collectives) parts_.write(divided.device, 0, divided.parts);
  return {.segments = segments_.data(),
          .count = static_cast<std::int32_t>(divided.array.segments.size()),
          .type = static_cast<std::int32_t>(divided.array.type)};
}

const void* ShardMover::hand_over(const Device& device, Buffers& buffers, const void* data,
                                  std::int64_t bytes) const {
  if (options_.stages_on_host && bytes > 0) {
    device.download(buffers.staged_outgoing.get(), data, bytes);
    return buffers.staged_outgoing.get();
  }
  device.wait("FuseStep::Exchange::before_mpi");
  return data;
}

void* ShardMover::expect(Buffers& buffers, void* destination, std::int64_t bytes) const {
  buffers.destination = destination;
  buffers.incoming_bytes = bytes;
  return options_.stages_on_host ? buffers.staged_incoming.get() : destination;
}

void ShardMover::await(const DividedArray& divided, Buffers& buffers) const {
  while (!buffers.transfer.has_ended()) divided.pause();
  if (options_.stages_on_host) {
    divided.device.start_upload(buffers.destination, buffers.staged_incoming.get(),
                                buffers.incoming_bytes);
  }
}

template <class Start, class Finish>
void ShardMover::overlap(const DividedArray& divided, std::int64_t count, const Start& start,
                         const Finish& finish) {
  const auto buffers_for = [&](std::int64_t index) -> Buffers& { return buffers_[index % 2]; };
  if (count > 0) start(0, buffers_for(0));
  for (std::int64_t index = 0; index < count; ++index) {
    if (index + 1 < count) start(index + 1, buffers_for(index + 1));
    await(divided, buffers_for(index));
    finish(index, buffers_for(index));
  }
}

void ShardMover::start_hop(const DividedArray& divided, DeviceSegments segments, Buffers& buffers,
                           int distance, Range outgoing, Range incoming, void* destination) {
  const Hop hop(divided.ranks, distance - 1);
  const std::int64_t element = size_of(divided.array.type);
  const void* source = in_place(divided.array, outgoing);
  if (source == nullptr) {
    launch_pack(divided.device, segments, {.only = outgoing}, buffers.outgoing.get());
    source = buffers.outgoing.get();
  }
  source = hand_over(divided.device, buffers, source, outgoing.size() * element);
  void* landing = expect(buffers, destination, incoming.size() * element);
  if (!incoming.empty()) {
    buffers.transfer.receive(divided.ranks.handle(), landing, buffers.incoming_bytes,
                             static_cast<int>(hop.from));
  }
  if (!outgoing.empty()) {
    buffers.transfer.send(divided.ranks.handle(), source, outgoing.size() * element,
                          static_cast<int>(hop.to));
  }
}

void ShardMover::sum_parts(const DividedArray& divided, const Contribution& contribution,
                           void* sum) {
  if (divided.ranks.size() == 1) {
    const Range own = divided.own_part();
    launch_add_own(divided.device, upload(divided), contribution.factor,
                   target_of(sum, divided.array.type, own, own, contribution.onto_earlier_sum));
    return;
  }
  const std::vector<double> factors = contribution.factors
                                          ? divided.ranks.gather(contribution.factor)
                                          : std::vector(divided.parts.size(), contribution.factor);
  if (options_.uses_collectives) {
    sum_collectively(divided, factors, contribution, sum);
  } else {
    sum_pairwise(divided, factors, contribution.onto_earlier_sum, sum);
  }
}

void ShardMover::sum_pairwise(const DividedArray& divided, std::span<const double> factors,
                              bool adds, void* sum) {
  const DeviceSegments segments = upload(divided);
  const DataType type = divided.array.type;
  const Range own = divided.own_part();
  const auto start = [&](std::int64_t index, Buffers& buffers) {
    const Hop hop(divided.ranks, index);
    start_hop(divided, segments, buffers, hop.distance,
              divided.parts[hop.to].slice(hop.round, bucket_), own.slice(hop.round, bucket_),
              buffers.incoming.get());
  };
  const auto finish = [&](std::int64_t index, Buffers& buffers) {
    const Hop hop(divided.ranks, index);
    const Range bucket = own.slice(hop.round, bucket_);
    const Terms received{
        .data = buffers.incoming.get(), .type = segments.type, .factor = factors[hop.from]};
    if (hop.distance == 1) {
      launch_add_own(divided.device, segments, factors[divided.ranks.rank()],
                     target_of(sum, type, own, bucket, adds), received);
    } else {
      launch_add_terms(divided.device, received, target_of(sum, type, own, bucket, true));
    }
  };
  overlap(divided, rounds_of(divided, bucket_) * (divided.ranks.size() - 1), start, finish);
}

std::int64_t ShardMover::slot_of(const DividedArray& divided) const {
  const std::int64_t longest = std::max<std::int64_t>(1, rounds_of(divided, 1));
  return std::min({bucket_, capacity_ / divided.ranks.size(), longest});
}

void ShardMover::sum_collectively(const DividedArray& divided, std::span<const double> factors,
                                  const Contribution& contribution, void* sum) {
  const DeviceSegments segments = upload(divided);
  factors_.write(divided.device, 0, factors);
  const DataType type = divided.array.type;
  const int ranks = divided.ranks.size();
  const std::int64_t slot = slot_of(divided);
  const std::int64_t slot_bytes = slot * size_of(type);
  // MPI cannot sum 16-bit numbers in fp32, nor weigh each rank's terms: then it only moves them.
  const bool mpi_sums = !is_16_bit_float(type) && !contribution.factors;
  const int terms = mpi_sums ? 1 : ranks;

  const auto start = [&](std::int64_t round, Buffers& buffers) {
    launch_pack(divided.device, segments,
                {.parts = parts_.data(), .slots = ranks, .round = round, .slot_length = slot},
                buffers.outgoing.get());
    const void* source =
        hand_over(divided.device, buffers, buffers.outgoing.get(), ranks * slot_bytes);
    void* landing = expect(buffers, buffers.incoming.get(), terms * slot_bytes);
    if (mpi_sums) {
      buffers.transfer.reduce_scatter(divided.ranks.handle(), source, landing, slot, type);
    } else {
      buffers.transfer.all_to_all(divided.ranks.handle(), source, landing, slot_bytes);
    }
  };
  const auto finish = [&](std::int64_t round, Buffers& buffers) {
    const Range own = divided.own_part();
    launch_add_terms(
        divided.device,
        {.data = buffers.incoming.get(),
         .type = segments.type,
         .count = terms,
         .stride = slot,
         .factors = factors_.data()},
        target_of(sum, type, own, own.slice(round, slot), contribution.onto_earlier_sum));
  };
  overlap(divided, rounds_of(divided, slot), start, finish);
}

void ShardMover::share_parts(const DividedArray& divided) {
  if (divided.ranks.size() == 1) return;
  if (options_.uses_collectives) {
    share_collectively(divided);
  } else {
    share_pairwise(divided);
  }
}

void ShardMover::share_pairwise(const DividedArray& divided) {
  const DeviceSegments segments = upload(divided);
  const auto start = [&](std::int64_t index, Buffers& buffers) {
    const Hop hop(divided.ranks, index);
    const Range incoming = divided.parts[hop.from].slice(hop.round, bucket_);
    void* destination = in_place(divided.array, incoming);
    start_hop(divided, segments, buffers, hop.distance,
              divided.own_part().slice(hop.round, bucket_), incoming,
              destination == nullptr ? buffers.incoming.get() : destination);
  };
  const auto finish = [&](std::int64_t index, Buffers& buffers) {
    if (buffers.destination != buffers.incoming.get()) return;
    const Hop hop(divided.ranks, index);
    launch_unpack(divided.device, segments,
                  {.only = divided.parts[hop.from].slice(hop.round, bucket_)},
                  buffers.incoming.get());
  };
  overlap(divided, rounds_of(divided, bucket_) * (divided.ranks.size() - 1), start, finish);
}

void ShardMover::share_collectively(const DividedArray& divided) {
  const DeviceSegments segments = upload(divided);
  const int ranks = divided.ranks.size();
  const std::int64_t slot = slot_of(divided);
  const std::int64_t slot_bytes = slot * size_of(divided.array.type);
  const auto start = [&](std::int64_t round, Buffers& buffers) {
    launch_pack(divided.device, segments, {.only = divided.own_part().slice(round, slot)},
                buffers.outgoing.get());
    const void* source = hand_over(divided.device, buffers, buffers.outgoing.get(), slot_bytes);
    void* landing = expect(buffers, buffers.incoming.get(), ranks * slot_bytes);
    buffers.transfer.all_gather(divided.ranks.handle(), source, landing, slot_bytes);
  };
  const auto finish = [&](std::int64_t round, Buffers& buffers) {
    launch_unpack(divided.device, segments,
                  {.parts = parts_.data(), .slots = ranks, .round = round, .slot_length = slot},
                  buffers.incoming.get());
  };
  overlap(divided, rounds_of(divided, slot), start, finish);
}

void ShardMover::broadcast(const DividedArray& divided) {
  if (divided.ranks.size() == 1) return;
  const DeviceSegments segments = upload(divided);
  const bool is_root = divided.ranks.rank() == 0;
  const auto start = [&](std::int64_t round, Buffers& buffers) {
    const Range bucket = divided.parts[0].slice(round, bucket_);
    const std::int64_t bytes = bucket.size() * size_of(divided.array.type);
    if (is_root) launch_pack(divided.device, segments, {.only = bucket}, buffers.outgoing.get());
    const void* source =
        hand_over(divided.device, buffers, buffers.outgoing.get(), is_root ? bytes : 0);
    void* landing = expect(buffers, buffers.incoming.get(), is_root ? 0 : bytes);
    // Blocking, as Open MPI's non-blocking collectives do not take GPU memory.
    divided.ranks.broadcast(is_root ? const_cast<void*>(source) : landing, bytes, 0);
  };
  const auto finish = [&](std::int64_t round, Buffers& buffers) {
    if (is_root) return;
    launch_unpack(divided.device, segments, {.only = divided.parts[0].slice(round, bucket_)},
                  buffers.incoming.get());
  };
  overlap(divided, rounds_of(divided, bucket_), start, finish);
}

}  // namespace fusestep::detail
