// SPDX-License-Identifier: Apache-2.0
#pragma once

// For each struct, a macro that calls F with the name of each field that Python has too.

// begin generated in_cpp.lists
#define FUSESTEP_FIELDS_OF_Schedule(F) \
  F(decay) F(warmup_steps) F(total_steps) F(final_factor) F(power) F(stable_steps)
#define FUSESTEP_FIELDS_OF_Average(F) F(decay) F(warmup)
#define FUSESTEP_FIELDS_OF_GroupOptions(F) \
  F(schedule) F(lower_bound) F(upper_bound) F(master) F(moments) F(average) F(master_follows_weight)
#define FUSESTEP_FIELDS_OF_TensorOptions(F) \
  F(use_weight_decay)                       \
  F(use_trust_ratio) F(piece) F(lower_bound) F(upper_bound) F(step_factor) F(matrices)
#define FUSESTEP_FIELDS_OF_LossScaling(F) \
  F(initial) F(dynamic) F(growth) F(backoff) F(interval) F(hysteresis) F(floor)
#define FUSESTEP_FIELDS_OF_Accumulation(F) F(calls) F(mean) F(in_gradient_type)
#define FUSESTEP_FIELDS_OF_Options(F) \
  F(clip_norm) F(loss_scaling) F(skip_non_finite) F(accumulation) F(seed) F(clip_eps)
#define FUSESTEP_FIELDS_OF_StepOptions(F) \
  F(gradient_multiplier)                  \
  F(last_in_window) F(loss_scale) F(overflow) F(tensor_norms) F(zero_grad) F(loss)
#define FUSESTEP_FIELDS_OF_Sharding(F) \
  F(reduction)                         \
  F(clip_before_reduction)             \
  F(ranks_per_node)                    \
  F(broadcast_weights) F(transport) F(gpu_aware_mpi) F(overlap) F(reduce_each_call)
#define FUSESTEP_FIELDS_OF_Folder(F) F(keep)
#define FUSESTEP_FIELDS_OF_SaveOptions(F) F(writers) F(allow_non_finite)
#define FUSESTEP_FIELDS_OF_LoadOptions(F) \
  F(restore) F(keep_settings) F(allow_missing) F(allow_extra)
#define FUSESTEP_FIELDS_OF_Report(F) \
  F(outcome)                         \
  F(applied)                         \
  F(loss_scale_at_floor)             \
  F(steps)                           \
  F(skips)                           \
  F(window_calls)                    \
  F(gradient_norm)                   \
  F(loss_scale)                      \
  F(finished) F(stop_reason) F(loss) F(projected_gradient_norm) F(iterations) F(evaluations)
#define FUSESTEP_FIELDS_OF_TensorNorms(F) F(gradient) F(weight) F(update) F(lost_elements)
#define FUSESTEP_FIELDS_OF_TrustRatio(F) F(weight_norm) F(update_norm) F(ratio)
#define FUSESTEP_FIELDS_OF_LoadResult(F) \
  F(loaded)                              \
  F(missing) F(extra) F(encoded_again) F(passed_over) F(replaced_settings) F(from_first_rank)
#define FUSESTEP_FIELDS_OF_Adam(F) \
  F(lr) F(beta1) F(beta2) F(eps) F(weight_decay) F(decoupled_decay) F(bias_correction) F(amsgrad)
#define FUSESTEP_FIELDS_OF_Broyden(F) F(tolerance) F(max_evaluations)
#define FUSESTEP_FIELDS_OF_Lamb(F) \
  F(lr) F(beta1) F(beta2) F(eps) F(weight_decay) F(bias_correction) F(norm_of_master)
#define FUSESTEP_FIELDS_OF_Lbfgs(F) \
  F(history_size) F(narrow_history) F(tolerance) F(max_evaluations)
#define FUSESTEP_FIELDS_OF_Lion(F) F(lr) F(beta1) F(beta2) F(weight_decay)
#define FUSESTEP_FIELDS_OF_Muon(F) \
  F(lr)                            \
  F(weight_decay)                  \
  F(momentum)                      \
  F(nesterov) F(ns_a) F(ns_b) F(ns_c) F(eps) F(ns_steps) F(adjust_lr) F(ns_schedule) F(products)
#define FUSESTEP_FIELDS_OF_ScheduleFree(F) \
  F(lr) F(beta1) F(beta2) F(eps) F(weight_decay) F(warmup_steps) F(r) F(weight_lr_power)
#define FUSESTEP_FIELDS_OF_Sgd(F) F(lr) F(momentum) F(dampening) F(weight_decay) F(nesterov)
#define FUSESTEP_FIELDS_OF_Soap(F) \
  F(lr)                            \
  F(beta1)                         \
  F(beta2)                         \
  F(eps)                           \
  F(weight_decay)                  \
  F(shampoo_beta) F(precondition_frequency) F(max_block_size) F(kl) F(bias_correction)
#define FUSESTEP_RULES(F) \
  F(Adam) F(Broyden) F(Lamb) F(Lbfgs) F(Lion) F(Muon) F(ScheduleFree) F(Sgd) F(Soap)
// end generated
