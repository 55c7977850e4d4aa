// SPDX-License-Identifier: Apache-2.0
#include "fashion_mnist/training.hpp"

#include "common/optimizer.hpp"
#include "fashion_mnist/checkpoints.hpp"
#include "fashion_mnist/network.hpp"
#include "fashion_mnist/stored_parameters.hpp"

#include <fusestep/fusestep.hpp>

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <stdexcept>

namespace example {
namespace {

/// With Muon, only the hidden layers' matrices use it. The other tensors use AdamW.
fusestep::Rule rule_of(const Settings& settings, bool for_hidden_matrices) {
  if (settings.optimizer == "muon" && for_hidden_matrices) {
    return fusestep::Muon{.lr = settings.lr.value_or(2e-3),
                          .weight_decay = 0.01,
                          .adjust_lr = fusestep::RateAdjustment::match_rms_adamw};
  }
  if (settings.optimizer == "soap") {
    // With these blocks and this interval, a step costs about as much as the network's gradient.
    return fusestep::Soap{.lr = settings.lr.value_or(3e-3),
                          .weight_decay = 0.01,
                          .precondition_frequency = 20,
                          .max_block_size = 256};
  }
  if (settings.optimizer == "schedule-free") {
    return fusestep::ScheduleFree{
        .lr = settings.lr.value_or(5e-3), .weight_decay = 0.01, .warmup_steps = 100};
  }
  if (settings.optimizer == "sgd") {
    return fusestep::Sgd{.lr = settings.lr.value_or(0.1), .momentum = 0.9, .nesterov = true};
  }
  if (settings.optimizer == "lion") {
    return fusestep::Lion{.lr = settings.lr.value_or(3e-4), .weight_decay = 0.1};
  }
  if (settings.optimizer == "lamb") {
    return fusestep::Lamb{.lr = settings.lr.value_or(1e-2), .weight_decay = 0.01};
  }
  return fusestep::Adam{.lr = settings.lr.value_or(2e-3), .weight_decay = 0.01};
}

template <class Real>
class Trainer {
 public:
  Trainer(const Settings& settings, const Ranks& ranks)
      : settings_(settings),
        ranks_(ranks),
        checkpoints_(settings.checkpoint, ranks),
        training_set_(read_dataset(settings.data, "train")),
        test_set_(read_dataset(settings.data, "t10k")),
        steps_per_epoch_(count_steps()),
        network_(settings.batch, settings.seed),
        parameters_(network_),
        optimizer_(make_optimizer(ranks, groups(), options(), /*overlap=*/true)),
        target_(settings.target) {}

  void run() {
    Position start = checkpoints_.resume(optimizer_);
    for (; start.epoch <= settings_.epochs; start = {.epoch = start.epoch + 1}) {
      train_epoch(start);
      checkpoints_.save(optimizer_, {.epoch = start.epoch + 1});
    }
    const double accuracy = test();
    if (ranks_.rank == 0) std::printf("test accuracy: %.4f\n", accuracy);
  }

 private:
  // fp16 gradients would underflow without loss scaling. bf16 needs none, as it has the range of
  // fp32.
  static constexpr bool scales_loss = std::is_same_v<Real, fusestep::Float16>;

  [[nodiscard]] bool is_schedule_free() const { return settings_.optimizer == "schedule-free"; }

  [[nodiscard]] int count_steps() const {
    const std::int64_t least = std::int64_t{ranks_.count} * settings_.accumulate;
    const int most = training_set_.all().size();
    if (settings_.batch < least || settings_.batch > most) {
      throw std::runtime_error("--batch is " + std::to_string(settings_.batch) + ", expected " +
                               std::to_string(least) + " (ranks times --accumulate) to " +
                               std::to_string(most) + " (the training set)");
    }
    return most / settings_.batch;
  }

  [[nodiscard]] std::vector<fusestep::Group> groups() const {
    const std::int64_t steps = std::int64_t{steps_per_epoch_} * settings_.epochs;
    const fusestep::Schedule schedule{
        .decay = fusestep::Decay::cosine, .warmup_steps = steps / 20, .total_steps = steps};
    const fusestep::GroupOptions shared{
        .schedule = is_schedule_free() ? fusestep::Schedule{} : schedule,
        .moments = settings_.state == "int8"   ? fusestep::Moments::int8
                   : settings_.state == "bf16" ? fusestep::Moments::bfloat16
                                               : fusestep::Moments::full};
    fusestep::Group hidden("hidden", rule_of(settings_, true), shared);
    fusestep::Group others("others", rule_of(settings_, false), shared);
    parameters_.add_to(hidden, others);
    return {hidden, others};
  }

  [[nodiscard]] fusestep::Options options() const {
    fusestep::Options chosen{.clip_norm = settings_.clip,
                             .accumulation = {.calls = settings_.accumulate}};
    if (scales_loss) chosen.loss_scaling = fusestep::LossScaling{};
    return chosen;
  }

  void train_epoch(Position start) {
    const Kokkos::Timer timer;
    // The shuffle does not depend on the rank, so the batches are the same on any number of ranks.
    training_set_.shuffle(settings_.seed + start.epoch);
    const int batch = settings_.batch;
    const int first = std::clamp(start.sample / batch, 0, steps_per_epoch_ - 1);
    double loss = 0;
    for (int i = first; i < steps_per_epoch_; ++i) {
      if (i > first && checkpoints_.requested()) {
        checkpoints_.save(optimizer_, {.epoch = start.epoch, .sample = i * batch});
      }
      show_progress(start.epoch, i);
      step({.begin = i * batch, .end = (i + 1) * batch});
      if (const int steps = (start.epoch - 1) * steps_per_epoch_ + i + 1;
          target_ && steps % 50 == 0) {
        loss += network_.take_score().loss;
        check_target(steps);
      }
    }
    loss = ranks_.sum(loss + network_.take_score().loss) / ((steps_per_epoch_ - first) * batch);
    if (ranks_.rank == 0) print_progress(start.epoch, loss, timer.seconds());
  }

  void check_target(int steps) {
    training_seconds_ += since_test_.seconds();
    if (const double accuracy = test(); accuracy >= *target_) {
      target_.reset();
      if (ranks_.rank == 0) {
        std::printf("reached %.4f after %d steps and %.1f s of training\n", accuracy, steps,
                    training_seconds_);
      }
    }
    since_test_.reset();
  }

  /// Trains on one batch. It is divided among the ranks, and each rank's part among the calls of
  /// one accumulation window. The gradients of all parts add up to that of the batch's mean loss.
  void step(Range batch) {
    const Range own = batch.part(ranks_.rank, ranks_.count);
    if (scales_loss) optimizer_.copy_loss_scale(network_.loss_scale());
    for (int call = 0; call < settings_.accumulate; ++call) {
      forward(training_set_, own.part(call, settings_.accumulate));
      // On several ranks, a layer's gradient is sent while those of earlier layers are computed.
      network_.backward(1 / static_cast<float>(batch.size()), [&](const Parameter& parameter) {
        parameters_.store_gradient(parameter);
        optimizer_.gradients_ready({parameter.name});
      });
      optimizer_.step();
    }
  }

  /// Each layer waits only for its own weights, so it can run while later layers' weights arrive.
  void forward(const Samples& samples, Range batch) {
    network_.forward(samples, batch, [&](const Parameter& parameter) {
      optimizer_.wait_for_weights({parameter.name});
      parameters_.load_weight(parameter);
    });
  }

  double test() {
    if (is_schedule_free()) optimizer_.swap_averages();
    const Range own = test_set_.all().part(ranks_.rank, ranks_.count);
    for (int i = own.begin; i < own.end; i += settings_.batch) {
      forward(test_set_, {.begin = i, .end = std::min(i + settings_.batch, own.end)});
    }
    const double accuracy = ranks_.sum(network_.take_score().correct) / test_set_.all().size();
    if (is_schedule_free()) optimizer_.swap_averages();
    return accuracy;
  }

  /// Draws a bar that the next line of output overwrites.
  void show_progress(int epoch, int done) const {
    if (!is_on_terminal_ || done % 16 != 0) return;
    constexpr int width = 24;
    const std::string bar(width * done / steps_per_epoch_, '#');
    std::printf("epoch %d/%d  [%-*s]\r", epoch, settings_.epochs, width, bar.c_str());
    std::fflush(stdout);
    std::printf("\033[K");  // waits in the buffer, and erases the bar just before that output
  }

  void print_progress(int epoch, double loss, double seconds) const {
    const fusestep::Report report = optimizer_.report();
    std::printf("epoch %d/%d  loss %.4f  %.1f s", epoch, settings_.epochs, loss, seconds);
    if (settings_.clip || scales_loss) std::printf("  gradient norm %.3f", report.gradient_norm);
    if (scales_loss) {
      std::printf("  loss scale %g  skipped %lld", report.loss_scale,
                  static_cast<long long>(report.skips));
    }
    std::printf("\n");
    std::fflush(stdout);
  }

  Settings settings_;
  Ranks ranks_;
  Checkpoints checkpoints_;
  Samples training_set_;
  Samples test_set_;
  int steps_per_epoch_;
  Network network_;
  StoredParameters<Real> parameters_;
  fusestep::Optimizer optimizer_;
  std::optional<double> target_;  // the accuracy to reach; cleared once it is reached
  bool is_on_terminal_ = ranks_.rank == 0 && isatty(STDOUT_FILENO) != 0;
  Kokkos::Timer since_test_;
  double training_seconds_ = 0;
};

}  // namespace

void train(const Settings& settings, const Ranks& ranks) {
  if (ranks.rank == 0) {
    std::printf("Fashion-MNIST, 784-256-128-10: %s in %s on %s, %d rank%s\n",
                settings.optimizer.c_str(), settings.precision.c_str(),
                Kokkos::DefaultExecutionSpace::name(), ranks.count, ranks.count == 1 ? "" : "s");
    std::fflush(stdout);
  }
  if (settings.precision == "bf16") {
    Trainer<fusestep::BFloat16>(settings, ranks).run();
  } else if (settings.precision == "fp16") {
    Trainer<fusestep::Float16>(settings, ranks).run();
  } else {
    Trainer<float>(settings, ranks).run();
  }
}

}  // namespace example
