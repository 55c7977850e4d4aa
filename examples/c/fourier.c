/* SPDX-License-Identifier: Apache-2.0 */
/* Fits a cosine series to samples that are divided among MPI ranks, and resumes where it stopped.
 *
 *   mpiexec -n 2 fusestep-c-example FOLDER STEPS
 */
#include <fusestep/fusestep.h>

#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { terms = 8, samples = 64 };

static void check(fusestep_status status) {
  if (status == FUSESTEP_OK) return;
  fprintf(stderr, "fusestep: %s\n", fusestep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

/* This rank's part of the mean squared error and of its gradient. The best a[k] is 1 / (k + 1). */
static double loss_and_gradient(int rank, int ranks, const double* a, double* da) {
  const double pi = acos(-1.0);
  double loss = 0;
  for (int k = 0; k < terms; ++k) da[k] = 0;
  for (int sample = rank; sample < samples; sample += ranks) {
    const double x = pi * (sample + 0.5) / samples;
    double error = 0;
    for (int k = 0; k < terms; ++k) error += (a[k] - 1.0 / (k + 1)) * cos(k * x);
    for (int k = 0; k < terms; ++k) da[k] += 2 * error * cos(k * x) / samples;
    loss += error * error / samples;
  }
  return loss;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s FOLDER STEPS\n", argv[0]);
    return 2;
  }
  const int64_t steps = strtol(argv[2], NULL, 10);
  int rank = 0;
  int ranks = 1;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  double a[terms] = {0};
  double da[terms] = {0};
  const fusestep_array weight = {.data = a, .type = FUSESTEP_FLOAT64, .rank = 1, .shape = {terms}};
  fusestep_array gradient = weight;
  gradient.data = da;

  fusestep_adam adam = fusestep_default_adam();
  adam.lr = 0.05;
  fusestep_group* group = NULL;
  check(fusestep_group_create(&group, "series", &adam, NULL));
  check(fusestep_group_add(group, "a", &weight, &gradient, NULL));

  fusestep_options options = fusestep_default_options();
  options.clip_norm = 1;
  fusestep_sharding sharding = fusestep_default_sharding();
  sharding.comm = MPI_Comm_c2f(MPI_COMM_WORLD);
  sharding.reduction = FUSESTEP_REDUCTION_SUM;
  fusestep_optimizer* optimizer = NULL;
  check(fusestep_create(&optimizer, &group, 1, &options, &sharding));
  fusestep_group_destroy(group);

  int64_t step = 0;
  const fusestep_array counter = {.data = &step, .type = FUSESTEP_INT64};
  check(fusestep_attach(optimizer, "step", &counter));
  fusestep_checkpoint_options folder = fusestep_default_checkpoint_options();
  folder.folder = true;
  folder.keep = 2;
  fusestep_load_result resumed = fusestep_default_load_result();
  check(fusestep_load(optimizer, argv[1], &folder, &resumed));
  if (resumed.loaded && rank == 0) printf("resumed at step %ld\n", (long)step);

  for (; step < steps; ++step) {
    loss_and_gradient(rank, ranks, a, da);
    check(fusestep_step(optimizer, NULL));
  }
  check(fusestep_save(optimizer, argv[1], &folder));

  const double loss = loss_and_gradient(0, 1, a, da);
  if (rank == 0) printf("loss %.16e\n", loss);
  fusestep_destroy(optimizer);
  MPI_Finalize();
  return 0;
}
