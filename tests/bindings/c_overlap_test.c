/* SPDX-License-Identifier: Apache-2.0 */
/* Overlap in C, on two ranks. */
#include <fusestep/fusestep.h>

#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { length = 100000 };
static float weights[2][length];
static float gradients[2][length];

static void expect(bool holds, int line) {
  if (holds) return;
  fprintf(stderr, "line %d (last error: %s)\n", line, fusestep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

#define EXPECT(condition) expect(condition, __LINE__)
#define OK(call) EXPECT((call) == FUSESTEP_OK)

static fusestep_array vector(void* data) {
  const fusestep_array array = {
      .data = data, .type = FUSESTEP_FLOAT32, .rank = 1, .shape = {length}};
  return array;
}

int main(int argc, char** argv) {
  int granted = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);

  const char* const names[] = {"first", "second", "unknown"};
  fusestep_sgd sgd = fusestep_default_sgd();
  sgd.lr = 1;
  fusestep_group* group = NULL;
  OK(fusestep_group_create(&group, "g", &sgd, NULL));
  for (int k = 0; k < 2; ++k) {
    const fusestep_array weight = vector(weights[k]);
    const fusestep_array gradient = vector(gradients[k]);
    OK(fusestep_group_add(group, names[k], &weight, &gradient, NULL));
  }
  fusestep_sharding sharding = fusestep_default_sharding();
  EXPECT(sharding.transport == FUSESTEP_TRANSPORT_AUTOMATIC && !sharding.overlap);
  sharding.comm = MPI_Comm_c2f(MPI_COMM_WORLD);
  sharding.overlap = true;
  fusestep_optimizer* optimizer = NULL;
  OK(fusestep_create(&optimizer, &group, 1, NULL, &sharding));
  fusestep_group_destroy(group);

  for (int step = 1; step <= 3; ++step) {
    for (int turn = 0; turn < 2; ++turn) {
      const int k = (turn + rank) % 2;
      for (int i = 0; i < length; ++i) gradients[k][i] = (float)(i + k + 2 * rank);
      OK(fusestep_gradients_ready(optimizer, &names[k], 1));
    }
    OK(fusestep_step(optimizer, NULL));
    for (int k = 0; k < 2; ++k) {
      OK(fusestep_wait_for_weights(optimizer, step < 3 ? &names[k] : NULL, 1));
      for (int i = 0; i < length; ++i) EXPECT(weights[k][i] == (float)(-step * (i + k + 1)));
    }
  }
  EXPECT(fusestep_gradients_ready(optimizer, NULL, 1) == FUSESTEP_ERROR);
  EXPECT(fusestep_wait_for_weights(optimizer, names, 3) == FUSESTEP_ERROR);
  EXPECT(strstr(fusestep_last_error(), "unknown") != NULL);

  /* A program may end MPI while an optimizer lives, and its weights are on their way. */
  OK(fusestep_step(optimizer, NULL));
  MPI_Finalize();
  const bool have_come = weights[1][0] == -8 && weights[1][length - 1] == -4 * (length + 1);
  fusestep_destroy(optimizer);
  return have_come ? 0 : 1;
}
