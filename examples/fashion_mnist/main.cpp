// SPDX-License-Identifier: Apache-2.0
#include "common/ranks.hpp"
#include "fashion_mnist/checkpoints.hpp"
#include "fashion_mnist/training.hpp"

#include <CLI/CLI.hpp>

namespace {

int parse_and_train(const example::Ranks& ranks, int argc, char** argv) {
  example::Settings settings;
  const CLI::Range positive(1, 1'000'000);
  CLI::App app("Trains a 784-256-128-10 network on Fashion-MNIST, data-parallel under mpiexec.");
  app.footer("scripts/dev demo also takes --ranks N, and starts so many ranks.");
  app.option_defaults()->always_capture_default();
  app.add_option("--optimizer", settings.optimizer, "The update rule")
      ->check(CLI::IsMember({"adamw", "lion", "lamb", "sgd", "schedule-free", "muon", "soap"}));
  app.add_option("--precision", settings.precision, "The type of weights and gradients")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  app.add_option("--state", settings.state, "The type of the moments")
      ->check(CLI::IsMember({"fp32", "bf16", "int8"}));
  app.add_option("--epochs", settings.epochs, "Passes over the training set")->check(positive);
  app.add_option("--batch", settings.batch, "Samples in an update, over all ranks")
      ->check(positive);
  app.add_option("--accumulate", settings.accumulate, "Take each batch in this many parts")
      ->check(positive);
  app.add_option("--clip", settings.clip, "Clip the gradient to this global norm");
  app.add_option("--lr", settings.lr, "The peak learning rate; the default suits the rule");
  app.add_option("--seed", settings.seed, "For the first weights and the order of samples");
  app.add_option("--target", settings.target,
                 "Test every 50 steps, and say when this accuracy is first reached")
      ->check(CLI::Range(0.0, 1.0));
  app.add_option("--data", settings.data, "The folder of the four IDX files");
  app.add_option("--checkpoint", settings.checkpoint,
                 "A folder to resume from, and to save to after each epoch and on SIGUSR1");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return ranks.rank == 0 ? app.exit(error) : error.get_exit_code();
  }
  example::train(settings, ranks);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  example::listen_for_requests();
  return example::run(argc, argv, parse_and_train);
}
