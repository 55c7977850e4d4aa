// SPDX-License-Identifier: Apache-2.0
// The fusestep_default_ functions of fusestep.h.

#include <fusestep/fusestep.h>

#include <cmath>

// begin generated in_c.defaults
fusestep_group_options fusestep_default_group_options() {
  fusestep_group_options c{};
  c.impl_kind = 1;
  c.schedule_decay = FUSESTEP_DECAY_CONSTANT;
  c.schedule_power = 1.0;
  c.lower_bound = -HUGE_VAL;
  c.upper_bound = HUGE_VAL;
  c.master = FUSESTEP_MASTER_FLOAT32;
  c.moments = FUSESTEP_MOMENTS_FULL;
  c.average_decay = 0.999;
  c.master_follows_weight = true;
  return c;
}

fusestep_tensor_options fusestep_default_tensor_options() {
  fusestep_tensor_options c{};
  c.impl_kind = 2;
  c.use_weight_decay = true;
  c.use_trust_ratio = true;
  c.matrices = FUSESTEP_MATRICES_AUTOMATIC;
  return c;
}

fusestep_options fusestep_default_options() {
  fusestep_options c{};
  c.impl_kind = 3;
  c.loss_scaling_initial = 65536.0;
  c.loss_scaling_dynamic = true;
  c.loss_scaling_growth = 2.0;
  c.loss_scaling_backoff = 0.5;
  c.loss_scaling_interval = 2000;
  c.loss_scaling_hysteresis = 1;
  c.loss_scaling_floor = 5.960464477539063e-8;
  c.accumulation_calls = 1;
  c.device_id = -1;
  return c;
}

fusestep_step_options fusestep_default_step_options() {
  fusestep_step_options c{};
  c.impl_kind = 4;
  c.gradient_multiplier = 1.0;
  c.loss = -1.7976931348623157e+308;
  return c;
}

fusestep_sharding fusestep_default_sharding() {
  fusestep_sharding c{};
  c.impl_kind = 5;
  c.comm = -1;
  c.reduction = FUSESTEP_REDUCTION_MEAN;
  c.broadcast_weights = true;
  c.transport = FUSESTEP_TRANSPORT_AUTOMATIC;
  c.gpu_aware_mpi = -1;
  return c;
}

fusestep_checkpoint_options fusestep_default_checkpoint_options() {
  fusestep_checkpoint_options c{};
  c.impl_kind = 6;
  c.keep = 3;
  c.restore = FUSESTEP_RESTORE_EVERYTHING;
  return c;
}

fusestep_report fusestep_default_report() {
  fusestep_report c{};
  c.impl_kind = 7;
  c.outcome = FUSESTEP_OUTCOME_NONE;
  c.loss_scale = 1.0;
  c.stop_reason = FUSESTEP_STOP_REASON_NONE;
  c.loss = HUGE_VAL;
  c.projected_gradient_norm = HUGE_VAL;
  return c;
}

fusestep_tensor_norms fusestep_default_tensor_norms() {
  fusestep_tensor_norms c{};
  c.impl_kind = 8;
  return c;
}

fusestep_trust_ratio fusestep_default_trust_ratio() {
  fusestep_trust_ratio c{};
  c.impl_kind = 9;
  c.ratio = 1.0;
  return c;
}

fusestep_load_result fusestep_default_load_result() {
  fusestep_load_result c{};
  c.impl_kind = 10;
  return c;
}

fusestep_adam fusestep_default_adam() {
  fusestep_adam c{};
  c.impl_kind = 11;
  c.lr = 0.001;
  c.beta1 = 0.9;
  c.beta2 = 0.999;
  c.eps = 1e-8;
  c.decoupled_decay = true;
  c.bias_correction = true;
  return c;
}

fusestep_broyden fusestep_default_broyden() {
  fusestep_broyden c{};
  c.impl_kind = 12;
  c.tolerance = 1e-8;
  return c;
}

fusestep_lamb fusestep_default_lamb() {
  fusestep_lamb c{};
  c.impl_kind = 13;
  c.lr = 0.001;
  c.beta1 = 0.9;
  c.beta2 = 0.999;
  c.eps = 1e-6;
  c.bias_correction = true;
  c.norm_of_master = true;
  return c;
}

fusestep_lbfgs fusestep_default_lbfgs() {
  fusestep_lbfgs c{};
  c.impl_kind = 14;
  c.history_size = 10;
  c.tolerance = 1e-8;
  return c;
}

fusestep_lion fusestep_default_lion() {
  fusestep_lion c{};
  c.impl_kind = 15;
  c.lr = 0.0001;
  c.beta1 = 0.9;
  c.beta2 = 0.99;
  return c;
}

fusestep_muon fusestep_default_muon() {
  fusestep_muon c{};
  c.impl_kind = 16;
  c.lr = 0.001;
  c.momentum = 0.95;
  c.nesterov = true;
  c.ns_a = 3.4445;
  c.ns_b = -4.775;
  c.ns_c = 2.0315;
  c.eps = 1e-7;
  c.ns_steps = 5;
  c.adjust_lr = FUSESTEP_ADJUST_ORIGINAL;
  c.products = FUSESTEP_PRODUCTS_AUTOMATIC;
  return c;
}

fusestep_schedule_free fusestep_default_schedule_free() {
  fusestep_schedule_free c{};
  c.impl_kind = 17;
  c.lr = 0.0025;
  c.beta1 = 0.9;
  c.beta2 = 0.999;
  c.eps = 1e-8;
  c.weight_lr_power = 2.0;
  return c;
}

fusestep_sgd fusestep_default_sgd() {
  fusestep_sgd c{};
  c.impl_kind = 18;
  c.lr = 0.001;
  return c;
}

fusestep_soap fusestep_default_soap() {
  fusestep_soap c{};
  c.impl_kind = 19;
  c.lr = 0.003;
  c.beta1 = 0.95;
  c.beta2 = 0.95;
  c.eps = 1e-8;
  c.shampoo_beta = 0.95;
  c.precondition_frequency = 10;
  c.max_block_size = 1024;
  c.bias_correction = true;
  return c;
}

// end generated
