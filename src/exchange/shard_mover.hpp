// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "comm/mpi_channel.hpp"
#include "comm/mpi_transfer.hpp"
#include "device/device.hpp"
#include "exchange/packing_kernels.hpp"
#include "exchange/pipeline.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace fusestep::detail {

/// Arrays of one type in device memory, by rising position, none empty.
struct FlatArray {
  DataType type;
  std::vector<Segment> segments;
};

/// An array that ranks hold alike, and the part of it that belongs to each.
struct DividedArray {
  const Device& device;
  const std::function<void()>& pause;  ///< is called while a transfer is awaited
  const MpiChannel& ranks;
  const FlatArray& array;
  std::vector<Range> parts;

  [[nodiscard]] Range own_part() const { return parts[static_cast<std::size_t>(ranks.rank())]; }
};

/// Moves FlatArrays between ranks a slice at a time, through buffers of a fixed size. Two slices
/// are under way at once: one travels while the other is packed, summed or unpacked.
class ShardMover {
 public:
  struct Options {
    int ranks;
    bool uses_collectives;
    bool stages_on_host;
  };

  ShardMover(const Device& device, const Options& options);

  /// Gives the mover device memory for the segment tables of the arrays that it moves next.
  void use(const DeviceArray<Segment>& segments) { segments_ = segments; }

  /// Sums each rank's part over all ranks, into `sum`, which starts at its own part's start.
  void sum_parts(const DividedArray& divided, const Contribution& contribution, void* sum);
  /// Gives every rank the parts of the others.
  void share_parts(const DividedArray& divided);
  /// Gives every rank rank 0's part.
  void broadcast(const DividedArray& divided);
  void cancel();

 private:
  /// The buffers of one slice under way.
  struct Buffers {
    Buffer outgoing{};
    Buffer incoming{};
    Buffer staged_outgoing{};
    Buffer staged_incoming{};
    Transfer transfer{};
    void* destination = nullptr;  // on the device, of what is being received
    std::int64_t incoming_bytes = 0;
  };

  DeviceSegments upload(const DividedArray& divided);
  /// The elements that each rank has in one collective call.
  [[nodiscard]] std::int64_t slot_of(const DividedArray& divided) const;
  /// Waits for the kernels that write these bytes on the device, and returns the address that MPI
  /// is to send: the bytes themselves, or a copy on the host.
  const void* hand_over(const Device& device, Buffers& buffers, const void* data,
                        std::int64_t bytes) const;
  /// Where MPI is to receive bytes that belong at `destination` on the device.
  void* expect(Buffers& buffers, void* destination, std::int64_t bytes) const;
  void await(const DividedArray& divided, Buffers& buffers) const;

  /// Runs `start(index, buffers)` one index ahead of `finish(index, buffers)`.
  template <class Start, class Finish>
  void overlap(const DividedArray& divided, std::int64_t count, const Start& start,
               const Finish& finish);

  /// Starts sending `outgoing` to one rank and receiving `incoming` from another.
  void start_hop(const DividedArray& divided, DeviceSegments segments, Buffers& buffers,
                 int distance, Range outgoing, Range incoming, void* destination);

  void sum_pairwise(const DividedArray& divided, std::span<const double> factors, bool adds,
                    void* sum);
  void sum_collectively(const DividedArray& divided, std::span<const double> factors,
                        const Contribution& contribution, void* sum);
  void share_pairwise(const DividedArray& divided);
  void share_collectively(const DividedArray& divided);

  Options options_{};
  std::int64_t bucket_ = 0;    // elements in a message
  std::int64_t capacity_ = 0;  // elements in a buffer
  std::array<Buffers, 2> buffers_;
  DeviceArray<Segment> segments_;
  DeviceArray<Range> parts_;
  DeviceArray<double> factors_;
};

}  // namespace fusestep::detail
