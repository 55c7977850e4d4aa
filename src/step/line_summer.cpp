// SPDX-License-Identifier: Apache-2.0
#include "step/line_summer.hpp"

#include "state/sharing.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace fusestep::detail {

LineSummer::LineSummer(const Device& device, const TensorList& list, const Batch& batch,
                       TableContents& contents)
    : slice_chunks_(std::min(batch.most_chunks,
                             device.is_host() ? 2 * band_chunks * device.concurrency() : 1024)) {
  const std::int64_t chunk_size = device.tuning().chunk_size;
  std::int64_t lines = 0;
  std::int64_t room = 0;
  std::int64_t partials = 0;
  for (std::int64_t member = batch.members.begin; member < batch.members.end; ++member) {
    const std::int32_t index = contents.members[member];
    const TensorEntry& tensor = list.tensors()[index];
    const TensorRecord& record = contents.tensors[index];
    MatrixRecord& matrix = contents.matrices[index];
    std::array<std::int64_t, max_rank> of_columns{};
    std::ranges::copy_n(tensor.layout_of(Extent::columns).strides().begin(), max_rank - 1,
                        of_columns.begin() + 1);
    matrix.in_rows = list.placement_of(device, tensor, {1});
    matrix.in_columns = list.placement_of(device, tensor, of_columns);
    matrix.first_line_sum = std::exchange(lines, lines + matrix.rows + matrix.columns);

    const Placement rows{matrix.in_rows.start + matrix.first_line_sum, matrix.in_rows.strides};
    const Placement columns{matrix.in_columns.start + matrix.first_line_sum + matrix.rows,
                            matrix.in_columns.strides};
    const bool is_row_major = tensor.is_row_major();
    const std::int64_t own_rows = tensor.layout.extents[0];
    const std::int64_t own_columns = own_rows == 0 ? 0 : tensor.layout.size() / own_rows;
    const LineTerms terms{.arithmetic = batch.arithmetic,
                          .elements = record.owned,
                          .band = band_chunks * chunk_size,
                          .run = is_row_major ? own_columns : own_rows,
                          .runs = is_row_major ? rows : columns,
                          .combs = is_row_major ? columns : rows};
    members_.push_back({record.chunks(), record.counts_in_norms, terms});
    const std::int64_t slice = std::min(record.owned.size(), slice_chunks_ * chunk_size);
    room = std::max(room, slice);
    partials = std::max(partials, divide_up(slice, terms.band) * std::min(terms.run, terms.band));
  }
  terms_ = device.allocate("FuseStep::Lines::terms", room * size_of(batch.arithmetic));
  partials_ = {device, "FuseStep::Lines::partials", static_cast<std::size_t>(partials)};
  sums_ = {device, "FuseStep::Lines::sums", static_cast<std::size_t>(divide_up(lines, 2))};
}

void LineSummer::sweep(const OptimizerState& state, const Tables& tables, const Batch& batch,
                       const PassKind& pass) const {
  const Device& device = state.device;
  device.zero(sums_.data(), static_cast<std::int64_t>(sums_.size() * sizeof(SumPair)));
  for (const Member& member : members_) {
    for (std::int64_t index = 0; index * slice_chunks_ < member.chunks.size(); ++index) {
      LineTerms terms = member.terms;
      terms.values = terms_.get();
      terms.elements = terms.elements.slice(index, slice_chunks_ * device.tuning().chunk_size);
      terms.partials = span_of<double>(partials_);
      Batch slice = batch;
      slice.chunks = member.chunks.slice(index, slice_chunks_);
      slice.workspace = {terms_.get(), terms.elements.size(), terms.elements.begin};
      pass.apply(device, tables, slice);
      if (member.counts) launch_sum_lines(device, terms, sums());
    }
  }
  add_over_ranks(state, span_of<SumPair>(sums_));
}

}  // namespace fusestep::detail
