/* SPDX-License-Identifier: Apache-2.0 */
/* Checks, and a small optimizer, for the tests in C. */
#pragma once

#include <fusestep/fusestep.h>

#include <math.h>
#include <stdio.h>
#include <string.h>

static int failures = 0;

static inline void expect(bool holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, text, fusestep_last_error());
  ++failures;
}

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(call) EXPECT((call) == FUSESTEP_OK)
#define NEAR(value, expected) EXPECT(fabs((double)(value) - (expected)) < 1e-5)
#define REFUSED(call, text) \
  EXPECT((call) == FUSESTEP_ERROR && strstr(fusestep_last_error(), text) != NULL)

/* One 1 x 2 tensor "w" in a group "g". */
static float w[2];
static float dw[2];

static inline fusestep_array row(void* data) {
  const fusestep_array array = {.data = data, .type = FUSESTEP_FLOAT32, .rank = 2, .shape = {1, 2}};
  return array;
}

static inline fusestep_status try_create(fusestep_optimizer** optimizer, const void* rule,
                                         const fusestep_group_options* group_options,
                                         const fusestep_options* options) {
  w[0] = w[1] = 1;
  dw[0] = 3;
  dw[1] = 4;
  const fusestep_array weight = row(w);
  const fusestep_array gradient = row(dw);
  fusestep_group* group = NULL;
  fusestep_status status = fusestep_group_create(&group, "g", rule, group_options);
  if (status != FUSESTEP_OK) return status;
  OK(fusestep_group_add(group, "w", &weight, &gradient, NULL));
  status = fusestep_create(optimizer, &group, 1, options, NULL);
  fusestep_group_destroy(group);
  return status;
}

static inline fusestep_optimizer* create(const void* rule, const fusestep_options* options) {
  fusestep_optimizer* optimizer = NULL;
  OK(try_create(&optimizer, rule, NULL, options));
  return optimizer;
}
