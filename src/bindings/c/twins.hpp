// SPDX-License-Identifier: Apache-2.0
#pragma once

// Pairs each field of a struct of fusestep.h with the one that it stands for in C++.

#include <fusestep/fusestep.h>
#include <fusestep/fusestep.hpp>

namespace fusestep::detail {

template <class CStruct>
inline constexpr CStruct (*defaults_of)() = nullptr;

// begin generated in_c.twins
template <>
inline constexpr auto defaults_of<fusestep_group_options> = &fusestep_default_group_options;
void pair_fields(fusestep_group_options& c, GroupOptions& cpp, const auto& pair) {
  pair("schedule_decay", c.schedule_decay, cpp.schedule.decay);
  pair("schedule_warmup_steps", c.schedule_warmup_steps, cpp.schedule.warmup_steps);
  pair("schedule_total_steps", c.schedule_total_steps, cpp.schedule.total_steps);
  pair("schedule_final_factor", c.schedule_final_factor, cpp.schedule.final_factor);
  pair("schedule_power", c.schedule_power, cpp.schedule.power);
  pair("schedule_stable_steps", c.schedule_stable_steps, cpp.schedule.stable_steps);
  pair("lower_bound", c.lower_bound, cpp.lower_bound);
  pair("upper_bound", c.upper_bound, cpp.upper_bound);
  pair("master", c.master, cpp.master);
  pair("moments", c.moments, cpp.moments);
  if (pair.has(c.average, cpp.average)) {
    pair("average_decay", c.average_decay, cpp.average->decay);
    pair("average_warmup", c.average_warmup, cpp.average->warmup);
  }
  pair("master_follows_weight", c.master_follows_weight, cpp.master_follows_weight);
}

template <>
inline constexpr auto defaults_of<fusestep_tensor_options> = &fusestep_default_tensor_options;
void pair_fields(fusestep_tensor_options& c, TensorOptions& cpp, const auto& pair) {
  pair("use_weight_decay", c.use_weight_decay, cpp.use_weight_decay);
  pair("use_trust_ratio", c.use_trust_ratio, cpp.use_trust_ratio);
  pair("matrices", c.matrices, cpp.matrices);
}

template <>
inline constexpr auto defaults_of<fusestep_options> = &fusestep_default_options;
void pair_fields(fusestep_options& c, Options& cpp, const auto& pair) {
  pair("clip_norm", c.clip_norm, cpp.clip_norm);
  if (pair.has(c.loss_scaling, cpp.loss_scaling)) {
    pair("loss_scaling_initial", c.loss_scaling_initial, cpp.loss_scaling->initial);
    pair("loss_scaling_dynamic", c.loss_scaling_dynamic, cpp.loss_scaling->dynamic);
    pair("loss_scaling_growth", c.loss_scaling_growth, cpp.loss_scaling->growth);
    pair("loss_scaling_backoff", c.loss_scaling_backoff, cpp.loss_scaling->backoff);
    pair("loss_scaling_interval", c.loss_scaling_interval, cpp.loss_scaling->interval);
    pair("loss_scaling_hysteresis", c.loss_scaling_hysteresis, cpp.loss_scaling->hysteresis);
    pair("loss_scaling_floor", c.loss_scaling_floor, cpp.loss_scaling->floor);
  }
  pair("skip_non_finite", c.skip_non_finite, cpp.skip_non_finite);
  pair("accumulation_calls", c.accumulation_calls, cpp.accumulation.calls);
  pair("accumulation_mean", c.accumulation_mean, cpp.accumulation.mean);
  pair("accumulation_in_gradient_type", c.accumulation_in_gradient_type,
       cpp.accumulation.in_gradient_type);
  pair("seed", c.seed, cpp.seed);
  pair("clip_eps", c.clip_eps, cpp.clip_eps);
}

template <>
inline constexpr auto defaults_of<fusestep_step_options> = &fusestep_default_step_options;
void pair_fields(fusestep_step_options& c, StepOptions& cpp, const auto& pair) {
  pair("gradient_multiplier", c.gradient_multiplier, cpp.gradient_multiplier);
  pair("last_in_window", c.last_in_window, cpp.last_in_window);
  pair("tensor_norms", c.tensor_norms, cpp.tensor_norms);
  pair("zero_grad", c.zero_grad, cpp.zero_grad);
}

#if FUSESTEP_HAS_MPI
template <>
inline constexpr auto defaults_of<fusestep_sharding> = &fusestep_default_sharding;
void pair_fields(fusestep_sharding& c, Sharding& cpp, const auto& pair) {
  pair("reduction", c.reduction, cpp.reduction);
  pair("clip_before_reduction", c.clip_before_reduction, cpp.clip_before_reduction);
  pair("ranks_per_node", c.ranks_per_node, cpp.ranks_per_node);
  pair("broadcast_weights", c.broadcast_weights, cpp.broadcast_weights);
  pair("transport", c.transport, cpp.transport);
  pair("gpu_aware_mpi", c.gpu_aware_mpi, cpp.gpu_aware_mpi);
  pair("overlap", c.overlap, cpp.overlap);
  pair("reduce_each_call", c.reduce_each_call, cpp.reduce_each_call);
}
#endif

#if FUSESTEP_HAS_HDF5
template <>
inline constexpr auto defaults_of<fusestep_checkpoint_options> =
    &fusestep_default_checkpoint_options;
void pair_fields(fusestep_checkpoint_options& c, Folder& cpp, const auto& pair) {
  pair("keep", c.keep, cpp.keep);
}
void pair_fields(fusestep_checkpoint_options& c, SaveOptions& cpp, const auto& pair) {
  pair("writers", c.writers, cpp.writers);
  pair("allow_non_finite", c.allow_non_finite, cpp.allow_non_finite);
}
void pair_fields(fusestep_checkpoint_options& c, LoadOptions& cpp, const auto& pair) {
  pair("restore", c.restore, cpp.restore);
  pair("allow_missing", c.allow_missing, cpp.allow_missing);
  pair("allow_extra", c.allow_extra, cpp.allow_extra);
}
#endif

template <>
inline constexpr auto defaults_of<fusestep_report> = &fusestep_default_report;
void pair_fields(fusestep_report& c, Report& cpp, const auto& pair) {
  pair("outcome", c.outcome, cpp.outcome);
  pair("applied", c.applied, cpp.applied);
  pair("loss_scale_at_floor", c.loss_scale_at_floor, cpp.loss_scale_at_floor);
  pair("steps", c.steps, cpp.steps);
  pair("skips", c.skips, cpp.skips);
  pair("window_calls", c.window_calls, cpp.window_calls);
  pair("gradient_norm", c.gradient_norm, cpp.gradient_norm);
  pair("loss_scale", c.loss_scale, cpp.loss_scale);
  pair("finished", c.finished, cpp.finished);
  pair("stop_reason", c.stop_reason, cpp.stop_reason);
  pair("loss", c.loss, cpp.loss);
  pair("projected_gradient_norm", c.projected_gradient_norm, cpp.projected_gradient_norm);
  pair("iterations", c.iterations, cpp.iterations);
  pair("evaluations", c.evaluations, cpp.evaluations);
}

template <>
inline constexpr auto defaults_of<fusestep_tensor_norms> = &fusestep_default_tensor_norms;
void pair_fields(fusestep_tensor_norms& c, TensorNorms& cpp, const auto& pair) {
  pair("gradient", c.gradient, cpp.gradient);
  pair("weight", c.weight, cpp.weight);
  pair("update", c.update, cpp.update);
  pair("lost_elements", c.lost_elements, cpp.lost_elements);
}

template <>
inline constexpr auto defaults_of<fusestep_trust_ratio> = &fusestep_default_trust_ratio;
void pair_fields(fusestep_trust_ratio& c, TrustRatio& cpp, const auto& pair) {
  pair("weight_norm", c.weight_norm, cpp.weight_norm);
  pair("update_norm", c.update_norm, cpp.update_norm);
  pair("ratio", c.ratio, cpp.ratio);
}

#if FUSESTEP_HAS_HDF5
template <>
inline constexpr auto defaults_of<fusestep_load_result> = &fusestep_default_load_result;
void pair_fields(fusestep_load_result& c, LoadResult& cpp, const auto& pair) {
  pair("loaded", c.loaded, cpp.loaded);
  pair("missing", c.missing, cpp.missing);
  pair("extra", c.extra, cpp.extra);
  pair("encoded_again", c.encoded_again, cpp.encoded_again);
  pair("passed_over", c.passed_over, cpp.passed_over);
  pair("replaced_settings", c.replaced_settings, cpp.replaced_settings);
  pair("from_first_rank", c.from_first_rank, cpp.from_first_rank);
}
#endif

template <>
inline constexpr auto defaults_of<fusestep_adam> = &fusestep_default_adam;
void pair_fields(fusestep_adam& c, Adam& cpp, const auto& pair) {
  pair("lr", c.lr, cpp.lr);
  pair("beta1", c.beta1, cpp.beta1);
  pair("beta2", c.beta2, cpp.beta2);
  pair("eps", c.eps, cpp.eps);
  pair("weight_decay", c.weight_decay, cpp.weight_decay);
  pair("decoupled_decay", c.decoupled_decay, cpp.decoupled_decay);
  pair("bias_correction", c.bias_correction, cpp.bias_correction);
  pair("amsgrad", c.amsgrad, cpp.amsgrad);
}

template <>
inline constexpr auto defaults_of<fusestep_broyden> = &fusestep_default_broyden;
void pair_fields(fusestep_broyden& c, Broyden& cpp, const auto& pair) {
  pair("tolerance", c.tolerance, cpp.tolerance);
  pair("max_evaluations", c.max_evaluations, cpp.max_evaluations);
}

template <>
inline constexpr auto defaults_of<fusestep_lamb> = &fusestep_default_lamb;
void pair_fields(fusestep_lamb& c, Lamb& cpp, const auto& pair) {
  pair("lr", c.lr, cpp.lr);
  pair("beta1", c.beta1, cpp.beta1);
  pair("beta2", c.beta2, cpp.beta2);
  pair("eps", c.eps, cpp.eps);
  pair("weight_decay", c.weight_decay, cpp.weight_decay);
  pair("bias_correction", c.bias_correction, cpp.bias_correction);
  pair("norm_of_master", c.norm_of_master, cpp.norm_of_master);
}

template <>
inline constexpr auto defaults_of<fusestep_lbfgs> = &fusestep_default_lbfgs;
void pair_fields(fusestep_lbfgs& c, Lbfgs& cpp, const auto& pair) {
  pair("history_size", c.history_size, cpp.history_size);
  pair("narrow_history", c.narrow_history, cpp.narrow_history);
  pair("tolerance", c.tolerance, cpp.tolerance);
  pair("max_evaluations", c.max_evaluations, cpp.max_evaluations);
}

template <>
inline constexpr auto defaults_of<fusestep_lion> = &fusestep_default_lion;
void pair_fields(fusestep_lion& c, Lion& cpp, const auto& pair) {
  pair("lr", c.lr, cpp.lr);
  pair("beta1", c.beta1, cpp.beta1);
  pair("beta2", c.beta2, cpp.beta2);
  pair("weight_decay", c.weight_decay, cpp.weight_decay);
}

template <>
inline constexpr auto defaults_of<fusestep_muon> = &fusestep_default_muon;
void pair_fields(fusestep_muon& c, Muon& cpp, const auto& pair) {
  pair("lr", c.lr, cpp.lr);
  pair("weight_decay", c.weight_decay, cpp.weight_decay);
  pair("momentum", c.momentum, cpp.momentum);
  pair("nesterov", c.nesterov, cpp.nesterov);
  pair("ns_a", c.ns_a, cpp.ns_a);
  pair("ns_b", c.ns_b, cpp.ns_b);
  pair("ns_c", c.ns_c, cpp.ns_c);
  pair("eps", c.eps, cpp.eps);
  pair("ns_steps", c.ns_steps, cpp.ns_steps);
  pair("adjust_lr", c.adjust_lr, cpp.adjust_lr);
  pair("ns_schedule", c.ns_schedule, cpp.ns_schedule);
  pair("products", c.products, cpp.products);
}

template <>
inline constexpr auto defaults_of<fusestep_schedule_free> = &fusestep_default_schedule_free;
void pair_fields(fusestep_schedule_free& c, ScheduleFree& cpp, const auto& pair) {
  pair("lr", c.lr, cpp.lr);
  pair("beta1", c.beta1, cpp.beta1);
  pair("beta2", c.beta2, cpp.beta2);
  pair("eps", c.eps, cpp.eps);
  pair("weight_decay", c.weight_decay, cpp.weight_decay);
  pair("warmup_steps", c.warmup_steps, cpp.warmup_steps);
  pair("r", c.r, cpp.r);
  pair("weight_lr_power", c.weight_lr_power, cpp.weight_lr_power);
}

template <>
inline constexpr auto defaults_of<fusestep_sgd> = &fusestep_default_sgd;
void pair_fields(fusestep_sgd& c, Sgd& cpp, const auto& pair) {
  pair("lr", c.lr, cpp.lr);
  pair("momentum", c.momentum, cpp.momentum);
  pair("dampening", c.dampening, cpp.dampening);
  pair("weight_decay", c.weight_decay, cpp.weight_decay);
  pair("nesterov", c.nesterov, cpp.nesterov);
}

template <>
inline constexpr auto defaults_of<fusestep_soap> = &fusestep_default_soap;
void pair_fields(fusestep_soap& c, Soap& cpp, const auto& pair) {
  pair("lr", c.lr, cpp.lr);
  pair("beta1", c.beta1, cpp.beta1);
  pair("beta2", c.beta2, cpp.beta2);
  pair("eps", c.eps, cpp.eps);
  pair("weight_decay", c.weight_decay, cpp.weight_decay);
  pair("shampoo_beta", c.shampoo_beta, cpp.shampoo_beta);
  pair("precondition_frequency", c.precondition_frequency, cpp.precondition_frequency);
  pair("max_block_size", c.max_block_size, cpp.max_block_size);
  pair("kl", c.kl, cpp.kl);
  pair("bias_correction", c.bias_correction, cpp.bias_correction);
}

#define FUSESTEP_C_RULES(F)    \
  F(Adam, fusestep_adam)       \
  F(Broyden, fusestep_broyden) \
  F(Lamb, fusestep_lamb)       \
  F(Lbfgs, fusestep_lbfgs)     \
  F(Lion, fusestep_lion)       \
  F(Muon, fusestep_muon)       \
  F(ScheduleFree, fusestep_schedule_free) F(Sgd, fusestep_sgd) F(Soap, fusestep_soap)
// end generated

}  // namespace fusestep::detail
