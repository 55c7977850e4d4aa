/* SPDX-License-Identifier: Apache-2.0 */
#ifndef FUSESTEP_FUSESTEP_H
#define FUSESTEP_FUSESTEP_H

/* FuseStep for C99 and later. Calls and fields mean what those of the same names do in C++; see
 * docs/c-and-fortran.md. A call that fails has changed nothing, but for a load whose text says
 * otherwise. The first optimizer starts Kokkos if nobody has. One thread at a time may use a
 * handle. */

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, bugprone-macro-parentheses) */
#include <fusestep/version.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fusestep_status {
  FUSESTEP_OK = 0,
  FUSESTEP_ERROR = 1,         /* the call was refused, or could not be carried out */
  FUSESTEP_UNSUPPORTED = 2,   /* this build lacks MPI, HDF5 or a device */
  FUSESTEP_INTERNAL_ERROR = 3 /* anything else that the library or Kokkos raised */
} fusestep_status;

/* Why this thread's latest failed call failed. Valid until its next one. */
const char* fusestep_last_error(void);
const char* fusestep_version(void);
/* Several lines for a bug report: the version, the commit, the backend and the optional parts. */
const char* fusestep_build_info(void);
/* Finalises Kokkos if FuseStep started it, so that its tools write their results. Every optimizer
 * must have been destroyed, and none can be made afterwards. */
fusestep_status fusestep_finalize(void);

/* Arrays */

enum {
  FUSESTEP_FLOAT32,
  FUSESTEP_FLOAT64,
  FUSESTEP_FLOAT16,
  FUSESTEP_BFLOAT16,
  FUSESTEP_INT32,
  FUSESTEP_INT64,
  FUSESTEP_COMPLEX64, /* two floats */
  FUSESTEP_COMPLEX128,
  FUSESTEP_INT8,
  FUSESTEP_INT16,
  FUSESTEP_UINT8,
  FUSESTEP_UINT16,
  FUSESTEP_UINT32,
  FUSESTEP_UINT64
};
enum { FUSESTEP_MAX_RANK = 8 };

/* Describes memory of the caller's, which must outlive the optimizer's use of it. It is dense,
 * unless it is given strides. */
typedef struct fusestep_array {
  void* data;
  int type;
  int rank;
  int64_t shape[FUSESTEP_MAX_RANK];
  bool column_major;   /* the first index runs fastest, as in Fortran */
  bool on_device;      /* in the memory of Kokkos's default execution space, not the host's */
  int64_t reserved[4]; /* zeros, as any initialiser leaves them */
  int64_t impl_byte_strides[FUSESTEP_MAX_RANK];
} fusestep_array;

/* For an array whose type and rank are set: copies the distances, in elements, between neighbours
 * on each axis. They replace `column_major`, and `data` is the address of the first element. */
fusestep_status fusestep_set_strides(fusestep_array* array, const int64_t* strides);

/* Settings. Each struct starts with its size and kind, so that a later library can add fields.
 * Get one from its function, such as fusestep_default_adam(), and then change fields. Where a call
 * takes options, NULL means the defaults. */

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

typedef struct fusestep_header {
  size_t size;
  int64_t kind;
} fusestep_header;

/* Fills the fields of a struct whose header is set. */
fusestep_status fusestep_fill_defaults(void* settings);

#define FUSESTEP_DEFAULTS(name, KIND)                           \
  static inline fusestep_##name fusestep_default_##name(void) { \
    static fusestep_##name zeros;                               \
    fusestep_##name settings = zeros;                           \
    settings.header.size = sizeof(settings);                    \
    settings.header.kind = KIND;                                \
    fusestep_fill_defaults(&settings);                          \
    return settings;                                            \
  }

enum {
  FUSESTEP_ADJUST_ORIGINAL,
  FUSESTEP_ADJUST_MATCH_RMS_ADAMW,
  FUSESTEP_ADJUST_SPECTRAL_UNCLAMPED,
  FUSESTEP_ADJUST_NONE
};

/* begin generated rules: cmake/RuleBindings.cmake writes them from rules.hpp */
enum { FUSESTEP_ADAM = 100 };
typedef struct fusestep_adam {
  fusestep_header header;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool decoupled_decay;
  bool bias_correction;
  bool amsgrad;
} fusestep_adam;
FUSESTEP_DEFAULTS(adam, FUSESTEP_ADAM)

enum { FUSESTEP_LION = 101 };
typedef struct fusestep_lion {
  fusestep_header header;
  double lr;
  double beta1;
  double beta2;
  double weight_decay;
} fusestep_lion;
FUSESTEP_DEFAULTS(lion, FUSESTEP_LION)

enum { FUSESTEP_LAMB = 102 };
typedef struct fusestep_lamb {
  fusestep_header header;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool bias_correction;
  bool norm_of_master;
} fusestep_lamb;
FUSESTEP_DEFAULTS(lamb, FUSESTEP_LAMB)

enum { FUSESTEP_SGD = 103 };
typedef struct fusestep_sgd {
  fusestep_header header;
  double lr;
  double momentum;
  double dampening;
  double weight_decay;
  bool nesterov;
} fusestep_sgd;
FUSESTEP_DEFAULTS(sgd, FUSESTEP_SGD)

enum { FUSESTEP_MUON = 104 };
typedef struct fusestep_muon {
  fusestep_header header;
  double lr;
  double weight_decay;
  double momentum;
  bool nesterov;
  double ns_a;
  double ns_b;
  double ns_c;
  double eps;
  int64_t ns_steps;
  int adjust_lr;
  double ns_schedule[16][3];
} fusestep_muon;
FUSESTEP_DEFAULTS(muon, FUSESTEP_MUON)

/* end generated */

enum {
  FUSESTEP_DECAY_CONSTANT,
  FUSESTEP_DECAY_LINEAR,
  FUSESTEP_DECAY_COSINE,
  FUSESTEP_DECAY_POLYNOMIAL
};
enum {
  FUSESTEP_MASTER_FLOAT32,
  FUSESTEP_MASTER_REMAINDER,
  FUSESTEP_MASTER_STOCHASTIC_ROUNDING,
  FUSESTEP_MASTER_NONE
};
enum { FUSESTEP_MOMENTS_FULL, FUSESTEP_MOMENTS_INT8, FUSESTEP_MOMENTS_BFLOAT16 };

typedef struct fusestep_group_options {
  fusestep_header header;
  int schedule_decay;
  int64_t schedule_warmup_steps, schedule_total_steps;
  double schedule_final_factor, schedule_power;
  double lower_bound, upper_bound;
  int master, moments;
  int64_t schedule_stable_steps;
  double average_decay;
  bool average; /* keep an average of each weight */
  bool average_warmup;
  bool master_follows_weight; /* the caller may edit 16-bit weights between steps */
} fusestep_group_options;
FUSESTEP_DEFAULTS(group_options, FUSESTEP_GROUP_OPTIONS)

typedef struct fusestep_tensor_options {
  fusestep_header header;
  bool use_weight_decay, use_trust_ratio;
  /* Unless 0, the array is this rank's piece of a tensor whose first axis is so long. */
  int64_t piece_global_extent;
  int64_t piece_offset; /* on that axis, from 0 */
  /* In place of those two. Unless 0, the array is a block of a tensor with so many axes. */
  int64_t piece_axes;
  int64_t piece_global_shape[FUSESTEP_MAX_RANK], piece_offsets[FUSESTEP_MAX_RANK];
  const fusestep_array *lower_bound, *upper_bound, *step_factor; /* for each cell, or NULL */
} fusestep_tensor_options;
FUSESTEP_DEFAULTS(tensor_options, FUSESTEP_TENSOR_OPTIONS)

typedef struct fusestep_options {
  fusestep_header header;
  double clip_norm; /* 0 stands for none */
  bool skip_non_finite;
  bool on_device; /* run on Kokkos's default execution space, even if no weight is there yet */
  bool loss_scaling;
  bool loss_scaling_dynamic;
  double loss_scaling_initial, loss_scaling_growth, loss_scaling_backoff, loss_scaling_floor;
  int64_t loss_scaling_interval, loss_scaling_hysteresis;
  int64_t accumulation_calls;
  bool accumulation_mean, accumulation_in_gradient_type;
  int64_t seed;
  /* The GPU, as its runtime numbers it. -1 means the one that holds the weights. */
  int64_t device_id;
  /* A cudaStream_t, a hipStream_t or the address of an in-order sycl::queue, which must outlive the
   * optimizer. 0 means a stream of the library's. */
  intptr_t stream;
  double clip_eps;
} fusestep_options;
FUSESTEP_DEFAULTS(options, FUSESTEP_OPTIONS)

enum { FUSESTEP_REDUCTION_MEAN, FUSESTEP_REDUCTION_SUM, FUSESTEP_REDUCTION_ALREADY_REDUCED };
enum {
  FUSESTEP_TRANSPORT_PAIRWISE,
  FUSESTEP_TRANSPORT_COLLECTIVES,
  FUSESTEP_TRANSPORT_AUTOMATIC,
  FUSESTEP_TRANSPORT_NCCL
};
enum { FUSESTEP_FROM_MACHINE = -1 };

typedef struct fusestep_flat_storage fusestep_flat_storage;

typedef struct fusestep_sharding {
  fusestep_header header;
  int64_t comm; /* the Fortran handle: MPI_Comm_c2f(comm) */
  int reduction, transport;
  int ranks_per_node; /* 0 for all ranks, or FUSESTEP_FROM_MACHINE */
  bool clip_before_reduction, hierarchical, broadcast_weights;
  int64_t gpu_aware_mpi; /* 1 if MPI takes device memory, 0 if not, -1 to ask it */
  bool overlap, reduce_each_call;
  const fusestep_flat_storage* storage;
} fusestep_sharding;
FUSESTEP_DEFAULTS(sharding, FUSESTEP_SHARDING)

typedef struct fusestep_step_options {
  fusestep_header header;
  double gradient_multiplier;
  bool last_in_window;
  bool impl_padding[7]; /* where the first release's struct ends */
  bool tensor_norms;
  const fusestep_array *loss_scale, *overflow; /* one number each, or NULL */
  intptr_t stream; /* as in fusestep_options, until the next step; 0 means the optimizer's */
  bool zero_grad;
} fusestep_step_options;
FUSESTEP_DEFAULTS(step_options, FUSESTEP_STEP_OPTIONS)

enum { FUSESTEP_RESTORE_EVERYTHING, FUSESTEP_RESTORE_WEIGHTS, FUSESTEP_RESTORE_STATE };

typedef struct fusestep_checkpoint_options {
  fusestep_header header;
  bool folder;  /* the path is a folder of numbered checkpoints, not one file */
  int64_t keep; /* how many of the newest a save leaves in a folder */
  int restore;  /* this and the next three are for loading */
  bool keep_settings, allow_missing, allow_extra;
  bool impl_padding[1]; /* where the first release's struct ends */
  bool background;      /* a save copies the state, and a thread writes it */
  int64_t writers;      /* so many ranks at most write the file; 0 means one on each node */
} fusestep_checkpoint_options;
FUSESTEP_DEFAULTS(checkpoint_options, FUSESTEP_CHECKPOINT_OPTIONS)

enum {
  FUSESTEP_OUTCOME_NONE,
  FUSESTEP_OUTCOME_APPLIED,
  FUSESTEP_OUTCOME_ACCUMULATING,
  FUSESTEP_OUTCOME_SKIPPED,
  FUSESTEP_OUTCOME_MEASURED
};

typedef struct fusestep_report {
  fusestep_header header;
  int outcome;
  bool applied, loss_scale_at_floor;
  int64_t steps, skips, window_calls;
  double gradient_norm, loss_scale;
} fusestep_report;
FUSESTEP_DEFAULTS(report, FUSESTEP_REPORT)

typedef struct fusestep_tensor_norms {
  fusestep_header header;
  double gradient, weight, update;
  int64_t lost_elements;
} fusestep_tensor_norms;
FUSESTEP_DEFAULTS(tensor_norms, FUSESTEP_TENSOR_NORMS)

typedef struct fusestep_trust_ratio {
  fusestep_header header;
  double weight_norm, update_norm, ratio;
} fusestep_trust_ratio;
FUSESTEP_DEFAULTS(trust_ratio, FUSESTEP_TRUST_RATIO)

typedef struct fusestep_load_result {
  fusestep_header header;
  bool loaded;                           /* false only for a folder that holds no checkpoint yet */
  int64_t missing, extra, encoded_again; /* counts of tensors */
  int64_t passed_over;                   /* a folder's newer files that are damaged */
} fusestep_load_result;
FUSESTEP_DEFAULTS(load_result, FUSESTEP_LOAD_RESULT)

#undef FUSESTEP_DEFAULTS

/* Flat storage. Allocates the arrays that the two lists describe, which are dense and real, and
 * sets their `data`. The options say on which device. */
fusestep_status fusestep_flat_storage_create(fusestep_flat_storage** storage,
                                             fusestep_array* const* weights,
                                             fusestep_array* const* gradients, size_t tensor_count,
                                             int64_t alignment, const fusestep_options* options);
/* The memory lives on while an optimizer has the storage in its sharding. */
void fusestep_flat_storage_destroy(fusestep_flat_storage* storage);

/* Groups. A group is a description, checked when an optimizer copies it in; it can be destroyed
 * after that. `rule` points to a rule's settings, such as a fusestep_adam. */

typedef struct fusestep_group fusestep_group;

fusestep_status fusestep_group_create(fusestep_group** group, const char* name, const void* rule,
                                      const fusestep_group_options* options);
/* With NULL for the gradient, the tensor has none until fusestep_rebind gives it one. */
fusestep_status fusestep_group_add(fusestep_group* group, const char* name,
                                   const fusestep_array* weight, const fusestep_array* gradient,
                                   const fusestep_tensor_options* options);
void fusestep_group_destroy(fusestep_group* group);

/* Optimizers. With sharding, calls are collective as they are in C++. */

typedef struct fusestep_optimizer fusestep_optimizer;

/* NULL for `sharding` means one process. */
fusestep_status fusestep_create(fusestep_optimizer** optimizer, fusestep_group* const* groups,
                                size_t group_count, const fusestep_options* options,
                                const fusestep_sharding* sharding);
void fusestep_destroy(fusestep_optimizer* optimizer);

fusestep_status fusestep_step(fusestep_optimizer* optimizer, const fusestep_step_options* options);
fusestep_status fusestep_measure(fusestep_optimizer* optimizer,
                                 const fusestep_step_options* options);
/* NULL for `gradient_norm` keeps the measured one. */
fusestep_status fusestep_apply(fusestep_optimizer* optimizer, const double* gradient_norm,
                               bool veto);
fusestep_status fusestep_close_window(fusestep_optimizer* optimizer,
                                      const fusestep_step_options* options);
fusestep_status fusestep_set_next_step(fusestep_optimizer* optimizer, double gradient_multiplier,
                                       bool last_in_window);
fusestep_status fusestep_zero_grad(fusestep_optimizer* optimizer);
/* Returns once the optimizer's work on the device has ended, and all weights have come. Local. */
fusestep_status fusestep_wait(fusestep_optimizer* optimizer);
/* Waits for the step. `report` comes from fusestep_default_report(). */
fusestep_status fusestep_get_report(fusestep_optimizer* optimizer, fusestep_report* report);
/* Likewise, after a step with `tensor_norms`. `norms` comes from fusestep_default_tensor_norms().
 */
fusestep_status fusestep_get_tensor_norms(fusestep_optimizer* optimizer, const char* tensor,
                                          fusestep_tensor_norms* norms);
/* Likewise, for a tensor of LAMB's. */
fusestep_status fusestep_get_trust_ratio(fusestep_optimizer* optimizer, const char* tensor,
                                         fusestep_trust_ratio* ratio);

enum {
  FUSESTEP_TEXT_NON_FINITE_TENSOR, /* of the report */
  /* The rest are of the latest save or load that succeeded. Each of its optimizers lists its own
   * tensors. */
  FUSESTEP_TEXT_PATH,
  FUSESTEP_TEXT_FOREGROUND_REASON,
  FUSESTEP_TEXT_MISSING,
  FUSESTEP_TEXT_EXTRA,
  FUSESTEP_TEXT_ENCODED_AGAIN,
  FUSESTEP_TEXT_PASSED_OVER_PATH,
  FUSESTEP_TEXT_PASSED_OVER_REASON
};

/* Gives entry `index`, from 0, of one of these lists, or NULL past its end. The text is valid until
 * the next call on this optimizer. Local. */
fusestep_status fusestep_get_text(fusestep_optimizer* optimizer, int list, size_t index,
                                  const char** text);

/* For `overlap` in fusestep_sharding. Local. NULL in place of the list waits for all weights. */
fusestep_status fusestep_gradients_ready(fusestep_optimizer* optimizer, const char* const* tensors,
                                         size_t tensor_count);
fusestep_status fusestep_wait_for_weights(fusestep_optimizer* optimizer, const char* const* tensors,
                                          size_t tensor_count);

fusestep_status fusestep_add_group(fusestep_optimizer* optimizer, const fusestep_group* group);
fusestep_status fusestep_set_has_gradient(fusestep_optimizer* optimizer, const char* tensor,
                                          bool has_gradient);
/* A NULL weight keeps the present one. A NULL gradient marks the tensor as having none. */
fusestep_status fusestep_rebind(fusestep_optimizer* optimizer, const char* tensor,
                                const fusestep_array* weight, const fusestep_array* gradient);
/* The same for several tensors at once, which may then trade places. A NULL list stands for a
 * list of NULLs. */
fusestep_status fusestep_rebind_several(fusestep_optimizer* optimizer, const char* const* tensors,
                                        const fusestep_array* const* weights,
                                        const fusestep_array* const* gradients,
                                        size_t tensor_count);

/* `rule` and `options` come from their fusestep_default_ functions. */
fusestep_status fusestep_get_rule(fusestep_optimizer* optimizer, const char* group, void* rule);
fusestep_status fusestep_get_group_options(fusestep_optimizer* optimizer, const char* group,
                                           fusestep_group_options* options);
fusestep_status fusestep_get_scheduled_learning_rate(fusestep_optimizer* optimizer,
                                                     const char* group, double* lr);
fusestep_status fusestep_set_group_options(fusestep_optimizer* optimizer, const char* group,
                                           const fusestep_group_options* options);
fusestep_status fusestep_set_rule(fusestep_optimizer* optimizer, const char* group,
                                  const void* rule);
fusestep_status fusestep_set_learning_rate(fusestep_optimizer* optimizer, const char* group,
                                           double lr);
fusestep_status fusestep_set_clip_norm(fusestep_optimizer* optimizer, double clip_norm);
fusestep_status fusestep_set_loss_scale(fusestep_optimizer* optimizer, double scale);
fusestep_status fusestep_copy_loss_scale(fusestep_optimizer* optimizer,
                                         const fusestep_array* destination);
fusestep_status fusestep_set_steps(fusestep_optimizer* optimizer, int64_t steps);

enum {
  FUSESTEP_STATE_FIRST_MOMENT,
  FUSESTEP_STATE_SECOND_MOMENT,
  FUSESTEP_STATE_MAX_SECOND_MOMENT,
  FUSESTEP_STATE_MASTER,
  FUSESTEP_STATE_AVERAGE
};

fusestep_status fusestep_read_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                    const fusestep_array* destination);
fusestep_status fusestep_write_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                     const fusestep_array* source);
fusestep_status fusestep_get_step_count(fusestep_optimizer* optimizer, const char* tensor,
                                        int64_t* count);
fusestep_status fusestep_set_step_count(fusestep_optimizer* optimizer, const char* tensor,
                                        int64_t count);
fusestep_status fusestep_reset_state(fusestep_optimizer* optimizer, const char* tensor);
fusestep_status fusestep_refresh_masters(fusestep_optimizer* optimizer);
fusestep_status fusestep_refresh_master(fusestep_optimizer* optimizer, const char* tensor);

fusestep_status fusestep_swap_averages(fusestep_optimizer* optimizer);

/* Checkpoints */

/* Makes an array of the caller's own, such as the epoch, part of every later save, and of
 * every load but those of weights alone. NULL undoes that. */
fusestep_status fusestep_attach(fusestep_optimizer* optimizer, const char* name,
                                const fusestep_array* array);

/* The caller's own numbers and strings, which join every later save. A load replaces them with the
 * file's, and adds those that were not set. A string that is got lasts until it is replaced. */
fusestep_status fusestep_set_integer(fusestep_optimizer* optimizer, const char* name,
                                     int64_t value);
fusestep_status fusestep_set_real(fusestep_optimizer* optimizer, const char* name, double value);
fusestep_status fusestep_set_string(fusestep_optimizer* optimizer, const char* name,
                                    const char* value);
fusestep_status fusestep_remove_value(fusestep_optimizer* optimizer, const char* name);
fusestep_status fusestep_get_integer(fusestep_optimizer* optimizer, const char* name,
                                     int64_t* value);
fusestep_status fusestep_get_real(fusestep_optimizer* optimizer, const char* name, double* value);
fusestep_status fusestep_get_string(fusestep_optimizer* optimizer, const char* name,
                                    const char** value);

/* Declares that each rank saves and loads its own value or array of this name. A load on another
 * number of ranks then fails, and names it. */
fusestep_status fusestep_set_per_rank(fusestep_optimizer* optimizer, const char* name,
                                      bool is_per_rank);
/* Declares that the array of this name is this rank's block of a global one. Offsets count from 0.
 * With 0 axes, it is shared again. */
fusestep_status fusestep_set_piece(fusestep_optimizer* optimizer, const char* name, size_t axes,
                                   const int64_t* global_shape, const int64_t* offsets);
/* An MPI-IO hint for every later save. NULL removes it. */
fusestep_status fusestep_set_hint(fusestep_optimizer* optimizer, const char* key,
                                  const char* value);

fusestep_status fusestep_save(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options);
/* `result` is NULL, or comes from fusestep_default_load_result(). */
fusestep_status fusestep_load(fusestep_optimizer* optimizer, const char* path,
                              const fusestep_checkpoint_options* options,
                              fusestep_load_result* result);
fusestep_status fusestep_export_weights(fusestep_optimizer* optimizer, const char* path);
/* Returns once a save in the background is durable, or with its error. Saves and loads call it. */
fusestep_status fusestep_wait_for_save(fusestep_optimizer* optimizer);

/* The same for several optimizers in one file, each under a name. The first of them has the arrays
 * and values of the caller's, and the save in the background. */
fusestep_status fusestep_save_several(fusestep_optimizer* const* optimizers,
                                      const char* const* names, size_t count, const char* path,
                                      const fusestep_checkpoint_options* options);
fusestep_status fusestep_load_several(fusestep_optimizer* const* optimizers,
                                      const char* const* names, size_t count, const char* path,
                                      const fusestep_checkpoint_options* options,
                                      fusestep_load_result* result);
fusestep_status fusestep_export_several(fusestep_optimizer* const* optimizers,
                                        const char* const* names, size_t count, const char* path);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, readability-identifier-naming, bugprone-macro-parentheses) */

#endif
