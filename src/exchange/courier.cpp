// SPDX-License-Identifier: Apache-2.0
#include "exchange/courier.hpp"

#include "storage/numbers.hpp"

#include <algorithm>

namespace fusestep::detail {
namespace {

std::int64_t rounds_of(const Shipment& shipment, std::int64_t length) {
  std::int64_t longest = 0;
  for (const Range& part : shipment.parts) longest = std::max(longest, part.size());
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
    if (segment == array.segments.end() || segment->position > at || segment->data == nullptr) {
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

  Hop(const Communicator& ranks, std::int64_t index)
      : round(index / (ranks.size() - 1)),
        distance(static_cast<int>(index % (ranks.size() - 1)) + 1),
        to(static_cast<std::size_t>((ranks.rank() + distance) % ranks.size())),
        from(static_cast<std::size_t>((ranks.rank() + ranks.size() - distance) % ranks.size())) {}
};

}  // namespace

Courier::Courier(const Device& device, const Options& options)
    : options_(options), bucket_(device.tuning().bucket), capacity_(bucket_) {
  const auto ranks = static_cast<std::size_t>(options.ranks);
  if (options.uses_collectives) {
    // A buffer has a slot for each rank; all eight buffers together stay under 64 MiB.
    capacity_ = std::max<std::int64_t>(options.ranks, bucket_ * std::min(options.ranks, 3));
    parts_ = {device, "FuseStep::Exchange::parts", ranks};
    factors_ = {device, "FuseStep::Exchange::factors", ranks};
  }
  const std::int64_t bytes = options.ranks == 1 ? 0 : capacity_ * size_of(DataType::float64);
  for (Lane& lane : lanes_) {
    lane.outgoing = device.allocate("FuseStep::Exchange::outgoing", bytes);
    lane.incoming = device.allocate("FuseStep::Exchange::incoming", bytes);
    if (!options.stages_on_host) continue;
    lane.staged_outgoing = Device::allocate_pinned("FuseStep::Exchange::staging_out", bytes);
    lane.staged_incoming = Device::allocate_pinned("FuseStep::Exchange::staging_in", bytes);
  }
}

void Courier::reserve(const Device& device, std::size_t segments) {
  if (segments > segments_.size()) segments_ = {device, "FuseStep::Exchange::segments", segments};
}

DeviceSegments Courier::upload(const Shipment& shipment) {
  segments_.write(shipment.device, 0, shipment.array.segments);
  if (options_.uses_collectives) parts_.write(shipment.device, 0, shipment.parts);
  return {.segments = segments_.data(),
          .count = static_cast<std::int32_t>(shipment.array.segments.size()),
          .type = static_cast<std::int32_t>(shipment.array.type)};
}

const void* Courier::hand_over(const Device& device, Lane& lane, const void* data,
                               std::int64_t bytes) const {
  if (options_.stages_on_host && bytes > 0) {
    device.download(lane.staged_outgoing.get(), data, bytes);
    return lane.staged_outgoing.get();
  }
  device.wait("FuseStep::Exchange::before_mpi");
  return data;
}

void* Courier::expect(Lane& lane, void* destination, std::int64_t bytes) const {
  lane.destination = destination;
  lane.incoming_bytes = bytes;
  return options_.stages_on_host ? lane.staged_incoming.get() : destination;
}

void Courier::await(const Device& device, Lane& lane) const {
  std::array<MPI_Status, 2> statuses{};
  check_mpi(MPI_Waitall(2, lane.requests.data(), statuses.data()), "MPI_Waitall");
  if (options_.stages_on_host) {
    device.start_upload(lane.destination, lane.staged_incoming.get(), lane.incoming_bytes);
  }
}

template <class Start, class Finish>
void Courier::overlap(const Device& device, std::int64_t count, const Start& start,
                      const Finish& finish) {
  const auto lane = [&](std::int64_t index) -> Lane& { return lanes_[index % 2]; };
  if (count > 0) start(0, lane(0));
  for (std::int64_t index = 0; index < count; ++index) {
    if (index + 1 < count) start(index + 1, lane(index + 1));
    await(device, lane(index));
    finish(index, lane(index));
  }
}

void Courier::start_hop(const Shipment& shipment, DeviceSegments segments, Lane& lane, int distance,
                        Range outgoing, Range incoming, void* destination) {
  const Hop hop(shipment.ranks, distance - 1);
  const std::int64_t element = size_of(shipment.array.type);
  const void* source = in_place(shipment.array, outgoing);
  if (source == nullptr) {
    launch_pack(shipment.device, segments, {.only = outgoing}, lane.outgoing.get());
    source = lane.outgoing.get();
  }
  source = hand_over(shipment.device, lane, source, outgoing.size() * element);
  void* landing = expect(lane, destination, incoming.size() * element);
  if (!incoming.empty()) {
    check_mpi(
        MPI_Irecv(landing, static_cast<int>(lane.incoming_bytes), MPI_BYTE,
                  static_cast<int>(hop.from), 0, shipment.ranks.handle(), &lane.requests.front()),
        "MPI_Irecv");
  }
  if (!outgoing.empty()) {
    check_mpi(
        MPI_Isend(source, static_cast<int>(outgoing.size() * element), MPI_BYTE,
                  static_cast<int>(hop.to), 0, shipment.ranks.handle(), &lane.requests.back()),
        "MPI_Isend");
  }
}

void Courier::sum_parts(const Shipment& shipment, const Contribution& contribution, void* sum) {
  if (shipment.ranks.size() == 1) {
    const Range own = shipment.own_part();
    launch_add_own(shipment.device, upload(shipment), contribution.factor,
                   target_of(sum, shipment.array.type, own, own, contribution.onto_earlier_sum));
    return;
  }
  std::vector<double> factors(shipment.parts.size(), contribution.factor);
  if (contribution.factors_differ) {
    check_mpi(MPI_Allgather(&contribution.factor, 1, MPI_DOUBLE, factors.data(), 1, MPI_DOUBLE,
                            shipment.ranks.handle()),
              "MPI_Allgather");
  }
  if (options_.uses_collectives) {
    sum_collectively(shipment, factors, contribution, sum);
  } else {
    sum_pairwise(shipment, factors, contribution.onto_earlier_sum, sum);
  }
}

void Courier::sum_pairwise(const Shipment& shipment, std::span<const double> factors, bool adds,
                           void* sum) {
  const DeviceSegments segments = upload(shipment);
  const DataType type = shipment.array.type;
  const Range own = shipment.own_part();
  const auto start = [&](std::int64_t index, Lane& lane) {
    const Hop hop(shipment.ranks, index);
    start_hop(shipment, segments, lane, hop.distance,
              shipment.parts[hop.to].slice(hop.round, bucket_), own.slice(hop.round, bucket_),
              lane.incoming.get());
  };
  const auto finish = [&](std::int64_t index, Lane& lane) {
    const Hop hop(shipment.ranks, index);
    const Range bucket = own.slice(hop.round, bucket_);
    const Terms received{
        .data = lane.incoming.get(), .type = segments.type, .factor = factors[hop.from]};
    if (hop.distance == 1) {
      launch_add_own(shipment.device, segments, factors[shipment.ranks.rank()],
                     target_of(sum, type, own, bucket, adds), received);
    } else {
      launch_add_terms(shipment.device, received, target_of(sum, type, own, bucket, true));
    }
  };
  overlap(shipment.device, rounds_of(shipment, bucket_) * (shipment.ranks.size() - 1), start,
          finish);
}

std::int64_t Courier::slot_of(const Shipment& shipment) const {
  const std::int64_t longest = std::max<std::int64_t>(1, rounds_of(shipment, 1));
  return std::min({bucket_, capacity_ / shipment.ranks.size(), longest});
}

void Courier::sum_collectively(const Shipment& shipment, std::span<const double> factors,
                               const Contribution& contribution, void* sum) {
  const DeviceSegments segments = upload(shipment);
  factors_.write(shipment.device, 0, factors);
  const DataType type = shipment.array.type;
  const int ranks = shipment.ranks.size();
  const std::int64_t slot = slot_of(shipment);
  const std::int64_t slot_bytes = slot * size_of(type);
  // MPI cannot sum 16-bit numbers in fp32, nor weigh each rank's terms: then it only moves them.
  const bool mpi_sums = !is_16_bit_float(type) && !contribution.factors_differ;
  const int terms = mpi_sums ? 1 : ranks;

  const auto start = [&](std::int64_t round, Lane& lane) {
    launch_pack(shipment.device, segments,
                {.parts = parts_.data(), .slots = ranks, .round = round, .slot_length = slot},
                lane.outgoing.get());
    const void* source = hand_over(shipment.device, lane, lane.outgoing.get(), ranks * slot_bytes);
    void* landing = expect(lane, lane.incoming.get(), terms * slot_bytes);
    if (mpi_sums) {
      check_mpi(MPI_Ireduce_scatter_block(source, landing, static_cast<int>(slot),
                                          type == DataType::float64 ? MPI_DOUBLE : MPI_FLOAT,
                                          MPI_SUM, shipment.ranks.handle(), lane.requests.data()),
                "MPI_Ireduce_scatter_block");
    } else {
      const auto count = static_cast<int>(slot_bytes);
      check_mpi(MPI_Ialltoall(source, count, MPI_BYTE, landing, count, MPI_BYTE,
                              shipment.ranks.handle(), lane.requests.data()),
                "MPI_Ialltoall");
    }
  };
  const auto finish = [&](std::int64_t round, Lane& lane) {
    const Range own = shipment.own_part();
    launch_add_terms(
        shipment.device,
        {.data = lane.incoming.get(),
         .type = segments.type,
         .count = terms,
         .stride = slot,
         .factors = factors_.data()},
        target_of(sum, type, own, own.slice(round, slot), contribution.onto_earlier_sum));
  };
  overlap(shipment.device, rounds_of(shipment, slot), start, finish);
}

void Courier::share_parts(const Shipment& shipment) {
  if (shipment.ranks.size() == 1) return;
  if (options_.uses_collectives) {
    share_collectively(shipment);
  } else {
    share_pairwise(shipment);
  }
}

void Courier::share_pairwise(const Shipment& shipment) {
  const DeviceSegments segments = upload(shipment);
  const auto start = [&](std::int64_t index, Lane& lane) {
    const Hop hop(shipment.ranks, index);
    const Range incoming = shipment.parts[hop.from].slice(hop.round, bucket_);
    void* destination = in_place(shipment.array, incoming);
    start_hop(shipment, segments, lane, hop.distance, shipment.own_part().slice(hop.round, bucket_),
              incoming, destination == nullptr ? lane.incoming.get() : destination);
  };
  const auto finish = [&](std::int64_t index, Lane& lane) {
    if (lane.destination != lane.incoming.get()) return;
    const Hop hop(shipment.ranks, index);
    launch_unpack(shipment.device, segments,
                  {.only = shipment.parts[hop.from].slice(hop.round, bucket_)},
                  lane.incoming.get());
  };
  overlap(shipment.device, rounds_of(shipment, bucket_) * (shipment.ranks.size() - 1), start,
          finish);
}

void Courier::share_collectively(const Shipment& shipment) {
  const DeviceSegments segments = upload(shipment);
  const int ranks = shipment.ranks.size();
  const std::int64_t slot = slot_of(shipment);
  const std::int64_t slot_bytes = slot * size_of(shipment.array.type);
  const auto start = [&](std::int64_t round, Lane& lane) {
    launch_pack(shipment.device, segments, {.only = shipment.own_part().slice(round, slot)},
                lane.outgoing.get());
    const void* source = hand_over(shipment.device, lane, lane.outgoing.get(), slot_bytes);
    void* landing = expect(lane, lane.incoming.get(), ranks * slot_bytes);
    const auto count = static_cast<int>(slot_bytes);
    check_mpi(MPI_Iallgather(source, count, MPI_BYTE, landing, count, MPI_BYTE,
                             shipment.ranks.handle(), lane.requests.data()),
              "MPI_Iallgather");
  };
  const auto finish = [&](std::int64_t round, Lane& lane) {
    launch_unpack(shipment.device, segments,
                  {.parts = parts_.data(), .slots = ranks, .round = round, .slot_length = slot},
                  lane.incoming.get());
  };
  overlap(shipment.device, rounds_of(shipment, slot), start, finish);
}

void Courier::broadcast(const Shipment& shipment) {
  if (shipment.ranks.size() == 1) return;
  const DeviceSegments segments = upload(shipment);
  const bool is_root = shipment.ranks.rank() == 0;
  const auto start = [&](std::int64_t round, Lane& lane) {
    const Range bucket = shipment.parts[0].slice(round, bucket_);
    const std::int64_t bytes = bucket.size() * size_of(shipment.array.type);
    if (is_root) launch_pack(shipment.device, segments, {.only = bucket}, lane.outgoing.get());
    const void* source = hand_over(shipment.device, lane, lane.outgoing.get(), is_root ? bytes : 0);
    void* landing = expect(lane, lane.incoming.get(), is_root ? 0 : bytes);
    // Blocking, as Open MPI's non-blocking collectives do not take GPU memory.
    check_mpi(MPI_Bcast(is_root ? const_cast<void*>(source) : landing, static_cast<int>(bytes),
                        MPI_BYTE, 0, shipment.ranks.handle()),
              "MPI_Bcast");
  };
  const auto finish = [&](std::int64_t round, Lane& lane) {
    if (is_root) return;
    launch_unpack(shipment.device, segments, {.only = shipment.parts[0].slice(round, bucket_)},
                  lane.incoming.get());
  };
  overlap(shipment.device, rounds_of(shipment, bucket_), start, finish);
}

}  // namespace fusestep::detail
