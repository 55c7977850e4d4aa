/* SPDX-License-Identifier: Apache-2.0 */
/* Strided and complex arrays in C, and the calls that only some programs need. */
#include "c_support.h"

static fusestep_sgd descent(void) {
  fusestep_sgd sgd = fusestep_default_sgd();
  sgd.lr = 1;
  return sgd;
}

static fusestep_optimizer* descending(const fusestep_array* weight, const fusestep_array* gradient,
                                      const fusestep_tensor_options* options) {
  const fusestep_sgd sgd = descent();
  fusestep_group* group = NULL;
  fusestep_optimizer* optimizer = NULL;
  OK(fusestep_group_create(&group, "g", &sgd, NULL));
  OK(fusestep_group_add(group, "w", weight, gradient, options));
  fusestep_create(&optimizer, &group, 1, NULL, NULL);
  fusestep_group_destroy(group);
  return optimizer;
}

static bool has_text(fusestep_optimizer* optimizer, int list, size_t index, const char* expected) {
  const char* text = "unset";
  OK(fusestep_get_text(optimizer, list, index, &text));
  return expected == NULL ? text == NULL : text != NULL && strcmp(text, expected) == 0;
}

static void test_strides_complex_numbers_and_limits(void) {
  double field[3][4][2] = {{{0}}};
  double slopes[2][2] = {{1, 2}, {4, 8}};
  double factors[2] = {1, 0.5};
  double lowest = -3;
  fusestep_array weight = {
      .data = field[1][1], .type = FUSESTEP_COMPLEX128, .rank = 1, .shape = {2}};
  const fusestep_array gradient = {
      .data = slopes, .type = FUSESTEP_COMPLEX128, .rank = 1, .shape = {2}};
  const fusestep_array factor = {
      .data = factors, .type = FUSESTEP_FLOAT64, .rank = 1, .shape = {2}};
  fusestep_array lower = factor;
  lower.data = &lowest;
  OK(fusestep_set_strides(&weight, (const int64_t[]){4}));
  OK(fusestep_set_strides(&lower, (const int64_t[]){0}));
  fusestep_tensor_options options = fusestep_default_tensor_options();
  options.step_factor = &factor;
  options.lower_bound = &lower;
  options.piece_axes = 1;
  options.piece_global_shape[0] = 2;
  fusestep_optimizer* optimizer = descending(&weight, &gradient, &options);
  OK(fusestep_step(optimizer, NULL));
  EXPECT(field[1][1][0] == -1 && field[1][1][1] == -2 && field[2][1][0] == -2 &&
         field[2][1][1] == -3);
  EXPECT(field[1][2][0] == 0);
  fusestep_destroy(optimizer);

  options.piece_global_shape[0] = 3;
  options.piece_offsets[0] = 1;
  EXPECT(descending(&weight, &gradient, &options) == NULL &&
         strstr(fusestep_last_error(), "index (0)"));
  EXPECT(descending(&lower, NULL, NULL) == NULL && strstr(fusestep_last_error(), "repeats"));
  REFUSED(fusestep_set_strides(&weight, (const int64_t[]){INT64_MAX}), "stride");
}

static void test_a_step_in_parts(void) {
  const fusestep_sgd sgd = descent();
  fusestep_options options = fusestep_default_options();
  options.clip_norm = 5;
  options.accumulation_calls = 2;
  fusestep_optimizer* optimizer = create(&sgd, &options);
  fusestep_report report = fusestep_default_report();
  OK(fusestep_set_next_step(optimizer, 2, true));
  OK(fusestep_measure(optimizer, NULL));
  OK(fusestep_get_report(optimizer, &report));
  EXPECT(report.outcome == FUSESTEP_OUTCOME_MEASURED && report.gradient_norm == 10);
  OK(fusestep_apply(optimizer, &(const double){20}, false));
  NEAR(w[1], -1);

  float number = 4;
  const fusestep_array scalar = {.data = &number, .type = FUSESTEP_FLOAT32};
  fusestep_step_options step = fusestep_default_step_options();
  step.loss_scale = &scalar;
  OK(fusestep_step(optimizer, &step));
  OK(fusestep_close_window(optimizer, &step));
  NEAR(w[1], -2);
  step.overflow = &scalar;
  step.last_in_window = true;
  OK(fusestep_step(optimizer, &step));
  NEAR(w[1], -2);
  EXPECT(has_text(optimizer, FUSESTEP_TEXT_NON_FINITE_TENSOR, 0, NULL));
  dw[0] = NAN;
  OK(fusestep_step(optimizer, &step));
  EXPECT(has_text(optimizer, FUSESTEP_TEXT_NON_FINITE_TENSOR, 0, "w"));
  OK(fusestep_copy_loss_scale(optimizer, &scalar));
  EXPECT(number == 1);
  fusestep_destroy(optimizer);
}

static void test_settings_and_counts(void) {
  fusestep_lamb lamb = fusestep_default_lamb();
  lamb.lr = 0.5;
  fusestep_optimizer* optimizer = create(&lamb, NULL);
  fusestep_trust_ratio trust = fusestep_default_trust_ratio();
  OK(fusestep_step(optimizer, NULL));
  OK(fusestep_get_trust_ratio(optimizer, "w", &trust));
  NEAR(trust.weight_norm, 1.414214);
  REFUSED(fusestep_get_trust_ratio(optimizer, "other", &trust), "other");

  fusestep_adam adam = fusestep_default_adam();
  lamb = fusestep_default_lamb();
  OK(fusestep_get_rule(optimizer, "g", &lamb));
  EXPECT(lamb.lr == 0.5);
  REFUSED(fusestep_get_rule(optimizer, "g", &adam), "lamb");
  fusestep_group_options options = fusestep_default_group_options();
  options.schedule_warmup_steps = 10;
  OK(fusestep_set_group_options(optimizer, "g", &options));
  options = fusestep_default_group_options();
  OK(fusestep_get_group_options(optimizer, "g", &options));
  EXPECT(options.schedule_warmup_steps == 10);
  double lr = 0;
  OK(fusestep_set_steps(optimizer, 3));
  OK(fusestep_get_scheduled_learning_rate(optimizer, "g", &lr));
  NEAR(lr, 0.2);

  int64_t count = 0;
  OK(fusestep_set_step_count(optimizer, "w", 7));
  OK(fusestep_get_step_count(optimizer, "w", &count));
  EXPECT(count == 7);
  OK(fusestep_reset_state(optimizer, "w"));
  OK(fusestep_get_step_count(optimizer, "w", &count));
  EXPECT(count == 0);
  REFUSED(fusestep_refresh_master(optimizer, "other"), "other");

  const fusestep_array arrays[] = {row(dw), row(w)};
  OK(fusestep_rebind_several(optimizer, (const char* const[]){"w"},
                             (const fusestep_array* const[]){&arrays[0]},
                             (const fusestep_array* const[]){&arrays[1]}, 1));
  OK(fusestep_zero_grad(optimizer));
  EXPECT(w[0] == 0 && dw[0] == 3);
  fusestep_destroy(optimizer);
}

#if HAS_HDF5
static void test_checkpoints(void) {
  const char* const path = "c_fields_test.h5";
  const char* const names[] = {"actor", "critic"};
  float other[2] = {7, 8};
  const fusestep_array array = row(other);
  const fusestep_sgd sgd = descent();
  fusestep_optimizer* both[] = {create(&sgd, NULL), descending(&array, NULL, NULL)};
  fusestep_checkpoint_options options = fusestep_default_checkpoint_options();
  options.background = true;
  OK(fusestep_set_integer(both[0], "epoch", 3));
  OK(fusestep_set_real(both[0], "misfit", 0.5));
  OK(fusestep_set_string(both[0], "survey", "north"));
  uint8_t seed[2] = {200, 201};
  const fusestep_array bytes = {.data = seed, .type = FUSESTEP_UINT8, .rank = 1, .shape = {2}};
  OK(fusestep_attach(both[0], "seed", &bytes));
  const int64_t extent = 2;
  const int64_t offset = 1;
  OK(fusestep_set_piece(both[0], "seed", 1, &extent, &offset));
  REFUSED(fusestep_save(both[0], path, NULL), "within the global shape");
  OK(fusestep_set_piece(both[0], "seed", 0, NULL, NULL));
  OK(fusestep_set_hint(both[0], "cb_nodes", "none"));
  REFUSED(fusestep_save(both[0], path, NULL), "cb_nodes");
  OK(fusestep_set_hint(both[0], "cb_nodes", NULL));
  OK(fusestep_set_per_rank(both[0], "seed", true));
  OK(fusestep_save_several(both, names, 2, path, &options));
  seed[1] = 0;
  OK(fusestep_set_integer(both[0], "epoch", 4));
  EXPECT(has_text(both[0], FUSESTEP_TEXT_PATH, 0, path));
  EXPECT(has_text(both[0], FUSESTEP_TEXT_FOREGROUND_REASON, 0, NULL));
  w[0] = other[0] = 0;
  OK(fusestep_load_several(both, names, 2, path, NULL, NULL));
  EXPECT(w[0] == 1 && other[0] == 7 && seed[1] == 201);

  int64_t epoch = 0;
  double misfit = 0;
  const char* survey = "";
  OK(fusestep_get_integer(both[0], "epoch", &epoch));
  OK(fusestep_get_real(both[0], "misfit", &misfit));
  OK(fusestep_get_string(both[0], "survey", &survey));
  EXPECT(epoch == 3 && misfit == 0.5 && strcmp(survey, "north") == 0);
  REFUSED(fusestep_get_real(both[0], "epoch", &misfit), "is an integer");
  OK(fusestep_remove_value(both[0], "misfit"));
  REFUSED(fusestep_get_real(both[0], "misfit", &misfit), "no value \"misfit\"");

  REFUSED(fusestep_save(both[0], "no such folder/c.h5", &options), "no such folder");

  OK(fusestep_export_weights(both[1], path));
  fusestep_group* group = NULL;
  OK(fusestep_group_create(&group, "more", &sgd, NULL));
  OK(fusestep_group_add(group, "new", &array, NULL, NULL));
  OK(fusestep_add_group(both[0], group));
  options.restore = FUSESTEP_RESTORE_WEIGHTS;
  options.allow_missing = true;
  OK(fusestep_load(both[0], path, &options, NULL));
  EXPECT(w[1] == 8);
  EXPECT(has_text(both[0], FUSESTEP_TEXT_MISSING, 0, "new"));
  EXPECT(has_text(both[0], FUSESTEP_TEXT_MISSING, 1, NULL));
  fusestep_group_destroy(group);
  fusestep_destroy(both[0]);
  fusestep_destroy(both[1]);
  remove(path);
}
#endif

int main(void) {
  test_strides_complex_numbers_and_limits();
  test_a_step_in_parts();
  test_settings_and_counts();
#if HAS_HDF5
  test_checkpoints();
#endif
  OK(fusestep_finalize());
  return failures == 0 ? 0 : 1;
}
