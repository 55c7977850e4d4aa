// SPDX-License-Identifier: Apache-2.0
// The self-scaled Broyden update of a dense inverse Hessian H, with z = H y and v = s/y.s - z/y.z:
//
//   H = (H - z z'/y.z + phi y.z v v') / tau + s s'/y.s
//
// An update waits until the next iteration, whose one sweep applies it and forms H y and H g.

#include "backend/runtime.hpp"
#include "linalg/symmetric_tiles.hpp"
#include "search/inverse_hessian.hpp"
#include "search/whole_vectors.hpp"

#include <fusestep/error.hpp>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace fusestep::detail {
namespace {

using Vector = std::span<double>;

double dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

struct Scaling {
  double tau = 1;
  double phi = 1;
};

/// h is y.Hy / y.s, and b is s.Bs / y.s for the Hessian B. Where rounding defeats the formulas, it
/// gives the update of BFGS.
Scaling scaling_for(double h, double b, double weights) {
  const double a = b * h - 1;
  const double k = std::min(1.0, 1 / b);
  if (!(b > 0)) return {};
  if (!(a > 1e-12) || weights < 2) return {.tau = k};
  const double r = std::min(1.0, h * (1 - std::sqrt(a / (1 + a))));
  const double theta = std::max((r - 1) / a, std::min(1 / r, (1 - b) / b));
  const double sigma = 1 + a * theta;
  const double w = std::pow(std::abs(sigma), 1 / (1 - weights));
  const Scaling found{theta <= 0 ? std::min(k * w, sigma) : k * std::min(w, 1 / theta),
                      (1 - theta) / sigma};
  return found.tau > 0 && std::isfinite(found.phi) ? found : Scaling{};
}

class DenseMatrix final : public InverseHessian {
 public:
  DenseMatrix(const OptimizerState& state, const TensorList& list,
              std::span<const TensorRecord> records)
      : weights_(count_weights(list)),
        layout_(TileLayout::of(weights_)),
        panels_(layout_.share_of(state.channel().rank(), state.channel().size())),
        matrix_(state.device, layout_, panels_),
        whole_(list, records),
        vectors_(static_cast<std::size_t>(vector_count * layout_.rows())) {}

  [[nodiscard]] std::vector<Pair> pairs(const SearchNumbers& /*numbers*/) const override {
    return {};
  }
  [[nodiscard]] std::int64_t spare_slot(const SearchNumbers& /*numbers*/) const override {
    return 0;
  }

  double update(const OptimizerState& state, SearchNumbers& numbers,
                const Evaluation& /*evaluation*/, bool keeps_pair) override {
    if (numbers.pairs == 0 && !keeps_pair) return 0;
    gather(state, numbers.accepted_slot);
    const Vector y = vector(change), g = vector(gradient), s = vector(step);
    std::vector<double> z(y.begin(), y.end());
    std::vector<double> direction(g.begin(), g.end());  // H g, until its sign is changed
    const double y_s = dot(y, s);
    keeps_pair = keeps_pair && y_s > 0;
    const bool starts = numbers.pairs == 0;
    double s_b_s = 0;
    if (starts) {
      if (!keeps_pair) return 0;
      numbers.scale = y_s / dot(y, y);
      for (std::vector<double>* each : {&z, &direction}) {
        for (double& element : *each) element *= numbers.scale;
      }
      s_b_s = dot(s, s) / numbers.scale;
    } else {
      multiply(state, z, direction);
      s_b_s = numbers.line.length * (y_s - dot(s, g));
    }

    update_ = {starts ? 0.0 : 1.0, starts ? numbers.scale : 0.0};
    if (keeps_pair && dot(y, z) > 0) add_pair(z, s_b_s, direction);
    const double descent = dot(direction, g);
    numbers.pairs = descent > 0 && std::isfinite(descent) ? 1 : 0;
    if (numbers.pairs == 0) return 0;
    for (double& element : direction) element = -element;
    whole_.write(state, SearchArrays::steps, direction_slot, direction.data());
    return descent;
  }

  [[nodiscard]] Direction direction(const SearchNumbers& numbers) const override {
    if (numbers.pairs == 0) return {.of_gradient = -numbers.scale};
    return {.pairs = {{.slot = direction_slot, .of_step = 1}}};
  }

  [[nodiscard]] std::vector<SearchArray> arrays() override {
    const std::int64_t side = layout_.side;
    return {
        {"update_numbers", {std::ssize(update_)}, update_.data(), {0, std::ssize(update_)}},
        {"update_vectors", {terms, layout_.rows()}, vectors_.data(), {0, terms * layout_.rows()}},
        {"inverse_hessian",
         {TileLayout::tiles_before(layout_.panels), side, side},
         matrix_.elements().data(),
         layout_.elements_of(panels_),
         true}};
  }

 private:
  static constexpr std::int64_t direction_slot = 1;
  static constexpr int terms = SymmetricTiles::Update::terms;
  enum : std::uint8_t { change = terms, gradient, step, vector_count };

  Vector vector(int k) { return Vector(vectors_).subspan(k * layout_.rows(), layout_.rows()); }

  void gather(const OptimizerState& state, std::int64_t gradient_slot) {
    const Vector all = Vector(vectors_).subspan(change * layout_.rows());
    std::ranges::fill(all, 0);
    whole_.read(state, SearchArrays::changes, 0, vector(change).data());
    whole_.read(state, SearchArrays::gradients, gradient_slot, vector(gradient).data());
    whole_.read(state, SearchArrays::steps, 0, vector(step).data());
    state.channel().merge_bits({reinterpret_cast<std::uint8_t*>(all.data()), all.size_bytes()});
  }

  void multiply(const OptimizerState& state, Vector h_y, Vector h_g) {
    std::vector<SumPair> products = matrix_.update_and_multiply(
        state.device, {update_[0], update_[1], {update_[2], update_[3], update_[4]}},
        Vector(vectors_).first(SymmetricTiles::vectors * layout_.rows()));
    state.channel().add(products);
    for (std::size_t k = 0; k < products.size(); ++k) {
      h_y[k] = products[k].first.value();
      h_g[k] = products[k].second.value();
    }
  }

  /// Leaves the update for the next sweep, and applies it to `h_g` now.
  void add_pair(Vector z, double s_b_s, Vector h_g) {
    const Vector y = vector(change), s = vector(step);
    const double y_s = dot(y, s), y_z = dot(y, z);
    const auto [tau, phi] = scaling_for(y_z / y_s, s_b_s / y_s, static_cast<double>(weights_));
    std::vector<double> v(s.size());
    for (std::size_t k = 0; k < v.size(); ++k) v[k] = s[k] / y_s - z[k] / y_z;
    update_[0] /= tau;
    update_[1] /= tau;
    for (double& element : h_g) element /= tau;

    const std::array<Vector, terms> sources{z, v, s};
    const std::array factors{-1 / (y_z * tau), phi * y_z / tau, 1 / y_s};
    for (int term = 0; term < terms; ++term) {
      const Vector e = vector(term);
      const double root = std::sqrt(std::abs(factors.at(term)));
      std::ranges::transform(sources.at(term), e.begin(), [=](double x) { return root * x; });
      update_.at(2 + term) = std::copysign(1.0, factors.at(term));
      const double along = update_.at(2 + term) * dot(e, vector(gradient));
      for (std::size_t k = 0; k < e.size(); ++k) h_g[k] += along * e[k];
    }
  }

  std::int64_t weights_;
  TileLayout layout_;
  Range panels_;
  SymmetricTiles matrix_;
  WholeVectors whole_;
  std::array<double, 2 + terms> update_{};  // the numbers of a SymmetricTiles::Update
  std::vector<double> vectors_;
};

std::string gibibytes(double bytes) {
  return to_text(std::ceil(bytes / 0x1p30 * 10) / 10) + " GiB";
}

}  // namespace

void check_matrix_fits(const OptimizerState& state, const TensorList& list) {
  const Channel& channel = state.channel();
  const std::vector<int> nodes = channel.nodes();
  const Device& device = state.device;
  const auto weights = static_cast<double>(count_weights(list));
  // A rank has at most one panel more than its share, and a 64th more for sums.
  const double own =
      std::min(4 * weights * weights, 4 * weights * weights / channel.size() + 8 * 256 * weights) *
      65 / 64;
  channel.agree([&] {
    const auto sharing = device.is_host() ? std::ranges::count(nodes, nodes[channel.rank()]) : 1;
    const double needed = own * static_cast<double>(sharing);
    const auto room = static_cast<double>(
        device.is_host()
            ? sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)
            : backend::free_memory(std::get<backend::Space>(device.execution().impl_instance())));
    if (needed <= room) return;
    throw Error("Broyden's matrix for " + to_text(count_weights(list)) + " weights needs " +
                gibibytes(needed) + (device.is_host() ? " on this machine" : " on this GPU") +
                ", which has " + gibibytes(room) + "; use L-BFGS, or divide it among more of them");
  });
}

std::unique_ptr<InverseHessian> make_broyden(const OptimizerState& state, const TensorList& list,
                                             std::span<const TensorRecord> records) {
  return std::make_unique<DenseMatrix>(state, list, records);
}

}  // namespace fusestep::detail
