/* SPDX-License-Identifier: Apache-2.0 */
/* Minimises the sum of (w - 3)^2 with Adam. */
#include <fusestep/fusestep.h>

#include <stdio.h>
#include <stdlib.h>

static void check(fusestep_status status) {
  if (status == FUSESTEP_OK) return;
  fprintf(stderr, "%s\n", fusestep_last_error());
  exit(1);
}

int main(void) {
  double w[10] = {0}, dw[10] = {0};
  const fusestep_array weight = {.data = w, .type = FUSESTEP_FLOAT64, .rank = 1, .shape = {10}};
  const fusestep_array gradient = {.data = dw, .type = FUSESTEP_FLOAT64, .rank = 1, .shape = {10}};
  fusestep_adam adam = fusestep_default_adam();
  adam.lr = 0.1;

  fusestep_group* group = NULL;
  fusestep_optimizer* optimizer = NULL;
  check(fusestep_group_create(&group, "weights", &adam, NULL));
  check(fusestep_group_add(group, "w", &weight, &gradient, NULL));
  check(fusestep_create(&optimizer, &group, 1, NULL, NULL));
  fusestep_group_destroy(group);

  for (int step = 0; step < 300; ++step) {
    for (int i = 0; i < 10; ++i) dw[i] = 2 * (w[i] - 3);
    check(fusestep_step(optimizer, NULL));
  }
  printf("w = %.3f\n", w[0]);
  fusestep_destroy(optimizer);
}
