/* SPDX-License-Identifier: Apache-2.0 */
#ifndef FUSESTEP_FUSESTEP_H
#define FUSESTEP_FUSESTEP_H

/** @file
 * FuseStep for C99 and later. Calls and fields mean what those of the same names do in C++. A call
 * that fails has changed nothing, unless it is a load whose error text says otherwise. The first
 * optimizer starts Kokkos if nobody has. One thread at a time may use a handle. A call on a handle
 * that has been destroyed fails with an error.
 *
 * Get each struct of settings or results from its function, such as fusestep_default_adam(), and
 * then change fields. Where a call takes options, NULL means the defaults.
 *
 * With sharding, a call marked "Local" involves only the calling rank. All ranks must make every
 * other call on the optimizer together. */

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, bugprone-macro-parentheses) */
#include <fusestep/version.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/** What a call returns. After a failure, fusestep_last_error() says why. */
typedef enum fusestep_status {
  FUSESTEP_OK = 0,
  FUSESTEP_ERROR = 1,         /**< the call was refused, or could not be carried out */
  FUSESTEP_UNSUPPORTED = 2,   /**< this build lacks MPI, HDF5 or a device */
  FUSESTEP_INTERNAL_ERROR = 3 /**< any other exception from the library or Kokkos */
} fusestep_status;

/** Returns why this thread's latest failed call failed. The text lasts until its next failure. */
const char* fusestep_last_error(void);
/** Returns the version of the linked library, as "major.minor.patch". */
const char* fusestep_version(void);
/** Returns several lines for a bug report: the version, commit, backend and optional parts. */
const char* fusestep_build_info(void);
/** Finalises Kokkos if FuseStep started it, so that Kokkos tools write their results. Destroy every
 * optimizer first. None can be made afterwards. */
fusestep_status fusestep_finalize(void);

/* Arrays */

/** The types of an array's elements, for `type` in fusestep_array. */
enum {
  FUSESTEP_FLOAT32,
  FUSESTEP_FLOAT64,
  FUSESTEP_FLOAT16,
  FUSESTEP_BFLOAT16,
  FUSESTEP_INT32,
  FUSESTEP_INT64,
  FUSESTEP_COMPLEX64,  /**< two floats */
  FUSESTEP_COMPLEX128, /**< two doubles */
  FUSESTEP_INT8,
  FUSESTEP_INT16,
  FUSESTEP_UINT8,
  FUSESTEP_UINT16,
  FUSESTEP_UINT32,
  FUSESTEP_UINT64,
  FUSESTEP_BOOL,     /**< one byte, for a mask; anything but 0 is true */
  FUSESTEP_LOGICAL32 /**< the same in four bytes, as Fortran has it */
};
/** The most axes that an array may have. */
enum { FUSESTEP_MAX_RANK = 8 };

/** Describes an array of yours, whose memory must outlive the optimizer's use of it. The array is
 * dense unless you call fusestep_set_strides(). */
typedef struct fusestep_array {
  void* data;
  int type; /**< such as FUSESTEP_FLOAT32 */
  int rank; /**< the number of axes */
  int64_t shape[FUSESTEP_MAX_RANK];
  bool column_major;   /**< the first index runs fastest, as in Fortran */
  bool on_device;      /**< it is in the memory of Kokkos's default execution space */
  int64_t reserved[4]; /**< must start as zeros, as any initialiser leaves them */
  int64_t impl_byte_strides[FUSESTEP_MAX_RANK];
} fusestep_array;

/** Gives an array strides: the distance in elements between neighbours on each axis. Set its type
 * and rank first. `column_major` is then ignored, and `data` is the first element's address. */
fusestep_status fusestep_set_strides(fusestep_array* array, const int64_t* strides);

/* Settings */

/** The kinds of struct, for `kind` in fusestep_header. */
enum {
  FUSESTEP_OPTIONS = 1,
  FUSESTEP_GROUP_OPTIONS,
  FUSESTEP_TENSOR_OPTIONS,
  FUSESTEP_STEP_OPTIONS,
  FUSESTEP_SHARDING,
  FUSESTEP_CHECKPOINT_OPTIONS,
  FUSESTEP_REPORT,
  FUSESTEP_LOAD_RESULT,
  FUSESTEP_TENSOR_NORMS,
  FUSESTEP_TRUST_RATIO
};

/** Starts every struct of settings or results, so that a later library can add fields. The struct's
 * `fusestep_default_` function fills it. */
typedef struct fusestep_header {
  size_t size;
  int64_t kind;
} fusestep_header;

/** Sets a struct's fields to their defaults. Its header must be set already. The
 * `fusestep_default_` functions call this for you. */
fusestep_status fusestep_fill_defaults(void* settings);

/* Defines the function fusestep_default_<name>(). */
#define FUSESTEP_DEFAULTS(name, KIND)                           \
  static inline fusestep_##name fusestep_default_##name(void) { \
    static fusestep_##name zeros;                               \
    fusestep_##name settings = zeros;                           \
    settings.header.size = sizeof(settings);                    \
    settings.header.kind = KIND;                                \
    fusestep_fill_defaults(&settings);                          \
    return settings;                                            \
  }

/** Muon's factors on the learning rate, for `adjust_lr` in fusestep_muon. */
enum {
  FUSESTEP_ADJUST_ORIGINAL,
  FUSESTEP_ADJUST_MATCH_RMS_ADAMW,
  FUSESTEP_ADJUST_SPECTRAL_UNCLAMPED,
  FUSESTEP_ADJUST_NONE
};

/* begin generated rules: cmake/RuleBindings.cmake writes them from rules.hpp */
/** The `kind` in the header of a fusestep_adam. */
enum { FUSESTEP_ADAM = 100 };
/** The settings of Adam. By default its weight decay is decoupled, as in AdamW. */
typedef struct fusestep_adam {
  fusestep_header header;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  /** Decay the weight directly (AdamW). If false, the decay is added to the gradient (L2). */
  bool decoupled_decay;
  bool bias_correction;
  /** Use the running maximum of the second moment. Fixed once the group is in an optimizer. */
  bool amsgrad;
} fusestep_adam;
FUSESTEP_DEFAULTS(adam, FUSESTEP_ADAM)

/** The `kind` in the header of a fusestep_lion. */
enum { FUSESTEP_LION = 101 };
/** The settings of Lion, which moves each weight by the sign of its momentum. */
typedef struct fusestep_lion {
  fusestep_header header;
  double lr;
  double beta1;
  double beta2;
  double weight_decay;
} fusestep_lion;
FUSESTEP_DEFAULTS(lion, FUSESTEP_LION)

/** The `kind` in the header of a fusestep_lamb. */
enum { FUSESTEP_LAMB = 102 };
/** The settings of LAMB, which scales Adam's update by a trust ratio for each tensor. */
typedef struct fusestep_lamb {
  fusestep_header header;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool bias_correction;
  /** For 16-bit weights, take the trust ratio from the master's norm, not the weight's. */
  bool norm_of_master;
} fusestep_lamb;
FUSESTEP_DEFAULTS(lamb, FUSESTEP_LAMB)

/** The `kind` in the header of a fusestep_sgd. */
enum { FUSESTEP_SGD = 103 };
/** The settings of stochastic gradient descent with momentum, as in PyTorch. */
typedef struct fusestep_sgd {
  fusestep_header header;
  double lr;
  /** The share of the moment that each step keeps, in [0, 1]. */
  double momentum;
  /** The share of the gradient that is left out of the moment, in [0, 1]. */
  double dampening;
  double weight_decay;
  bool nesterov;
} fusestep_sgd;
FUSESTEP_DEFAULTS(sgd, FUSESTEP_SGD)

/** The `kind` in the header of a fusestep_muon. */
enum { FUSESTEP_MUON = 104 };
/** The settings of Muon, which orthogonalises each matrix's update. It needs Kokkos Kernels. */
typedef struct fusestep_muon {
  fusestep_header header;
  double lr;
  double weight_decay;
  /** The share of the moment that each step keeps, in [0, 1). */
  double momentum;
  bool nesterov;
  /** The first of the three coefficients of the Newton-Schulz iteration. */
  double ns_a;
  double ns_b;
  double ns_c;
  /** A matrix is divided by its norm, or by this if that is larger. It must be above 0. */
  double eps;
  /** The number of iterations, below 100. A captured graph keeps the number that it had. */
  int64_t ns_steps;
  /** Chooses a factor on the learning rate that depends on the matrix's shape. */
  int adjust_lr;
  /** The three coefficients for each iteration. Three zeros stand for ns_a, ns_b and ns_c. */
  double ns_schedule[16][3];
} fusestep_muon;
FUSESTEP_DEFAULTS(muon, FUSESTEP_MUON)

/* end generated */

/** The curves of a schedule, for `schedule_decay` in fusestep_group_options. */
enum {
  FUSESTEP_DECAY_CONSTANT,
  FUSESTEP_DECAY_LINEAR,
  FUSESTEP_DECAY_COSINE,
  FUSESTEP_DECAY_POLYNOMIAL
};
/** How 16-bit weights keep small updates, for `master` in fusestep_group_options. */
enum {
  FUSESTEP_MASTER_FLOAT32,
  FUSESTEP_MASTER_REMAINDER,
  FUSESTEP_MASTER_STOCHASTIC_ROUNDING,
  FUSESTEP_MASTER_NONE
};
/** The precisions of moments, for `moments` in fusestep_group_options. */
enum { FUSESTEP_MOMENTS_FULL, FUSESTEP_MOMENTS_INT8, FUSESTEP_MOMENTS_BFLOAT16 };

/** A group's settings apart from its rule: the schedule of its learning rate, bounds on its
 * weights, the precision of its state, and averaging. */
typedef struct fusestep_group_options {
  fusestep_header header;
  int schedule_decay;
  int64_t schedule_warmup_steps, schedule_total_steps;
  double schedule_final_factor, schedule_power;
  double lower_bound, upper_bound;
  int master, moments;
  int64_t schedule_stable_steps;
  double average_decay;
  bool average; /**< keep a moving average of each weight */
  bool average_warmup;
  bool master_follows_weight; /**< with false, a step undoes your edits of 16-bit weights */
} fusestep_group_options;
FUSESTEP_DEFAULTS(group_options, FUSESTEP_GROUP_OPTIONS)

/** The settings of one tensor. `lower_bound`, `upper_bound` and `step_factor` are each NULL, or an
 * array with a number for each cell of the weight. */
typedef struct fusestep_tensor_options {
  fusestep_header header;
  bool use_weight_decay, use_trust_ratio;
  /** If not 0, the array is this rank's block of a tensor that is divided along its first axis, and
   * this is the length of that whole axis. */
  int64_t piece_global_extent;
  int64_t piece_offset; /**< where the block starts on that axis, counted from 0 */
  /** If not 0, the array is a block of a tensor with this many axes, and `piece_global_shape` and
   * `piece_offsets` place it. Use this or `piece_global_extent`. */
  int64_t piece_axes;
  int64_t piece_global_shape[FUSESTEP_MAX_RANK], piece_offsets[FUSESTEP_MAX_RANK];
  const fusestep_array *lower_bound, *upper_bound, *step_factor;
} fusestep_tensor_options;
FUSESTEP_DEFAULTS(tensor_options, FUSESTEP_TENSOR_OPTIONS)

/** The settings of a whole optimizer: clipping, loss scaling, accumulation and the device. */
typedef struct fusestep_options {
  fusestep_header header;
  double clip_norm; /**< the norm that gradients are clipped to; 0 means no clipping */
  bool skip_non_finite;
  bool on_device; /**< run on the device, even if no weight is there yet */
  bool loss_scaling;
  bool loss_scaling_dynamic;
  double loss_scaling_initial, loss_scaling_growth, loss_scaling_backoff, loss_scaling_floor;
  int64_t loss_scaling_interval, loss_scaling_hysteresis;
  int64_t accumulation_calls;
  bool accumulation_mean, accumulation_in_gradient_type;
  int64_t seed;
  /** The GPU, as its runtime numbers it. -1 means the one that holds the weights. */
  int64_t device_id;
  /** A cudaStream_t, a hipStream_t or the address of an in-order `sycl::queue`, which must outlive
   * the optimizer. With 0, the library uses a stream of its own, and each call waits for its work.
   */
  intptr_t stream;
  double clip_eps;
} fusestep_options;
FUSESTEP_DEFAULTS(options, FUSESTEP_OPTIONS)

/** How the ranks' gradients are combined, for `reduction` in fusestep_sharding. */
enum { FUSESTEP_REDUCTION_MEAN, FUSESTEP_REDUCTION_SUM, FUSESTEP_REDUCTION_ALREADY_REDUCED };
/** How data travels between ranks, for `transport` in fusestep_sharding. */
enum { FUSESTEP_TRANSPORT_AUTOMATIC, FUSESTEP_TRANSPORT_NCCL, FUSESTEP_TRANSPORT_TREE };
/** A value for `ranks_per_node` that groups the ranks which share a machine's memory. */
enum { FUSESTEP_FROM_MACHINE = -1 };

/** Makes an optimizer data-parallel: each rank keeps and updates its share of the state. */
typedef struct fusestep_sharding {
  fusestep_header header;
  int64_t comm; /**< the communicator's Fortran handle: `MPI_Comm_c2f(comm)` */
  int reduction, transport;
  /** How many ranks share one replica of the state: a number, 0 for all, or
   * FUSESTEP_FROM_MACHINE. */
  int ranks_per_node;
  bool clip_before_reduction, broadcast_weights;
  int64_t gpu_aware_mpi; /**< 1 if MPI accepts device memory, 0 if not, -1 to ask it */
  bool overlap, reduce_each_call;
} fusestep_sharding;
FUSESTEP_DEFAULTS(sharding, FUSESTEP_SHARDING)

/** The options of one step. `loss_scale` and `overflow` are each NULL, or an array of one number:
 * your own loss scale, and a flag that skips the step if it is not 0. */
typedef struct fusestep_step_options {
  fusestep_header header;
  double gradient_multiplier;
  bool last_in_window;
  bool impl_padding[7]; /* where the first release's struct ends */
  bool tensor_norms;
  const fusestep_array *loss_scale, *overflow;
  /** The stream for this step and the calls up to the next, given as in fusestep_options. 0 means
   * the optimizer's stream. */
  intptr_t stream;
  bool zero_grad;
} fusestep_step_options;
FUSESTEP_DEFAULTS(step_options, FUSESTEP_STEP_OPTIONS)

/** What a load takes from the file, for `restore` in fusestep_checkpoint_options. */
enum { FUSESTEP_RESTORE_EVERYTHING, FUSESTEP_RESTORE_WEIGHTS, FUSESTEP_RESTORE_STATE };

/** The options of a save or a load. A load fails if the program's settings have changed since the
 * save, unless you choose the program's with `keep_settings`, or the file's with `take_settings`.
 */
typedef struct fusestep_checkpoint_options {
  fusestep_header header;
  bool folder;  /**< the path is a folder of numbered checkpoints, not one file */
  int64_t keep; /**< how many of the run's newest files a save leaves in a folder */
  int restore;  /**< such as FUSESTEP_RESTORE_WEIGHTS */
  bool keep_settings, allow_missing, allow_extra;
  bool impl_padding[1]; /* where the first release's struct ends */
  bool background;      /**< a save copies the state and returns; a thread writes it */
  int64_t writers;      /**< the most ranks that write the file; 0 means one on each node */
  bool take_settings;
  bool allow_non_finite; /**< a save to one file takes state that holds NaN, to look at it */
} fusestep_checkpoint_options;
FUSESTEP_DEFAULTS(checkpoint_options, FUSESTEP_CHECKPOINT_OPTIONS)

/** What the latest step did, for `outcome` in fusestep_report. */
enum {
  FUSESTEP_OUTCOME_NONE,
  FUSESTEP_OUTCOME_APPLIED,
  FUSESTEP_OUTCOME_ACCUMULATING,
  FUSESTEP_OUTCOME_SKIPPED,
  FUSESTEP_OUTCOME_MEASURED
};

/** What the latest step did, and the optimizer's running counts. See fusestep_get_report(). */
typedef struct fusestep_report {
  fusestep_header header;
  int outcome;
  bool applied, loss_scale_at_floor;
  int64_t steps, skips, window_calls;
  double gradient_norm, loss_scale;
} fusestep_report;
FUSESTEP_DEFAULTS(report, FUSESTEP_REPORT)

/** The 2-norms of one tensor's gradient, weight and update. See fusestep_get_tensor_norms(). */
typedef struct fusestep_tensor_norms {
  fusestep_header header;
  double gradient, weight, update;
  int64_t lost_elements;
} fusestep_tensor_norms;
FUSESTEP_DEFAULTS(tensor_norms, FUSESTEP_TENSOR_NORMS)

/** The norms and the trust ratio of one LAMB tensor. See fusestep_get_trust_ratio(). */
typedef struct fusestep_trust_ratio {
  fusestep_header header;
  double weight_norm, update_norm, ratio;
} fusestep_trust_ratio;
FUSESTEP_DEFAULTS(trust_ratio, FUSESTEP_TRUST_RATIO)

/** What a load found. `missing`, `extra` and `encoded_again` count the tensors that the file lacks,
 * that only the file has, and whose moments may have been rounded. fusestep_get_text() gives their
 * names. */
typedef struct fusestep_load_result {
  fusestep_header header;
  bool loaded; /**< false only for a folder that holds no checkpoint yet */
  int64_t missing, extra, encoded_again;
  int64_t passed_over;       /**< how many newer files in the folder were damaged */
  int64_t replaced_settings; /**< how many of the program's settings the file's have replaced */
  int64_t from_first_rank;   /**< how many entries differed between ranks, and are now rank 0's */
} fusestep_load_result;
FUSESTEP_DEFAULTS(load_result, FUSESTEP_LOAD_RESULT)

#undef FUSESTEP_DEFAULTS

/* Groups */

/** A handle to named tensors that share one rule. A group is only a description. An optimizer
 * checks and copies it, after which you may destroy it. */
typedef struct fusestep_group fusestep_group;

/** Makes an empty group. `rule` points to a rule's settings, such as a fusestep_adam. */
fusestep_status fusestep_group_create(fusestep_group** group, const char* name, const void* rule,
                                      const fusestep_group_options* options);
/** Adds a tensor to a group. With NULL for the gradient, the tensor has none until
 * fusestep_rebind() gives it one. */
fusestep_status fusestep_group_add(fusestep_group* group, const char* name,
                                   const fusestep_array* weight, const fusestep_array* gradient,
                                   const fusestep_tensor_options* options);
/** Frees a group. Your arrays are not touched. */
void fusestep_group_destroy(fusestep_group* group);

/* Optimizers */

/** A handle to an optimizer, which updates your weights and owns the state that this needs. */
typedef struct fusestep_optimizer fusestep_optimizer;

/** Checks the groups, and makes an optimizer for them. NULL for `sharding` means one process. */
fusestep_status fusestep_create(fusestep_optimizer** optimizer, fusestep_group* const* groups,
                                size_t group_count, const fusestep_options* options,
                                const fusestep_sharding* sharding);
/** Frees an optimizer and its state, after waiting for its save in the background. */
void fusestep_destroy(fusestep_optimizer* optimizer);

/** Updates the weights from the current gradients. With accumulation, it adds the gradients to a
 * sum, and only the last call of each window of `accumulation_calls` calls updates. The calls
 * before that are local, unless the sharding has `reduce_each_call`. */
fusestep_status fusestep_step(fusestep_optimizer* optimizer, const fusestep_step_options* options);
/** Does the first half of a step: it measures the gradients, so that the report has their norm.
 * Leave them unchanged until fusestep_apply(). */
fusestep_status fusestep_measure(fusestep_optimizer* optimizer,
                                 const fusestep_step_options* options);
/** Does the second half of a step, after fusestep_measure(). It clips by `gradient_norm`, or by the
 * measured norm if that is NULL. `veto` skips the step. */
fusestep_status fusestep_apply(fusestep_optimizer* optimizer, const double* gradient_norm,
                               bool veto);
/** Ends an accumulation window early, and updates the weights from its sum. The current gradients
 * are not added. Does nothing if no window is open. */
fusestep_status fusestep_close_window(fusestep_optimizer* optimizer,
                                      const fusestep_step_options* options);
/** Sets options for the next step only, for a step that is replayed from a graph. Local. */
fusestep_status fusestep_set_next_step(fusestep_optimizer* optimizer, double gradient_multiplier,
                                       bool last_in_window);
/** Fills all gradients with zeros. Local. */
fusestep_status fusestep_zero_grad(fusestep_optimizer* optimizer);
/** Waits until the optimizer's work on the device has ended, and all weights have arrived.
 * Local. */
fusestep_status fusestep_wait(fusestep_optimizer* optimizer);
/** Waits for the latest step, and fills `report`, which must come from fusestep_default_report().
 * Local. */
fusestep_status fusestep_get_report(fusestep_optimizer* optimizer, fusestep_report* report);
/** Waits for the latest step, which must have had `tensor_norms` in its options, and gives one
 * tensor's norms. `norms` must come from fusestep_default_tensor_norms(). Local. */
fusestep_status fusestep_get_tensor_norms(fusestep_optimizer* optimizer, const char* tensor,
                                          fusestep_tensor_norms* norms);
/** Waits for the latest step, and gives the trust ratio of a tensor that LAMB updates. `ratio` must
 * come from fusestep_default_trust_ratio(). Local. */
fusestep_status fusestep_get_trust_ratio(fusestep_optimizer* optimizer, const char* tensor,
                                         fusestep_trust_ratio* ratio);

/** The lists that fusestep_get_text() reads. The first belongs to the report. The others describe
 * the latest save or load that succeeded, and name only this optimizer's tensors. */
enum {
  FUSESTEP_TEXT_NON_FINITE_TENSOR,  /**< the first tensor whose gradient was not finite */
  FUSESTEP_TEXT_PATH,               /**< the file's path */
  FUSESTEP_TEXT_FOREGROUND_REASON,  /**< why a save could not use the background */
  FUSESTEP_TEXT_MISSING,            /**< tensors that the file lacks */
  FUSESTEP_TEXT_EXTRA,              /**< tensors that only the file has */
  FUSESTEP_TEXT_ENCODED_AGAIN,      /**< tensors whose moments may have been rounded */
  FUSESTEP_TEXT_PASSED_OVER_PATH,   /**< damaged files that the load skipped */
  FUSESTEP_TEXT_PASSED_OVER_REASON, /**< what is wrong with each of those */
  FUSESTEP_TEXT_REPLACED_SETTING,   /**< settings that the file's have replaced, with both values */
  FUSESTEP_TEXT_FROM_FIRST_RANK /**< entries that differed between ranks, and are now rank 0's */
};

/** Gives entry `index`, counted from 0, of a list such as FUSESTEP_TEXT_MISSING, or NULL past its
 * end. The text lasts until the next call on this optimizer. Local. */
fusestep_status fusestep_get_text(fusestep_optimizer* optimizer, int list, size_t index,
                                  const char** text);

/** With `overlap` in the sharding, starts to reduce these tensors' gradients in the background.
 * Leave them unchanged until the next step returns. Local. */
fusestep_status fusestep_gradients_ready(fusestep_optimizer* optimizer, const char* const* tensors,
                                         size_t tensor_count);
/** With `overlap` in the sharding, waits until these tensors' new weights have arrived. Call it
 * after a step, before you use them. NULL for the list waits for all weights. Local. */
fusestep_status fusestep_wait_for_weights(fusestep_optimizer* optimizer, const char* const* tensors,
                                          size_t tensor_count);

/** Adds a group of tensors to an optimizer. Their step counts start at 0. */
fusestep_status fusestep_add_group(fusestep_optimizer* optimizer, const fusestep_group* group);
/** Marks a tensor as having a gradient or not. Steps leave a tensor without one untouched.
 * Local. */
fusestep_status fusestep_set_has_gradient(fusestep_optimizer* optimizer, const char* tensor,
                                          bool has_gradient);
/** Gives a tensor new arrays, and keeps its state. A NULL weight keeps the current one. A NULL
 * gradient marks the tensor as having none. Local. */
fusestep_status fusestep_rebind(fusestep_optimizer* optimizer, const char* tensor,
                                const fusestep_array* weight, const fusestep_array* gradient);
/** Rebinds several tensors at once, so they may also swap arrays with each other. NULL for
 * `weights` or `gradients` stands for a list of NULLs. Local. */
fusestep_status fusestep_rebind_several(fusestep_optimizer* optimizer, const char* const* tensors,
                                        const fusestep_array* const* weights,
                                        const fusestep_array* const* gradients,
                                        size_t tensor_count);

/** Gives the settings of a group's rule. `rule` must come from that rule's function, such as
 * fusestep_default_adam(). Local. */
fusestep_status fusestep_get_rule(fusestep_optimizer* optimizer, const char* group, void* rule);
/** Gives a group's options. `options` must come from fusestep_default_group_options(). Local. */
fusestep_status fusestep_get_group_options(fusestep_optimizer* optimizer, const char* group,
                                           fusestep_group_options* options);
/** Gives a group's learning rate for the next step: its `lr` times the schedule's factor. Local. */
fusestep_status fusestep_get_scheduled_learning_rate(fusestep_optimizer* optimizer,
                                                     const char* group, double* lr);
/** Changes a group's options. Those that decide what state is kept cannot change. */
fusestep_status fusestep_set_group_options(fusestep_optimizer* optimizer, const char* group,
                                           const fusestep_group_options* options);
/** Changes the settings of a group's rule. It must stay the same kind of rule. */
fusestep_status fusestep_set_rule(fusestep_optimizer* optimizer, const char* group,
                                  const void* rule);
/** Sets the `lr` of a group's rule. The schedule still multiplies it. */
fusestep_status fusestep_set_learning_rate(fusestep_optimizer* optimizer, const char* group,
                                           double lr);
/** Sets the norm that gradients are clipped to; infinity clips nothing. The optimizer must have
 * been made with `clip_norm`, `loss_scaling` or `skip_non_finite`. */
fusestep_status fusestep_set_clip_norm(fusestep_optimizer* optimizer, double clip_norm);
/** Sets the loss scale. It needs `loss_scaling`, and fails while an accumulation window is open. */
fusestep_status fusestep_set_loss_scale(fusestep_optimizer* optimizer, double scale);
/** Copies the loss scale to an array of one float or double, without waiting. Local. */
fusestep_status fusestep_copy_loss_scale(fusestep_optimizer* optimizer,
                                         const fusestep_array* destination);
/** Sets the count of applied steps, which drives the schedules. */
fusestep_status fusestep_set_steps(fusestep_optimizer* optimizer, int64_t steps);

/** The arrays kept for a tensor, for fusestep_read_state() and fusestep_write_state(). */
enum {
  FUSESTEP_STATE_FIRST_MOMENT,
  FUSESTEP_STATE_SECOND_MOMENT,
  FUSESTEP_STATE_MAX_SECOND_MOMENT,
  FUSESTEP_STATE_MASTER,
  FUSESTEP_STATE_AVERAGE
};

/** Copies an array of a tensor's state to `destination`, which has the tensor's shape. It holds
 * double for fp64 weights, and otherwise float. */
fusestep_status fusestep_read_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                    const fusestep_array* destination);
/** Overwrites an array of a tensor's state. Writing the master also sets the weight. */
fusestep_status fusestep_write_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                     const fusestep_array* source);
/** Gives the number of updates that a tensor has had. Local. */
fusestep_status fusestep_get_step_count(fusestep_optimizer* optimizer, const char* tensor,
                                        int64_t* count);
/** Sets a tensor's count of updates, which bias correction uses. */
fusestep_status fusestep_set_step_count(fusestep_optimizer* optimizer, const char* tensor,
                                        int64_t count);
/** Resets a tensor's moments and step count, and restarts its average. Its master stays. */
fusestep_status fusestep_reset_state(fusestep_optimizer* optimizer, const char* tensor);
/** Rebuilds all masters from the 16-bit weights. Only a group without `master_follows_weight`
 * needs it, after you have overwritten weights. Local. */
fusestep_status fusestep_refresh_masters(fusestep_optimizer* optimizer);
/** Does what fusestep_refresh_masters() does, for one tensor. Local. */
fusestep_status fusestep_refresh_master(fusestep_optimizer* optimizer, const char* tensor);

/** Puts each average in its weight's place, for evaluation. A second call restores the weights
 * exactly. Between the two, steps, saves and loads fail. */
fusestep_status fusestep_swap_averages(fusestep_optimizer* optimizer);

/* Checkpoints */

/** Makes an array of your own part of every later save and load, except loads of weights alone.
 * NULL for the array detaches it. Local. */
fusestep_status fusestep_attach(fusestep_optimizer* optimizer, const char* name,
                                const fusestep_array* array);

/** Sets an integer of your own, such as the epoch, which every later save includes. A load replaces
 * it with the file's, and adds the values that only the file has. Local. */
fusestep_status fusestep_set_integer(fusestep_optimizer* optimizer, const char* name,
                                     int64_t value);
/** Sets a real number of your own, which is saved and loaded as by fusestep_set_integer().
 * Local. */
fusestep_status fusestep_set_real(fusestep_optimizer* optimizer, const char* name, double value);
/** Sets a string of your own, which is saved and loaded as by fusestep_set_integer(). Local. */
fusestep_status fusestep_set_string(fusestep_optimizer* optimizer, const char* name,
                                    const char* value);
/** Removes a number or string of your own, so that later saves leave it out. Local. */
fusestep_status fusestep_remove_value(fusestep_optimizer* optimizer, const char* name);
/** Gives an integer of your own that was set or loaded. Local. */
fusestep_status fusestep_get_integer(fusestep_optimizer* optimizer, const char* name,
                                     int64_t* value);
/** Gives a real number of your own that was set or loaded. Local. */
fusestep_status fusestep_get_real(fusestep_optimizer* optimizer, const char* name, double* value);
/** Gives a string of your own that was set or loaded. It lasts until it is replaced. Local. */
fusestep_status fusestep_get_string(fusestep_optimizer* optimizer, const char* name,
                                    const char** value);

/** Declares that each rank saves and loads its own value or array of this name. A load on another
 * number of ranks then fails, and names it. Local. */
fusestep_status fusestep_set_per_rank(fusestep_optimizer* optimizer, const char* name,
                                      bool is_per_rank);
/** Declares that the attached array of this name is this rank's block of a global array. Offsets
 * count from 0. With 0 axes, it is no longer a block. Local. */
fusestep_status fusestep_set_piece(fusestep_optimizer* optimizer, const char* name, size_t axes,
                                   const int64_t* global_shape, const int64_t* offsets);
/** Sets an MPI-IO hint for every later save. NULL for the value removes it. Local. */
fusestep_status fusestep_set_hint(fusestep_optimizer* optimizer, const char* key,
                                  const char* value);

/** Writes the weights, the state and your own entries to a checkpoint. Even after a crash, the path
 * holds either the complete old file or the complete new one. */
fusestep_status fusestep_save(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options);
/** Verifies a checkpoint and then loads it, on any number of ranks. `result` is NULL, or comes from
 * fusestep_default_load_result(). */
fusestep_status fusestep_load(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options,
                              fusestep_load_result* result);
/** Writes only the weights, as fp64 or fp32. Load such a file with FUSESTEP_RESTORE_WEIGHTS. */
fusestep_status fusestep_export_weights(fusestep_optimizer* optimizer, const char* path);
/** Waits until a save in the background is on the disk, and returns its error if it failed. Saves
 * and loads call this first. */
fusestep_status fusestep_wait_for_save(fusestep_optimizer* optimizer);

/** Saves several optimizers in one file, each under a name. Your own entries are taken from the
 * first optimizer, which is also the one to give to fusestep_wait_for_save(). */
fusestep_status fusestep_save_several(fusestep_optimizer* const* optimizers,
                                      const char* const* names, size_t count, const char* path,
                                      const fusestep_checkpoint_options* options);
/** Loads several optimizers from one file, by name. Your own entries go to the first optimizer. */
fusestep_status fusestep_load_several(fusestep_optimizer* const* optimizers,
                                      const char* const* names, size_t count, const char* path,
                                      const fusestep_checkpoint_options* options,
                                      fusestep_load_result* result);
/** Writes only the weights of several optimizers to one file, each under a name. */
fusestep_status fusestep_export_weights_several(fusestep_optimizer* const* optimizers,
                                                const char* const* names, size_t count,
                                                const char* path);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, bugprone-macro-parentheses) */

#endif
