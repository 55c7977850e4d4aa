// SPDX-License-Identifier: Apache-2.0
#pragma once

// The rules that the bindings offer. Their fields have the same names in C++, C, Fortran and
// Python. A new rule needs two lines here, and its settings in fusestep.h, settings.f90 and
// _settings.py.

// clang-format off
#define FUSESTEP_ADAM_FIELDS(F) \
  F(lr) F(beta1) F(beta2) F(eps) F(weight_decay) F(decoupled_decay) F(bias_correction) F(amsgrad)
#define FUSESTEP_LION_FIELDS(F) F(lr) F(beta1) F(beta2) F(weight_decay)
#define FUSESTEP_LAMB_FIELDS(F) \
  F(lr) F(beta1) F(beta2) F(eps) F(weight_decay) F(bias_correction) F(norm_of_master)
#define FUSESTEP_SGD_FIELDS(F) F(lr) F(momentum) F(dampening) F(weight_decay) F(nesterov)
#define FUSESTEP_MUON_FIELDS(F) \
  F(lr) F(weight_decay) F(momentum) F(nesterov) F(ns_a) F(ns_b) F(ns_c) F(eps) F(ns_steps) \
  F(adjust_lr)

/// RULE(C++ struct, C struct, C kind, fields)
#define FUSESTEP_RULES(RULE) \
  RULE(Adam, fusestep_adam, FUSESTEP_ADAM, FUSESTEP_ADAM_FIELDS) \
  RULE(Lion, fusestep_lion, FUSESTEP_LION, FUSESTEP_LION_FIELDS) \
  RULE(Lamb, fusestep_lamb, FUSESTEP_LAMB, FUSESTEP_LAMB_FIELDS) \
  RULE(Sgd, fusestep_sgd, FUSESTEP_SGD, FUSESTEP_SGD_FIELDS) \
  RULE(Muon, fusestep_muon, FUSESTEP_MUON, FUSESTEP_MUON_FIELDS)
// clang-format on
