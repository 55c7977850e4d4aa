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
 * then change fields, except those that start with `impl_`. Where a call takes options, NULL means
 * the defaults.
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
 * optimizer and snapshot first. None can be made afterwards. */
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
  bool column_major; /**< the first index runs fastest, as in Fortran */
  bool on_device;    /**< it is in the memory of Kokkos's default execution space */
  /* These must start as zeros, as any initialiser leaves them. */
  int64_t impl_has_strides, impl_axis;
  int64_t impl_byte_strides[FUSESTEP_MAX_RANK];
} fusestep_array;

/** Gives an array strides: the distance in elements between neighbours on each axis. Set its type
 * and rank first. `column_major` is then ignored, and `data` is the first element's address. */
fusestep_status fusestep_set_strides(fusestep_array* array, const int64_t* strides);

/* Settings */

/* begin generated in_c.declarations */
/** The curve along which a schedule lowers the learning rate. */
enum {
  FUSESTEP_DECAY_CONSTANT,
  FUSESTEP_DECAY_LINEAR,
  FUSESTEP_DECAY_COSINE,
  FUSESTEP_DECAY_POLYNOMIAL
};

/** How 16-bit weights keep updates that are too small for 16 bits. A master is a full-precision
 * copy of the weight, which the rule updates. fp32 and fp64 weights ignore this choice. */
enum {
  /** An fp32 copy, which the weight is rounded from. */
  FUSESTEP_MASTER_FLOAT32,
  /** For bf16: 16 more bits that rebuild the fp32 master exactly. */
  FUSESTEP_MASTER_REMAINDER,
  /** For bf16: no master, and the update is rounded at random. */
  FUSESTEP_MASTER_STOCHASTIC_ROUNDING,
  /** No master, and the update is rounded to nearest. */
  FUSESTEP_MASTER_NONE
};

/** The precision in which a rule's moments are stored. */
enum {
  /** fp32, or fp64 for fp64 weights. */
  FUSESTEP_MOMENTS_FULL,
  /** 8-bit codes. Tensors under 4,096 elements and fp64 tensors keep full moments. */
  FUSESTEP_MOMENTS_INT8,
  /** bf16, rounded at random. fp64 tensors keep full moments. */
  FUSESTEP_MOMENTS_BFLOAT16
};

/** How Muon and SOAP see a tensor of three axes or more. */
enum {
  /** Four axes or more are a filter. Three are refused. */
  FUSESTEP_MATRICES_AUTOMATIC,
  /** The last two axes are a matrix, and the others count the matrices. */
  FUSESTEP_MATRICES_STACK,
  /** One matrix: the first axis against all the others. */
  FUSESTEP_MATRICES_FILTER,
  /** The stack's axes come last, as is usual in Fortran. The first two are a matrix. */
  FUSESTEP_MATRICES_STACK_LAST
};

/** How the ranks' gradients of the same tensor are combined. */
enum {
  FUSESTEP_REDUCTION_MEAN,
  FUSESTEP_REDUCTION_SUM,
  /** You have combined them: every rank holds the same gradient. */
  FUSESTEP_REDUCTION_ALREADY_REDUCED
};

/** How data travels between ranks. */
enum {
  /** `nccl` for ranks that each have a GPU, if that is on offer; otherwise `tree`. */
  FUSESTEP_TRANSPORT_AUTOMATIC,
  /** The collectives of NCCL or RCCL. */
  FUSESTEP_TRANSPORT_NCCL,
  /** Messages along a tree: within each node first, then among the nodes. */
  FUSESTEP_TRANSPORT_TREE
};

/** What a load takes from the file. */
enum {
  /** The weights and all state. */
  FUSESTEP_RESTORE_EVERYTHING,
  /** Only the weights. Masters are derived from them, and all other state stays. */
  FUSESTEP_RESTORE_WEIGHTS,
  /** Everything but the weights. */
  FUSESTEP_RESTORE_STATE
};

/** What the latest call to `step`, `measure`, `apply` or `close_window` did. */
enum {
  /** There has been no step yet. */
  FUSESTEP_OUTCOME_NONE,
  /** The weights were updated. */
  FUSESTEP_OUTCOME_APPLIED,
  /** The gradients were added to an accumulation window that is still open. */
  FUSESTEP_OUTCOME_ACCUMULATING,
  /** An overflow or a veto left weights, moments and schedules unchanged. */
  FUSESTEP_OUTCOME_SKIPPED,
  /** `measure` was called, and `apply` must follow. */
  FUSESTEP_OUTCOME_MEASURED
};

/** Why L-BFGS or Broyden has finished. */
enum {
  /** It has not. */
  FUSESTEP_STOP_REASON_NONE,
  /** The projected gradient has fallen to the rule's `tolerance`, and the steps are short. */
  FUSESTEP_STOP_REASON_CONVERGED,
  /** The rule's `max_evaluations` are used up. */
  FUSESTEP_STOP_REASON_EVALUATION_LIMIT,
  /** No lower loss could be found. The loss has reached its rounding or its noise, the gradient
   * is not that of the loss, or the weights' sizes differ too much. */
  FUSESTEP_STOP_REASON_STALLED,
  /** The evaluations kept failing, with a loss or a gradient that was not finite. */
  FUSESTEP_STOP_REASON_NON_FINITE
};

/** Names the most common arrays that the optimizer keeps for a tensor. Adam, LAMB and SOAP have
 * two moments, and AMSGrad has three. Lion, SGD and Muon have the first, and schedule-free
 * AdamW the second. */
enum {
  FUSESTEP_STATE_FIRST_MOMENT,
  FUSESTEP_STATE_SECOND_MOMENT,
  FUSESTEP_STATE_MAX_SECOND_MOMENT,
  /** The weight in full precision, however it is stored. */
  FUSESTEP_STATE_MASTER,
  /** Only for a group that keeps an average. */
  FUSESTEP_STATE_AVERAGE
};

/** Muon's factor on `lr` for a matrix of r rows and c columns. */
enum {
  /** sqrt(max(1, r / c)) */
  FUSESTEP_ADJUST_ORIGINAL,
  /** 0.2 sqrt(max(r, c)) */
  FUSESTEP_ADJUST_MATCH_RMS_ADAMW,
  /** sqrt(r / c) */
  FUSESTEP_ADJUST_SPECTRAL_UNCLAMPED,
  /** 1 */
  FUSESTEP_ADJUST_NONE
};

/** The precision of Muon's matrix products. fp64 weights always get `full`. */
enum {
  /** bf16 if the hardware multiplies it and no side is below 64, or else full. */
  FUSESTEP_PRODUCTS_AUTOMATIC,
  /** fp32, or fp64 for fp64 weights. */
  FUSESTEP_PRODUCTS_FULL,
  /** bf16 with sums in fp32, as in PyTorch, also where that is slower. */
  FUSESTEP_PRODUCTS_BFLOAT16
};

/** A value for `ranks_per_node` that groups the ranks which share a machine's memory. */
enum { FUSESTEP_FROM_MACHINE = -1 };

/** A group's settings apart from its rule. */
typedef struct fusestep_group_options {
  int64_t impl_kind;
  int schedule_decay;
  int64_t schedule_warmup_steps;
  /** The length of all three phases. Unless the decay is constant, it must exceed the first two. */
  int64_t schedule_total_steps;
  /** The factor at the end, in [0, 1]. */
  double schedule_final_factor;
  /** The exponent of polynomial decay, above 0. */
  double schedule_power;
  int64_t schedule_stable_steps;
  /** Each updated weight is clamped to at least this, before any rounding to 16 bits. */
  double lower_bound;
  /** Each updated weight is clamped to at most this, before any rounding to 16 bits. */
  double upper_bound;
  /** How 16-bit weights keep small updates. It cannot change in a live optimizer. */
  int master;
  /** The precision of the rule's moments. It cannot change in a live optimizer. */
  int moments;
  /** Keeps an average of each weight. It cannot be turned on or off once the group is in an
   * optimizer. */
  bool average;
  /** The average's decay d, in [0, 1]. */
  double average_decay;
  /** Limits that decay to (1 + n) / (10 + n) at the n-th update, so early averages move faster. */
  bool average_warmup;
  /** Where a master no longer rounds to its 16-bit weight, a step restarts it from the weight.
   * Without this, a step undoes your edits instead. It cannot change in a live optimizer. */
  bool master_follows_weight;
} fusestep_group_options;
/** Returns the defaults. */
fusestep_group_options fusestep_default_group_options(void);

/** The settings of one tensor. The bounds and `step_factor` are optional arrays of the weight's
 * shape, with any type that its gradient may have; `step_factor` may also hold bools or
 * integers. Every step reads their current values. */
typedef struct fusestep_tensor_options {
  int64_t impl_kind;
  /** Turn it off to exempt the tensor from its rule's decay. */
  bool use_weight_decay;
  /** Turn it off to make LAMB's ratio 1. */
  bool use_trust_ratio;
  /** If not 0, the array is this rank's block of a tensor that is divided along its first axis,
   * and this is the length of that axis. */
  int64_t piece_global_extent;
  /** Where the block starts on that axis, counted from 0. */
  int64_t piece_offset;
  /** If not 0, the array is a block of a tensor with this many axes, and `piece_global_shape`
   * and `piece_offsets` place it. Use this or `piece_global_extent`. */
  int64_t piece_axes;
  int64_t piece_global_shape[8];
  int64_t piece_offsets[8];
  /** A lower bound for each cell, applied after the group's bounds. */
  const fusestep_array* lower_bound;
  /** An upper bound for each cell, applied after the group's bounds. */
  const fusestep_array* upper_bound;
  /** Multiplies each cell's update, or in a search preconditions it. 0 freezes the cell, and
   * hides its gradient. */
  const fusestep_array* step_factor;
  /** For Muon and SOAP: whether three axes or more are a stack of matrices or a filter. */
  int matrices;
} fusestep_tensor_options;
/** Returns the defaults. */
fusestep_tensor_options fusestep_default_tensor_options(void);

/** The settings of a whole optimizer. With `clip_norm`, `loss_scaling` or `skip_non_finite`, a
 * step first measures the gradients, and is skipped if any of them is infinite or NaN. After 50
 * such skips in a row, the next step fails. */
typedef struct fusestep_options {
  int64_t impl_kind;
  /** Scales the gradients down if the 2-norm of all of them, after unscaling, exceeds this. 0
   * turns that off. */
  double clip_norm;
  bool loss_scaling;
  /** The loss scale at the start. */
  double loss_scaling_initial;
  /** Turn it off to keep the scale constant. */
  bool loss_scaling_dynamic;
  /** The factor that raises the scale. It is at least 1. */
  double loss_scaling_growth;
  /** The factor that lowers the scale after an overflow, in (0, 1]. */
  double loss_scaling_backoff;
  /** The scale grows after this many steps without overflow. */
  int64_t loss_scaling_interval;
  /** The scale falls after this many overflows since it last grew. */
  int64_t loss_scaling_hysteresis;
  /** The scale never falls below this. The default is 2^-24. */
  double loss_scaling_floor;
  bool skip_non_finite;
  /** The number of calls in a window. */
  int64_t accumulation_calls;
  /** Divides the sum by the number of calls that the window held. */
  bool accumulation_mean;
  /** Keeps the sum of 16-bit gradients in 16 bits, not fp32. It cannot change in a live
   * optimizer. */
  bool accumulation_in_gradient_type;
  /** For stochastic rounding. */
  int64_t seed;
  /** Clipping multiplies by `clip_norm / (norm + clip_eps)`. PyTorch's formula has 1e-6. */
  double clip_eps;
  /** Runs on the device, even if no weight is there yet. */
  bool on_device;
  /** The GPU, as its runtime numbers it. -1 means the one that holds the weights. */
  int64_t device_id;
  /** A CUDA or HIP stream, or the address of an in-order SYCL queue, which must outlive the
   * optimizer. With 0, the library uses a stream of its own, and each call waits for its work. */
  intptr_t stream;
} fusestep_options;
/** Returns the defaults. */
fusestep_options fusestep_default_options(void);

/** The options of one call to `step`, `measure` or `close_window`. */
typedef struct fusestep_step_options {
  int64_t impl_kind;
  /** A finite factor on the gradients, applied before clipping. With accumulation, the value
   * given to the window's last call applies to the whole sum. */
  double gradient_multiplier;
  /** Ends the accumulation window with this call's gradients. */
  bool last_in_window;
  /** Your own loss scale, in place of the option `loss_scaling`: one float or double that the
   * step can read where it runs. The step is then skipped if a gradient is not finite. It may
   * change within a window. */
  const fusestep_array* loss_scale;
  /** Your own overflow flag: one float, double or int32 that the step can read where it runs. If
   * it is not 0, the step is skipped. */
  const fusestep_array* overflow;
  /** Takes the norms of each tensor, unless this call leaves an accumulation window open. The
   * first such call allocates memory. */
  bool tensor_norms;
  /** Zeroes the gradients after using them, which usually needs no extra pass over memory. Given
   * to `measure`, it takes effect in `apply`. */
  bool zero_grad;
  /** The loss at the present weights. L-BFGS and Broyden need it, and other rules ignore it. The
   * default stands for none. */
  double loss;
  /** The stream for this step and the calls up to the next. 0 means the optimizer's stream. */
  intptr_t stream;
} fusestep_step_options;
/** Returns the defaults. */
fusestep_step_options fusestep_default_step_options(void);

/** Makes an optimizer data-parallel: each rank keeps and updates its share of the state. */
typedef struct fusestep_sharding {
  int64_t impl_kind;
  /** The communicator's Fortran handle. In C that is `MPI_Comm_c2f(comm)`, and with `mpi_f08` it
   * is `comm%mpi_val`. */
  int64_t comm;
  int reduction;
  /** Clips each rank's own gradient, instead of the reduced one. No tensor may be a piece. */
  bool clip_before_reduction;
  /** If above 0, each run of this many consecutive ranks holds a full replica of the state, and
   * shards it among themselves. 0 shards one copy over all ranks. */
  int ranks_per_node;
  /** Starts by copying rank 0's weights to the other ranks. */
  bool broadcast_weights;
  int transport;
  /** Whether MPI accepts device memory. If not, the tree's messages pass through pinned host
   * buffers. By default, FuseStep asks the MPI library. Give 1 for yes, 0 for no, or -1 for
   * that default. */
  int64_t gpu_aware_mpi;
  /** Moves gradients and weights while you compute: see `gradients_ready` and
   * `wait_for_weights`. Under MPI it needs MPI_THREAD_MULTIPLE. */
  bool overlap;
  /** With accumulation, reduces the gradients at every call, and not only at the window's end. A
   * rank then stores only its share of the sum, but every call to `step` is collective. */
  bool reduce_each_call;
} fusestep_sharding;
/** Returns the defaults. */
fusestep_sharding fusestep_default_sharding(void);

/** The options of a save or a load. A load fails if the program's settings have changed since
 * the save, unless you choose the program's with `keep_settings`, or the file's with
 * `take_settings`. */
typedef struct fusestep_checkpoint_options {
  int64_t impl_kind;
  /** The path is a folder of numbered checkpoints, not one file. */
  bool folder;
  /** A load keeps the program's settings. */
  bool keep_settings;
  /** A load takes the file's settings. It cannot be set with `keep_settings`. */
  bool take_settings;
  /** A save copies the state and returns, while a thread writes the file. */
  bool background;
  /** How many of the run's newest files a save leaves in a folder. It is at least 1. */
  int64_t keep;
  /** The most ranks that write the file. 0 means one on each node. */
  int64_t writers;
  /** Saves state that holds NaN or infinite moments, so that you can look at it. It is not for a
   * folder. */
  bool allow_non_finite;
  int restore;
  /** A load accepts a file that lacks some tensors. They stay as they are. */
  bool allow_missing;
  /** A load accepts a file that has more tensors. They are ignored. */
  bool allow_extra;
} fusestep_checkpoint_options;
/** Returns the defaults. */
fusestep_checkpoint_options fusestep_default_checkpoint_options(void);

/** What the latest step did, and the optimizer's running counts. */
typedef struct fusestep_report {
  int64_t impl_kind;
  int outcome;
  bool applied;
  bool loss_scale_at_floor;
  int64_t steps;
  int64_t skips;
  int64_t window_calls;
  double gradient_norm;
  double loss_scale;
  /** This and the following are for L-BFGS and Broyden. */
  bool finished;
  int stop_reason;
  /** At the best point so far. */
  double loss;
  double projected_gradient_norm;
  int64_t iterations;
  int64_t evaluations;
} fusestep_report;
/** Returns the defaults. */
fusestep_report fusestep_default_report(void);

/** The 2-norms of one tensor's gradient, weight and update in one step. */
typedef struct fusestep_tensor_norms {
  int64_t impl_kind;
  double gradient;
  double weight;
  double update;
  int64_t lost_elements;
} fusestep_tensor_norms;
/** Returns the defaults. */
fusestep_tensor_norms fusestep_default_tensor_norms(void);

/** The norms and the trust ratio of one LAMB tensor, in its latest update. */
typedef struct fusestep_trust_ratio {
  int64_t impl_kind;
  double weight_norm;
  double update_norm;
  double ratio;
} fusestep_trust_ratio;
/** Returns the defaults. */
fusestep_trust_ratio fusestep_default_trust_ratio(void);

/** What a load found. It counts the entries of lists, which the optimizer gives as texts. */
typedef struct fusestep_load_result {
  int64_t impl_kind;
  /** It is false only for a folder that holds no checkpoint yet. */
  bool loaded;
  /** Tensors that the file lacks. */
  int64_t missing;
  /** Tensors that only the file has. */
  int64_t extra;
  /** Tensors whose moments may have been rounded. */
  int64_t encoded_again;
  /** Newer files in the folder that were damaged. */
  int64_t passed_over;
  /** Settings of the program that the file's have replaced. */
  int64_t replaced_settings;
  /** Entries that differed between ranks, and are now rank 0's. */
  int64_t from_first_rank;
} fusestep_load_result;
/** Returns the defaults. */
fusestep_load_result fusestep_default_load_result(void);

/** The settings of Adam. By default its weight decay is decoupled, as in AdamW. */
typedef struct fusestep_adam {
  int64_t impl_kind;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  /** Decays the weight directly, as AdamW does. Without this, the decay is added to the gradient
   * (L2). */
  bool decoupled_decay;
  bool bias_correction;
  /** Uses the running maximum of the second moment. It cannot change in a live optimizer. */
  bool amsgrad;
} fusestep_adam;
/** Returns the defaults. */
fusestep_adam fusestep_default_adam(void);

/** The settings of self-scaled Broyden, which searches as L-BFGS does but keeps a dense inverse
 * Hessian. For N weights that takes 4 N^2 bytes. */
typedef struct fusestep_broyden {
  int64_t impl_kind;
  /** The search has converged when the projected gradient's norm has fallen to this share of the
   * first, and the step to the square root of this share of the longest. */
  double tolerance;
  /** The search stops after so many evaluations of one objective. 0 sets no limit. */
  int64_t max_evaluations;
} fusestep_broyden;
/** Returns the defaults. */
fusestep_broyden fusestep_default_broyden(void);

/** The settings of LAMB, which scales Adam's update by a trust ratio for each tensor. */
typedef struct fusestep_lamb {
  int64_t impl_kind;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  bool bias_correction;
  /** For 16-bit weights, takes the trust ratio from the master's norm, not the weight's. */
  bool norm_of_master;
} fusestep_lamb;
/** Returns the defaults. */
fusestep_lamb fusestep_default_lamb(void);

/** The settings of L-BFGS, for a loss that is the same function at every step. Each step needs
 * the loss, and sets the next point of a line search. */
typedef struct fusestep_lbfgs {
  int64_t impl_kind;
  /** The number of pairs of a step and its change of the gradient that it keeps. It cannot
   * change in a live optimizer. */
  int64_t history_size;
  /** Keeps the pairs of fp64 weights in fp32. It cannot change in a live optimizer. */
  bool narrow_history;
  /** The search has converged when the projected gradient's norm has fallen to this share of the
   * first, and the step to the square root of this share of the longest. */
  double tolerance;
  /** The search stops after so many evaluations of one objective. 0 sets no limit. */
  int64_t max_evaluations;
} fusestep_lbfgs;
/** Returns the defaults. */
fusestep_lbfgs fusestep_default_lbfgs(void);

/** The settings of Lion, which moves each weight by the sign of its momentum. */
typedef struct fusestep_lion {
  int64_t impl_kind;
  double lr;
  double beta1;
  double beta2;
  double weight_decay;
} fusestep_lion;
/** Returns the defaults. */
fusestep_lion fusestep_default_lion(void);

/** The settings of Muon, which orthogonalises each matrix's update. It needs Kokkos Kernels. */
typedef struct fusestep_muon {
  int64_t impl_kind;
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
  /** The precision of the matrix products. A captured graph keeps the one that it had. */
  int products;
} fusestep_muon;
/** Returns the defaults. */
fusestep_muon fusestep_default_muon(void);

/** The settings of schedule-free AdamW, whose learning rate needs no decay. Evaluate it with the
 * weights that `swap_averages` gives. */
typedef struct fusestep_schedule_free {
  int64_t impl_kind;
  double lr;
  /** The share of the average in the weights at which gradients are taken, in (0, 1). */
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  /** The rate rises linearly over so many updates of a tensor. */
  int64_t warmup_steps;
  /** In the average, update t is weighted by t to this power. */
  double r;
  /** It is also weighted by the largest rate so far, to this power. */
  double weight_lr_power;
} fusestep_schedule_free;
/** Returns the defaults. */
fusestep_schedule_free fusestep_default_schedule_free(void);

/** The settings of stochastic gradient descent with momentum, as in PyTorch. */
typedef struct fusestep_sgd {
  int64_t impl_kind;
  double lr;
  /** The share of the moment that each step keeps, in [0, 1]. */
  double momentum;
  /** The share of the gradient that is left out of the moment, in [0, 1]. */
  double dampening;
  double weight_decay;
  bool nesterov;
} fusestep_sgd;
/** Returns the defaults. */
fusestep_sgd fusestep_default_sgd(void);

/** The settings of SOAP, which runs Adam in bases that it learns for each matrix. Vectors take
 * Adam's step. It needs Kokkos Kernels and LAPACK. */
typedef struct fusestep_soap {
  int64_t impl_kind;
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  /** The share of the factors that each step keeps, in [0, 1). The bases are their eigenvectors. */
  double shampoo_beta;
  /** The bases are renewed at a tensor's first update, and at each multiple of this. */
  int64_t precondition_frequency;
  /** A matrix with a longer side is cut into blocks, each with its own bases. It cannot change
   * in a live optimizer. */
  int64_t max_block_size;
  /** Uses the KL form, in which each factor sees the gradient divided by the other. It cannot
   * change in a live optimizer. */
  bool kl;
  bool bias_correction;
} fusestep_soap;
/** Returns the defaults. */
fusestep_soap fusestep_default_soap(void);

/* end generated */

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

/** Copies an array of a tensor's state, such as FUSESTEP_STATE_FIRST_MOMENT, to `destination`,
 * which has the tensor's shape. It holds double for fp64 weights, and otherwise float. */
fusestep_status fusestep_read_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                    const fusestep_array* destination);
/** Overwrites an array of a tensor's state. Writing the master also sets the weight. */
fusestep_status fusestep_write_state(fusestep_optimizer* optimizer, const char* tensor, int state,
                                     const fusestep_array* source);
/** Like fusestep_read_state(), but finds the array by its name, such as "z". A single number
 * has no axes, and is a double. */
fusestep_status fusestep_read_rule_state(fusestep_optimizer* optimizer, const char* tensor,
                                         const char* array, const fusestep_array* destination);
/** Like fusestep_write_state(), but finds the array by its name. */
fusestep_status fusestep_write_rule_state(fusestep_optimizer* optimizer, const char* tensor,
                                          const char* array, const fusestep_array* source);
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

/* L-BFGS and Broyden */

/** Puts the best point so far into the weights, in place of the next one to try. */
fusestep_status fusestep_restore_best(fusestep_optimizer* optimizer);
/** Says that later losses are those of another function, or that you have set the weights. The
 * search starts again from its best point, or from the weights that you set, and keeps what it
 * knows of the curvature. */
fusestep_status fusestep_objective_changed(fusestep_optimizer* optimizer);

/* Snapshots */

/** A handle to the weights and all state of one optimizer, as they were at one moment. */
typedef struct fusestep_snapshot fusestep_snapshot;

/** Copies the weights and all state, in memory. If `*snapshot` is NULL, it gets a new snapshot.
 * Otherwise that snapshot is overwritten, which is faster and needs no more memory. */
fusestep_status fusestep_take_snapshot(fusestep_optimizer* optimizer, fusestep_snapshot** snapshot);
/** Goes back to a snapshot of this optimizer, to the bit. Settings stay as they are now. */
fusestep_status fusestep_restore(fusestep_optimizer* optimizer, const fusestep_snapshot* snapshot);
/** Frees a snapshot. Local. */
void fusestep_snapshot_destroy(fusestep_snapshot* snapshot);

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
