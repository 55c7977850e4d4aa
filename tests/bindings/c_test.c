/* SPDX-License-Identifier: Apache-2.0 */
/* The C interface, in C. Expected values are worked out from the rules' formulas. */
#include "c_support.h"

static void step_once(const void* rule) {
  fusestep_optimizer* optimizer = create(rule, NULL);
  OK(fusestep_set_learning_rate(optimizer, "g", 0.1));
  OK(fusestep_step(optimizer, NULL));
  fusestep_destroy(optimizer);
}

static void test_rules(void) {
  fusestep_adam adam = fusestep_default_adam();
  adam.weight_decay = 0.5;
  step_once(&adam);
  NEAR(w[0], 0.85);
  const fusestep_lion lion = fusestep_default_lion();
  step_once(&lion);
  NEAR(w[1], 0.9);
  fusestep_lamb lamb = fusestep_default_lamb();
  lamb.weight_decay = 0.5; /* which the trust ratio divides out again */
  step_once(&lamb);
  NEAR(w[0], 0.9);
  fusestep_sgd sgd = fusestep_default_sgd();
  sgd.momentum = 0.5;
  sgd.nesterov = true;
  step_once(&sgd);
  NEAR(w[1], 1 - 0.1 * 1.5 * 4);
#if HAS_MUON
  fusestep_muon muon = fusestep_default_muon();
  muon.ns_steps = 1; /* the one singular value goes from 1 to a + b + c */
  step_once(&muon);
  NEAR(w[0], 1 - 0.1 * 0.6 * (3.4445 - 4.775 + 2.0315));
  muon.ns_schedule[0][2] = 0.5;
  step_once(&muon);
  NEAR(w[0], 1 - 0.1 * 0.6 * 0.5);
#endif
#if HAS_SOAP
  fusestep_soap soap = fusestep_default_soap();
  soap.eps = 1; /* in its bases, the gradient is its norm, 5 */
  step_once(&soap);
  NEAR(w[0], 1 - 0.1 * 0.6 * 5 / 6);
#endif
}

static void test_zero_grad_in_a_step(void) {
  const fusestep_sgd sgd = fusestep_default_sgd();
  fusestep_optimizer* optimizer = create(&sgd, NULL);
  fusestep_step_options options = fusestep_default_step_options();
  options.zero_grad = true;
  OK(fusestep_step(optimizer, &options));
  EXPECT(w[0] < 1 && dw[0] == 0 && dw[1] == 0);
  fusestep_destroy(optimizer);
}

static void test_clipping_scaling_and_accumulation(void) {
  const fusestep_adam adam = fusestep_default_adam();
  fusestep_options options = fusestep_default_options();
  options.clip_norm = 1;
  options.loss_scaling = true;
  options.loss_scaling_initial = 4;
  options.accumulation_calls = 2;
  fusestep_optimizer* optimizer = create(&adam, &options);
  fusestep_report report = fusestep_default_report();
  OK(fusestep_step(optimizer, NULL));
  OK(fusestep_get_report(optimizer, &report));
  EXPECT(report.outcome == FUSESTEP_OUTCOME_ACCUMULATING && report.window_calls == 1);
  OK(fusestep_step(optimizer, NULL));
  OK(fusestep_get_report(optimizer, &report));
  EXPECT(report.applied && report.steps == 1);
  NEAR(report.gradient_norm, 2.5);
  float m[2] = {0};
  const fusestep_array moment = row(m);
  OK(fusestep_read_state(optimizer, "w", FUSESTEP_STATE_FIRST_MOMENT, &moment));
  NEAR(m[0], 0.06);

  REFUSED(fusestep_set_clip_norm(optimizer, 0), "clip_norm is 0");

  dw[0] = INFINITY;
  fusestep_step_options last = fusestep_default_step_options();
  last.last_in_window = true;
  OK(fusestep_step(optimizer, &last));
  OK(fusestep_get_report(optimizer, &report));
  EXPECT(report.outcome == FUSESTEP_OUTCOME_SKIPPED && report.skips == 1 && report.loss_scale == 2);
  fusestep_destroy(optimizer);
}

static void test_changes_between_steps(void) {
  fusestep_lion lion = fusestep_default_lion();
  fusestep_optimizer* optimizer = create(&lion, NULL);
  lion.lr = 0.25;
  OK(fusestep_set_rule(optimizer, "g", &lion));
  OK(fusestep_rebind(optimizer, "w", NULL, NULL));
  OK(fusestep_step(optimizer, NULL));
  EXPECT(w[0] == 1);
  float other[2] = {-1, 1};
  const fusestep_array gradient = row(other);
  OK(fusestep_rebind(optimizer, "w", NULL, &gradient));
  OK(fusestep_step(optimizer, NULL));
  EXPECT(w[0] == 1.25F && w[1] == 0.75F);
  OK(fusestep_set_has_gradient(optimizer, "w", false));
  OK(fusestep_step(optimizer, NULL));
  EXPECT(w[0] == 1.25F);
  OK(fusestep_zero_grad(optimizer));
  EXPECT(other[0] == 0 && dw[0] == 3);
  fusestep_destroy(optimizer);
}

static void test_averages_norms_and_a_stable_phase(void) {
  fusestep_sgd sgd = fusestep_default_sgd();
  sgd.lr = 1;
  fusestep_group_options group = fusestep_default_group_options();
  group.average = true;
  group.average_decay = 0.75;
  group.schedule_decay = FUSESTEP_DECAY_LINEAR;
  group.schedule_stable_steps = 1;
  group.schedule_total_steps = 2;
  fusestep_options options = fusestep_default_options();
  options.clip_norm = 5;
  options.clip_eps = 5; /* halves the gradient */
  fusestep_optimizer* optimizer = NULL;
  OK(try_create(&optimizer, &sgd, &group, &options));

  fusestep_step_options step = fusestep_default_step_options();
  OK(fusestep_step(optimizer, &step));
  fusestep_tensor_norms norms = fusestep_default_tensor_norms();
  REFUSED(fusestep_get_tensor_norms(optimizer, "w", &norms), "took no norms");
  step.tensor_norms = true;
  OK(fusestep_step(optimizer, &step));
  OK(fusestep_get_tensor_norms(optimizer, "w", &norms));
  NEAR(norms.gradient, 5);
  NEAR(norms.weight * norms.weight, 1.25);
  NEAR(norms.update, 2.5);

  float average[2];
  const fusestep_array array = row(average);
  OK(fusestep_read_state(optimizer, "w", FUSESTEP_STATE_AVERAGE, &array));
  NEAR(average[1], -0.375);
  OK(fusestep_swap_averages(optimizer));
  NEAR(w[1], -0.375);
  REFUSED(fusestep_step(optimizer, NULL), "swapped in");
  OK(fusestep_swap_averages(optimizer));
  NEAR(w[1], -3);
  fusestep_destroy(optimizer);
}

/* Last, as nothing works after it. */
/* z moves by the rate, and the average is the mean of its values. */
static void test_a_search(void) {
  fusestep_lbfgs rule = fusestep_default_lbfgs();
  fusestep_optimizer* optimizer = create(&rule, NULL);
  REFUSED(fusestep_step(optimizer, NULL), "no loss");
  fusestep_step_options options = fusestep_default_step_options();
  fusestep_report report = fusestep_default_report();
  for (int target = 3; target <= 4; ++target) {
    OK(fusestep_objective_changed(optimizer));
    do {
      for (int i = 0; i < 2; ++i) dw[i] = 2 * (w[i] - (float)target);
      options.loss = (dw[0] * dw[0] + dw[1] * dw[1]) / 4;
      OK(fusestep_step(optimizer, &options));
      OK(fusestep_get_report(optimizer, &report));
    } while (!report.finished && report.evaluations < 100);
    OK(fusestep_restore_best(optimizer));
    NEAR(w[1], target);
    EXPECT(report.stop_reason == FUSESTEP_STOP_REASON_CONVERGED);
  }
  fusestep_destroy(optimizer);
}

static void test_schedule_free_and_a_snapshot(void) {
  fusestep_schedule_free rule = fusestep_default_schedule_free();
  rule.lr = 0.25;
  fusestep_optimizer* optimizer = create(&rule, NULL);
  fusestep_snapshot* snapshot = NULL;
  OK(fusestep_step(optimizer, NULL));
  OK(fusestep_take_snapshot(optimizer, &snapshot));
  OK(fusestep_step(optimizer, NULL));
  OK(fusestep_swap_averages(optimizer));
  NEAR(w[0], 0.625);
  OK(fusestep_swap_averages(optimizer));

  float z[2] = {0, 0};
  double sum = 0;
  const fusestep_array z_array = row(z);
  const fusestep_array number = {.data = &sum, .type = FUSESTEP_FLOAT64};
  OK(fusestep_write_rule_state(optimizer, "w", "z", &z_array));
  OK(fusestep_read_rule_state(optimizer, "w", "weight_sum", &number));
  NEAR(sum, 0.125);
  OK(fusestep_restore(optimizer, snapshot));
  OK(fusestep_read_rule_state(optimizer, "w", "z", &z_array));
  NEAR(z[1], 0.75);
  NEAR(w[1], 0.75);
  REFUSED(fusestep_read_rule_state(optimizer, "w", "y", &z_array), "weight_sum");
  REFUSED(fusestep_restore(optimizer, NULL), "snapshot");
  fusestep_destroy(optimizer);
  fusestep_snapshot_destroy(snapshot);
}

static void test_finalising(void) {
  const fusestep_adam adam = fusestep_default_adam();
  fusestep_optimizer* optimizer = create(&adam, NULL);
  REFUSED(fusestep_finalize(), "optimizers and snapshots is 1");
  OK(fusestep_step(optimizer, NULL));
  OK(fusestep_wait(optimizer));
  NEAR(w[0], 0.999);
  fusestep_destroy(optimizer);
  OK(fusestep_finalize());
  OK(fusestep_finalize());
  REFUSED(try_create(&optimizer, &adam, NULL, NULL), "finalised");
}

static void test_refusals(void) {
  fusestep_optimizer* optimizer = NULL;
  fusestep_adam adam = fusestep_default_adam();
  const fusestep_options options = fusestep_default_options();
  const fusestep_adam zeros = {0};
  REFUSED(try_create(&optimizer, &zeros, NULL, NULL), "expected a rule");
  REFUSED(try_create(&optimizer, &options, NULL, NULL), "expected a rule");
  REFUSED(try_create(&optimizer, NULL, NULL, NULL), "the rule is null");
  fusestep_group_options group_options = fusestep_default_group_options();
  group_options.master = 256;
  REFUSED(try_create(&optimizer, &adam, &group_options, NULL), "master is 256");
  group_options = fusestep_default_group_options();
  group_options.moments = 3;
  REFUSED(try_create(&optimizer, &adam, &group_options, NULL), "moments is 3");
  adam.beta1 = 1;
  REFUSED(try_create(&optimizer, &adam, NULL, NULL), "beta1 is 1");
  memset(&adam, 0, sizeof(adam));
  REFUSED(try_create(&optimizer, &adam, NULL, NULL), "this library's header");
  EXPECT(optimizer == NULL);
  REFUSED(fusestep_step(NULL, NULL), "the optimizer is null");

  adam = fusestep_default_adam();
  optimizer = create(&adam, NULL);
  fusestep_array bad = row(dw);
  REFUSED(fusestep_rebind(optimizer, "v", NULL, &bad), "no tensor \"v\"");
  bad.shape[1] = -2;
  REFUSED(fusestep_rebind(optimizer, "w", NULL, &bad), "extent -2");
  bad.type = 99;
  REFUSED(fusestep_rebind(optimizer, "w", NULL, &bad), "type 99");
  bad.rank = 9;
  REFUSED(fusestep_rebind(optimizer, "w", NULL, &bad), "rank 9");
  fusestep_destroy(optimizer);

  const fusestep_sharding sharding = fusestep_default_sharding();
  EXPECT(fusestep_create(&optimizer, NULL, 0, NULL, &sharding) ==
         (HAS_MPI ? FUSESTEP_ERROR : FUSESTEP_UNSUPPORTED));
  EXPECT(strstr(fusestep_last_error(), "MPI") != NULL);
}

static void test_checkpoints(void) {
  const char* path = "c_test.h5";
  const fusestep_adam adam = fusestep_default_adam();
  fusestep_optimizer* optimizer = create(&adam, NULL);
#if HAS_HDF5
  int32_t epoch = 7;
  const fusestep_array own = {.data = &epoch, .type = FUSESTEP_INT32};
  OK(fusestep_attach(optimizer, "epoch", &own));
  OK(fusestep_save(optimizer, path, NULL));
  epoch = 8;
  OK(fusestep_step(optimizer, NULL));
  fusestep_load_result result = fusestep_default_load_result();
  OK(fusestep_load(optimizer, path, NULL, &result));
  EXPECT(result.loaded && result.encoded_again == 0 && epoch == 7 && w[0] == 1);
  fusestep_checkpoint_options weights = fusestep_default_checkpoint_options();
  weights.restore = FUSESTEP_RESTORE_WEIGHTS;
  epoch = 0;
  OK(fusestep_load(optimizer, path, &weights, NULL));
  EXPECT(epoch == 0);
  EXPECT(remove(path) == 0);
  REFUSED(fusestep_load(optimizer, path, NULL, NULL), path);
#else
  EXPECT(fusestep_save(optimizer, path, NULL) == FUSESTEP_UNSUPPORTED);
#endif
  fusestep_destroy(optimizer);
}

static void test_8_bit_moments(void) {
  static float large[4096], moment[4096];
  fusestep_array array = {.data = large, .type = FUSESTEP_FLOAT32, .rank = 1, .shape = {4096}};
  const fusestep_adam adam = fusestep_default_adam();
  fusestep_group_options options = fusestep_default_group_options();
  options.moments = FUSESTEP_MOMENTS_INT8;
  fusestep_group* group = NULL;
  fusestep_optimizer* optimizer = NULL;
  OK(fusestep_group_create(&group, "g", &adam, &options));
  OK(fusestep_group_add(group, "w", &array, NULL, NULL));
  OK(fusestep_create(&optimizer, &group, 1, NULL, NULL));
  moment[0] = 1.0625F; /* half-way between two codes */
  array.data = moment;
  OK(fusestep_write_state(optimizer, "w", FUSESTEP_STATE_FIRST_MOMENT, &array));
  OK(fusestep_read_state(optimizer, "w", FUSESTEP_STATE_FIRST_MOMENT, &array));
  EXPECT(moment[0] == 1 || moment[0] == 1.125F);
  array.impl_has_strides = 7;
  REFUSED(fusestep_read_state(optimizer, "w", FUSESTEP_STATE_FIRST_MOMENT, &array), "reserved");
  fusestep_destroy(optimizer);
  fusestep_group_destroy(group);
}

static void test_build_info(void) {
  char first_line[64];
  snprintf(first_line, sizeof(first_line), "FuseStep %d.%d.%d\n", FUSESTEP_VERSION_MAJOR,
           FUSESTEP_VERSION_MINOR, FUSESTEP_VERSION_PATCH);
  const char* info = fusestep_build_info(); /* neither Kokkos nor MPI has started */
  EXPECT(strstr(info, first_line) == info);
  EXPECT(strcmp(fusestep_version(), FUSESTEP_VERSION) == 0);
  EXPECT((strstr(info, "\nMPI: no\n") == NULL) == HAS_MPI);
  EXPECT((strstr(info, "\nHDF5: no\n") == NULL) == HAS_HDF5);
  EXPECT((strstr(info, "\nKokkos Kernels: yes\n") != NULL) == HAS_MUON);
}

int main(void) {
  test_build_info();
  test_8_bit_moments();
  test_rules();
  test_zero_grad_in_a_step();
  test_clipping_scaling_and_accumulation();
  test_changes_between_steps();
  test_averages_norms_and_a_stable_phase();
  test_schedule_free_and_a_snapshot();
  test_a_search();
  test_refusals();
  test_checkpoints();
  test_finalising();
  return failures == 0 ? 0 : 1;
}
