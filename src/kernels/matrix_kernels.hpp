// SPDX-License-Identifier: Apache-2.0
#pragma once

#include "newton_schulz.hpp"
#include "rule_kernels.hpp"
#include "sum_tree.hpp"

// The update of a rule that orthogonalises, a batch of matrices at a time, through a workspace.

namespace fusestep::detail {

template <class Rule, class Real>
concept Orthogonalises =
    requires(const StepOf<Rule, Real> step, Real x, Real (&state)[state_room<Rule>]) {
      requires std::derived_from<Rule, Muon>;
      { step.direction(x, state) } -> std::same_as<Real>;
      { step.least_norm } -> std::convertible_to<double>;
      { step.rate(1.0, 1.0) } -> std::same_as<double>;
      { step.decay } -> std::convertible_to<Real>;
    };

/// Advances the momentum, and leaves the direction in the workspace and its squares in the
/// partials.
template <class Rule, class Real>
struct MatrixDirectionKernel : BatchKernel<Real> {
  static constexpr const char* label = "FuseStep::Muon::direction";
  Real* matrix;

  template <class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const ChunkWalk& chunk_walk,
                                              std::int64_t item) const {
    const std::int64_t index = this->first_chunk + item;
    const Chunk chunk = this->tables.chunks[index];
    if (!this->tables.progress[chunk.tensor].updates) return;
    const ChunkUpdate<Rule, Real> work(this->tables, chunk);
    const StepOf<Rule, Real> step = work.step;

    const auto pass = [&]<class Walk>(const Walk& walk, int offset, int n, auto* squares) {
      auto fetched = work.template fetch<Walk>(offset, n);
      StateStrips<Walk, Real, Rule> strips;
      alignas(64) Real scratch[2][Walk::strip];
      work.load_state(fetched, offset, n, strips);
      const Real* gradients = work.load_gradients(fetched, offset, n, scratch[0]);
      Real* directions = scratch[1];
      Walk::each(n, [&](int i) {
        Real state[state_room<Rule>];
        strips.get(i, state);
        directions[i] = step.direction(work.true_gradient(gradients[i]), state);
        strips.set(i, state);
      });
      work.store_state(walk, fetched, offset, n, strips);
      Walk::put(matrix + chunk.begin + offset, n, directions);
      squares->add(directions, n);
    };
    // The workspace need not be among the streams: its chunks are as well aligned as its start.
    chunk_walk.template sum_strips<1>(chunk.count, work.streams(),
                                      this->tables.partials + 2 * index + 1, pass);
  }
};

struct MatrixNormKernel {
  static constexpr const char* label = "FuseStep::Muon::norm";
  Tables tables;
  SumTree tree;
  std::int64_t tensor;

  template <class Walk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const Walk& walk, std::int64_t /*only*/) const {
    tree.add_up(walk, tables, tables.tensors[tensor].chunks(), [&](const SquareSums& squares) {
      tables.progress[tensor].update_norm = Kokkos::sqrt(squares.second.value());
    });
  }
};

/// Brings the singular values to at most 1, where the iteration converges.
template <class Rule, class Real>
struct NormaliseKernel {
  static constexpr const char* label = "FuseStep::Muon::normalise";
  const StepOf<Rule, Real>* step;
  const Progress* progress;
  Real* matrix;

  KOKKOS_FUNCTION void operator()(std::int64_t i) const {
    const double norm = Kokkos::fmax(progress->update_norm, step->least_norm);
    matrix[i] = progress->updates ? Real(matrix[i] / norm - nan_unless_finite(norm)) : Real(0);
  }
};

template <class Rule, class Real>
struct MatrixUpdateKernel : BatchKernel<Real> {
  static constexpr const char* label = "FuseStep::Muon::update";
  const Real* matrix;
  double rows;
  double columns;

  template <class ChunkWalk>
  KOKKOS_FORCEINLINE_FUNCTION void operator()(const ChunkWalk& chunk_walk,
                                              std::int64_t item) const {
    const Chunk chunk = this->tables.chunks[this->first_chunk + item];
    if (!this->tables.progress[chunk.tensor].updates) return;
    const ChunkUpdate<Rule, Real> work(this->tables, chunk);
    const auto rate = Real(work.step.rate(rows, columns));
    const Real decay = work.step.decay;

    const Streams<3> streams{
        {work.stored_stream(), work.weights.master_stream(), {matrix + chunk.begin, sizeof(Real)}}};
    chunk_walk.strips(chunk.count, streams, [&]<class Walk>(const Walk&, int offset, int n) {
      alignas(64) Real scratch[Walk::strip];
      const auto directions = Walk::read(matrix + chunk.begin + offset, n);
      const auto fetched = work.weights.template fetch<Walk, Real>(offset, n);
      Real* weights = work.load_weights(fetched, offset, n, scratch);
      Walk::each(
          n, [&](int i) { weights[i] -= rate * directions[i] + decay * finite_part(weights[i]); });
      work.template store_weights<Walk>(offset, n, weights);
    });
    update_average<Real>(chunk_walk, this->tables, this->first_chunk + item);
  }
};

/// Leaves the matrix's direction, normalised, in `slot`.
template <class Rule, class Real>
void find_matrix_direction(const Device& device, const Tables& tables, const Matrix& matrix,
                           Real* slot) {
  launch_with_state<Rule>(device, matrix.chunks.size(), matrix.has_coded_moments,
                          MatrixDirectionKernel<Rule, Real>{{tables, matrix.chunks.begin}, slot},
                          nullptr);
  launch_walk(device, 1,
              MatrixNormKernel{tables, build_sum_tree(device, tables, Sums::of_rule, matrix.chunks),
                               matrix.tensor});
  launch_each(device, matrix.shape.size(),
              NormaliseKernel<Rule, Real>{tables.step_of<StepOf<Rule, Real>>(matrix.tensor),
                                          tables.progress + matrix.tensor, slot});
}

template <class Rule, class Real>
void update_batch(const Device& device, const Tables& tables, std::span<const Matrix> matrices,
                  std::int64_t iterations, Real* workspace, const RuleKind::AroundUpdate& around) {
  const MatrixShape& shape = matrices.front().shape;
  for (Real* slot = workspace; const Matrix& matrix : matrices) {
    find_matrix_direction<Rule>(device, tables, matrix, slot);
    slot += shape.matrix_room();
  }
  const auto* settings =
      reinterpret_cast<const Muon*>(&tables.groups[matrices.front().group].settings);
  const Real* result =
      orthogonalise(device, shape, std::ssize(matrices), workspace, settings, iterations);
  constexpr int strip = gpu_access_bytes / sizeof(Real);
  for (const Matrix& matrix : matrices) {
    const MatrixUpdateKernel<Rule, Real> kernel{{tables, matrix.chunks.begin},
                                                result,
                                                static_cast<double>(shape.rows),
                                                static_cast<double>(shape.columns)};
    around(matrix,
           [&] { launch_for_streams<strip, strip, 2, 2>(device, matrix.chunks.size(), kernel); });
    result += shape.matrix_room();
  }
}

// Not named Rule, because nvcc would then drop the qualifier of fusestep::Rule.
template <class Settings>
void launch_matrix_updates(const Device& device, const Tables& tables,
                           std::span<const Matrix> matrices, const fusestep::Rule& rule,
                           void* workspace, const RuleKind::AroundUpdate& around) {
  with_arithmetic(matrices.front().arithmetic, [&](auto real) {
    update_batch<Settings>(device, tables, matrices, rule.as<Muon>().ns_steps,
                           static_cast<decltype(real)*>(workspace), around);
  });
}

template <class Rule>
const RuleKind* matrix_kind() {
  static_assert(is_well_declared<Rule>() && Orthogonalises<Rule, float> &&
                Orthogonalises<Rule, double>);
  static const RuleKind kind = kind_with<Rule>(nullptr, nullptr, &launch_matrix_updates<Rule>);
  return &kind;
}

}  // namespace fusestep::detail
