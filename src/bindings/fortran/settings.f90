! SPDX-License-Identifier: Apache-2.0
! The structs and constants of fusestep.h. A constructor names only what differs from the
! defaults, as in fusestep_adam(lr=0.01d0).
module fusestep_settings
  use, intrinsic :: iso_c_binding, only: c_bool, c_double, c_int, c_int64_t, c_intptr_t, c_null_ptr, &
                                         c_ptr
  implicit none
  private :: c_bool, c_double, c_int, c_int64_t, c_intptr_t, c_null_ptr, c_ptr

  enum, bind(c)
    !> The values of `stat`.
    enumerator :: fusestep_ok = 0, fusestep_error, fusestep_unsupported, fusestep_internal_error
    !> The lists that an optimizer's `text` reads. The first belongs to the report. The others
    !> describe the latest save or load that succeeded.
    enumerator :: fusestep_text_non_finite_tensor = 0, fusestep_text_path, &
                  fusestep_text_foreground_reason, fusestep_text_missing, fusestep_text_extra, &
                  fusestep_text_encoded_again, fusestep_text_passed_over_path, &
                  fusestep_text_passed_over_reason, fusestep_text_replaced_setting, &
                  fusestep_text_from_first_rank
  end enum

  real(c_double), parameter, private :: &
    infinity = transfer(int(z'7FF0000000000000', c_int64_t), 0d0)

  ! begin generated in_fortran.declarations
  enum, bind(c)
    !> The curve along which a schedule lowers the learning rate.
    enumerator :: fusestep_decay_constant = 0
    enumerator :: fusestep_decay_linear = 1
    enumerator :: fusestep_decay_cosine = 2
    enumerator :: fusestep_decay_polynomial = 3
    !> How 16-bit weights keep updates that are too small for 16 bits. A master is a full-precision
    !> copy of the weight, which the rule updates. fp32 and fp64 weights ignore this choice.
    enumerator :: fusestep_master_float32 = 0
    enumerator :: fusestep_master_remainder = 1
    enumerator :: fusestep_master_stochastic_rounding = 2
    enumerator :: fusestep_master_none = 3
    !> The precision in which a rule's moments are stored.
    enumerator :: fusestep_moments_full = 0
    enumerator :: fusestep_moments_int8 = 1
    enumerator :: fusestep_moments_bfloat16 = 2
    !> How Muon and SOAP see a tensor of three axes or more.
    enumerator :: fusestep_matrices_automatic = 0
    enumerator :: fusestep_matrices_stack = 1
    enumerator :: fusestep_matrices_filter = 2
    enumerator :: fusestep_matrices_stack_last = 3
    !> How the ranks' gradients of the same tensor are combined.
    enumerator :: fusestep_reduction_mean = 0
    enumerator :: fusestep_reduction_sum = 1
    enumerator :: fusestep_reduction_already_reduced = 2
    !> How data travels between ranks.
    enumerator :: fusestep_transport_automatic = 0
    enumerator :: fusestep_transport_nccl = 1
    enumerator :: fusestep_transport_tree = 2
    !> What a load takes from the file.
    enumerator :: fusestep_restore_everything = 0
    enumerator :: fusestep_restore_weights = 1
    enumerator :: fusestep_restore_state = 2
    !> What the latest call to `step`, `measure`, `apply` or `close_window` did.
    enumerator :: fusestep_outcome_none = 0
    enumerator :: fusestep_outcome_applied = 1
    enumerator :: fusestep_outcome_accumulating = 2
    enumerator :: fusestep_outcome_skipped = 3
    enumerator :: fusestep_outcome_measured = 4
    !> Why L-BFGS or Broyden has finished.
    enumerator :: fusestep_stop_reason_none = 0
    enumerator :: fusestep_stop_reason_converged = 1
    enumerator :: fusestep_stop_reason_evaluation_limit = 2
    enumerator :: fusestep_stop_reason_stalled = 3
    enumerator :: fusestep_stop_reason_non_finite = 4
    !> Names the most common arrays that the optimizer keeps for a tensor. Adam, LAMB and SOAP have
    !> two moments, and AMSGrad has three. Lion, SGD and Muon have the first, and schedule-free
    !> AdamW the second.
    enumerator :: fusestep_state_first_moment = 0
    enumerator :: fusestep_state_second_moment = 1
    enumerator :: fusestep_state_max_second_moment = 2
    enumerator :: fusestep_state_master = 3
    enumerator :: fusestep_state_average = 4
    !> Muon's factor on `lr` for a matrix of r rows and c columns.
    enumerator :: fusestep_adjust_original = 0
    enumerator :: fusestep_adjust_match_rms_adamw = 1
    enumerator :: fusestep_adjust_spectral_unclamped = 2
    enumerator :: fusestep_adjust_none = 3
    !> The precision of Muon's matrix products. fp64 weights always get `full`.
    enumerator :: fusestep_products_automatic = 0
    enumerator :: fusestep_products_full = 1
    enumerator :: fusestep_products_bfloat16 = 2
    !> A value for `ranks_per_node` that groups the ranks which share a machine's memory.
    enumerator :: fusestep_from_machine = -1
  end enum

  !> A group's settings apart from its rule.
  type, bind(c) :: fusestep_group_options
    integer(c_int64_t), private :: impl_kind = 1
    integer(c_int) :: schedule_decay = fusestep_decay_constant
    integer(c_int64_t) :: schedule_warmup_steps = 0
    !> The length of all three phases. Unless the decay is constant, it must exceed the first two.
    integer(c_int64_t) :: schedule_total_steps = 0
    !> The factor at the end, in [0, 1].
    real(c_double) :: schedule_final_factor = 0.0d0
    !> The exponent of polynomial decay, above 0.
    real(c_double) :: schedule_power = 1.0d0
    integer(c_int64_t) :: schedule_stable_steps = 0
    !> Each updated weight is clamped to at least this, before any rounding to 16 bits.
    real(c_double) :: lower_bound = -infinity
    !> Each updated weight is clamped to at most this, before any rounding to 16 bits.
    real(c_double) :: upper_bound = infinity
    !> How 16-bit weights keep small updates. It cannot change in a live optimizer.
    integer(c_int) :: master = fusestep_master_float32
    !> The precision of the rule's moments. It cannot change in a live optimizer.
    integer(c_int) :: moments = fusestep_moments_full
    !> Keeps an average of each weight. It cannot be turned on or off once the group is in an
    !> optimizer.
    logical(c_bool) :: average = .false.
    !> The average's decay d, in [0, 1].
    real(c_double) :: average_decay = 0.999d0
    !> Limits that decay to (1 + n) / (10 + n) at the n-th update, so early averages move faster.
    logical(c_bool) :: average_warmup = .false.
    !> Where a master no longer rounds to its 16-bit weight, a step restarts it from the weight.
    !> Without this, a step undoes your edits instead. It cannot change in a live optimizer.
    logical(c_bool) :: master_follows_weight = .true.
  end type

  !> The settings of one tensor. The bounds and `step_factor` are optional arrays of the weight's
  !> shape, with any type that its gradient may have; `step_factor` may also hold bools or integers.
  !> Every step reads their current values.
  type, bind(c) :: fusestep_tensor_options
    integer(c_int64_t), private :: impl_kind = 2
    !> Turn it off to exempt the tensor from its rule's decay.
    logical(c_bool) :: use_weight_decay = .true.
    !> Turn it off to make LAMB's ratio 1.
    logical(c_bool) :: use_trust_ratio = .true.
    !> If not 0, the array is this rank's block of a tensor that is divided along its first axis,
    !> and this is the length of that axis.
    integer(c_int64_t) :: piece_global_extent = 0
    !> Where the block starts on that axis, counted from 0.
    integer(c_int64_t) :: piece_offset = 0
    integer(c_int64_t) :: impl_piece_axes = 0
    integer(c_int64_t) :: impl_piece_global_shape(8) = 0
    integer(c_int64_t) :: impl_piece_offsets(8) = 0
    type(c_ptr) :: impl_lower_bound = c_null_ptr
    type(c_ptr) :: impl_upper_bound = c_null_ptr
    type(c_ptr) :: impl_step_factor = c_null_ptr
    !> For Muon and SOAP: whether three axes or more are a stack of matrices or a filter.
    integer(c_int) :: matrices = fusestep_matrices_automatic
  end type

  !> The settings of a whole optimizer. With `clip_norm`, `loss_scaling` or `skip_non_finite`, a
  !> step first measures the gradients, and is skipped if any of them is infinite or NaN. After 50
  !> such skips in a row, the next step fails.
  type, bind(c) :: fusestep_options
    integer(c_int64_t), private :: impl_kind = 3
    !> Scales the gradients down if the 2-norm of all of them, after unscaling, exceeds this. 0
    !> turns that off.
    real(c_double) :: clip_norm = 0.0d0
    logical(c_bool) :: loss_scaling = .false.
    !> The loss scale at the start.
    real(c_double) :: loss_scaling_initial = 65536.0d0
    !> Turn it off to keep the scale constant.
    logical(c_bool) :: loss_scaling_dynamic = .true.
    !> The factor that raises the scale. It is at least 1.
    real(c_double) :: loss_scaling_growth = 2.0d0
    !> The factor that lowers the scale after an overflow, in (0, 1].
    real(c_double) :: loss_scaling_backoff = 0.5d0
    !> The scale grows after this many steps without overflow.
    integer(c_int64_t) :: loss_scaling_interval = 2000
    !> The scale falls after this many overflows since it last grew.
    integer(c_int64_t) :: loss_scaling_hysteresis = 1
    !> The scale never falls below this. The default is 2^-24.
    real(c_double) :: loss_scaling_floor = 5.960464477539063d-8
    logical(c_bool) :: skip_non_finite = .false.
    !> The number of calls in a window.
    integer(c_int64_t) :: accumulation_calls = 1
    !> Divides the sum by the number of calls that the window held.
    logical(c_bool) :: accumulation_mean = .false.
    !> Keeps the sum of 16-bit gradients in 16 bits, not fp32. It cannot change in a live optimizer.
    logical(c_bool) :: accumulation_in_gradient_type = .false.
    !> For stochastic rounding.
    integer(c_int64_t) :: seed = 0
    !> Clipping multiplies by `clip_norm / (norm + clip_eps)`. PyTorch's formula has 1e-6.
    real(c_double) :: clip_eps = 0.0d0
    !> Runs on the device, even if no weight is there yet.
    logical(c_bool) :: on_device = .false.
    !> The GPU, as its runtime numbers it. -1 means the one that holds the weights.
    integer(c_int64_t) :: device_id = -1
    !> A CUDA or HIP stream, or the address of an in-order SYCL queue, which must outlive the
    !> optimizer. With 0, the library uses a stream of its own, and each call waits for its work.
    integer(c_intptr_t) :: stream = 0
  end type

  !> The options of one call to `step`, `measure` or `close_window`.
  type, bind(c) :: fusestep_step_options
    integer(c_int64_t), private :: impl_kind = 4
    !> A finite factor on the gradients, applied before clipping. With accumulation, the value given
    !> to the window's last call applies to the whole sum.
    real(c_double) :: gradient_multiplier = 1.0d0
    !> Ends the accumulation window with this call's gradients.
    logical(c_bool) :: last_in_window = .false.
    type(c_ptr) :: impl_loss_scale = c_null_ptr
    type(c_ptr) :: impl_overflow = c_null_ptr
    !> Takes the norms of each tensor, unless this call leaves an accumulation window open. The
    !> first such call allocates memory.
    logical(c_bool) :: tensor_norms = .false.
    !> Zeroes the gradients after using them, which usually needs no extra pass over memory. Given
    !> to `measure`, it takes effect in `apply`.
    logical(c_bool) :: zero_grad = .false.
    !> The loss at the present weights. L-BFGS and Broyden need it, and other rules ignore it. The
    !> default stands for none.
    real(c_double) :: loss = -1.7976931348623157d+308
    !> The stream for this step and the calls up to the next. 0 means the optimizer's stream.
    integer(c_intptr_t) :: stream = 0
  end type

  !> Makes an optimizer data-parallel: each rank keeps and updates its share of the state.
  type, bind(c) :: fusestep_sharding
    integer(c_int64_t), private :: impl_kind = 5
    !> The communicator's Fortran handle. In C that is `MPI_Comm_c2f(comm)`, and with `mpi_f08` it
    !> is `comm%mpi_val`.
    integer(c_int64_t) :: comm = -1
    integer(c_int) :: reduction = fusestep_reduction_mean
    !> Clips each rank's own gradient, instead of the reduced one. No tensor may be a piece.
    logical(c_bool) :: clip_before_reduction = .false.
    !> If above 0, each run of this many consecutive ranks holds a full replica of the state, and
    !> shards it among themselves. 0 shards one copy over all ranks.
    integer(c_int) :: ranks_per_node = 0
    !> Starts by copying rank 0's weights to the other ranks.
    logical(c_bool) :: broadcast_weights = .true.
    integer(c_int) :: transport = fusestep_transport_automatic
    !> Whether MPI accepts device memory. If not, the tree's messages pass through pinned host
    !> buffers. By default, FuseStep asks the MPI library. Give 1 for yes, 0 for no, or -1 for that
    !> default.
    integer(c_int64_t) :: gpu_aware_mpi = -1
    !> Moves gradients and weights while you compute: see `gradients_ready` and `wait_for_weights`.
    !> Under MPI it needs MPI_THREAD_MULTIPLE.
    logical(c_bool) :: overlap = .false.
    !> With accumulation, reduces the gradients at every call, and not only at the window's end. A
    !> rank then stores only its share of the sum, but every call to `step` is collective.
    logical(c_bool) :: reduce_each_call = .false.
  end type

  !> The options of a save or a load. A load fails if the program's settings have changed since the
  !> save, unless you choose the program's with `keep_settings`, or the file's with `take_settings`.
  type, bind(c) :: fusestep_checkpoint_options
    integer(c_int64_t), private :: impl_kind = 6
    !> The path is a folder of numbered checkpoints, not one file.
    logical(c_bool) :: folder = .false.
    !> A load keeps the program's settings.
    logical(c_bool) :: keep_settings = .false.
    !> A load takes the file's settings. It cannot be set with `keep_settings`.
    logical(c_bool) :: take_settings = .false.
    !> A save copies the state and returns, while a thread writes the file.
    logical(c_bool) :: background = .false.
    !> How many of the run's newest files a save leaves in a folder. It is at least 1.
    integer(c_int64_t) :: keep = 3
    !> The most ranks that write the file. 0 means one on each node.
    integer(c_int64_t) :: writers = 0
    !> Saves state that holds NaN or infinite moments, so that you can look at it. It is not for a
    !> folder.
    logical(c_bool) :: allow_non_finite = .false.
    integer(c_int) :: restore = fusestep_restore_everything
    !> A load accepts a file that lacks some tensors. They stay as they are.
    logical(c_bool) :: allow_missing = .false.
    !> A load accepts a file that has more tensors. They are ignored.
    logical(c_bool) :: allow_extra = .false.
  end type

  !> What the latest step did, and the optimizer's running counts.
  type, bind(c) :: fusestep_report
    integer(c_int64_t), private :: impl_kind = 7
    integer(c_int) :: outcome = fusestep_outcome_none
    logical(c_bool) :: applied = .false.
    logical(c_bool) :: loss_scale_at_floor = .false.
    integer(c_int64_t) :: steps = 0
    integer(c_int64_t) :: skips = 0
    integer(c_int64_t) :: window_calls = 0
    real(c_double) :: gradient_norm = 0.0d0
    real(c_double) :: loss_scale = 1.0d0
    !> This and the following are for L-BFGS and Broyden.
    logical(c_bool) :: finished = .false.
    integer(c_int) :: stop_reason = fusestep_stop_reason_none
    !> At the best point so far.
    real(c_double) :: loss = infinity
    real(c_double) :: projected_gradient_norm = infinity
    integer(c_int64_t) :: iterations = 0
    integer(c_int64_t) :: evaluations = 0
  end type

  !> The 2-norms of one tensor's gradient, weight and update in one step.
  type, bind(c) :: fusestep_tensor_norms
    integer(c_int64_t), private :: impl_kind = 8
    real(c_double) :: gradient = 0.0d0
    real(c_double) :: weight = 0.0d0
    real(c_double) :: update = 0.0d0
    integer(c_int64_t) :: lost_elements = 0
  end type

  !> The norms and the trust ratio of one LAMB tensor, in its latest update.
  type, bind(c) :: fusestep_trust_ratio
    integer(c_int64_t), private :: impl_kind = 9
    real(c_double) :: weight_norm = 0.0d0
    real(c_double) :: update_norm = 0.0d0
    real(c_double) :: ratio = 1.0d0
  end type

  !> What a load found. It counts the entries of lists, which the optimizer gives as texts.
  type, bind(c) :: fusestep_load_result
    integer(c_int64_t), private :: impl_kind = 10
    !> It is false only for a folder that holds no checkpoint yet.
    logical(c_bool) :: loaded = .false.
    !> Tensors that the file lacks.
    integer(c_int64_t) :: missing = 0
    !> Tensors that only the file has.
    integer(c_int64_t) :: extra = 0
    !> Tensors whose moments may have been rounded.
    integer(c_int64_t) :: encoded_again = 0
    !> Newer files in the folder that were damaged.
    integer(c_int64_t) :: passed_over = 0
    !> Settings of the program that the file's have replaced.
    integer(c_int64_t) :: replaced_settings = 0
    !> Entries that differed between ranks, and are now rank 0's.
    integer(c_int64_t) :: from_first_rank = 0
  end type

  !> The settings of Adam. By default its weight decay is decoupled, as in AdamW.
  type, bind(c) :: fusestep_adam
    integer(c_int64_t), private :: impl_kind = 11
    real(c_double) :: lr = 0.001d0
    real(c_double) :: beta1 = 0.9d0
    real(c_double) :: beta2 = 0.999d0
    real(c_double) :: eps = 1d-8
    real(c_double) :: weight_decay = 0.0d0
    !> Decays the weight directly, as AdamW does. Without this, the decay is added to the gradient
    !> (L2).
    logical(c_bool) :: decoupled_decay = .true.
    logical(c_bool) :: bias_correction = .true.
    !> Uses the running maximum of the second moment. It cannot change in a live optimizer.
    logical(c_bool) :: amsgrad = .false.
  end type

  !> The settings of self-scaled Broyden, which searches as L-BFGS does but keeps a dense inverse
  !> Hessian. For N weights that takes 4 N^2 bytes.
  type, bind(c) :: fusestep_broyden
    integer(c_int64_t), private :: impl_kind = 12
    !> The search has converged when the projected gradient's norm has fallen to this share of the
    !> first, and the step to the square root of this share of the longest.
    real(c_double) :: tolerance = 1d-8
    !> The search stops after so many evaluations of one objective. 0 sets no limit.
    integer(c_int64_t) :: max_evaluations = 0
  end type

  !> The settings of LAMB, which scales Adam's update by a trust ratio for each tensor.
  type, bind(c) :: fusestep_lamb
    integer(c_int64_t), private :: impl_kind = 13
    real(c_double) :: lr = 0.001d0
    real(c_double) :: beta1 = 0.9d0
    real(c_double) :: beta2 = 0.999d0
    real(c_double) :: eps = 1d-6
    real(c_double) :: weight_decay = 0.0d0
    logical(c_bool) :: bias_correction = .true.
    !> For 16-bit weights, takes the trust ratio from the master's norm, not the weight's.
    logical(c_bool) :: norm_of_master = .true.
  end type

  !> The settings of L-BFGS, for a loss that is the same function at every step. Each step needs the
  !> loss, and sets the next point of a line search.
  type, bind(c) :: fusestep_lbfgs
    integer(c_int64_t), private :: impl_kind = 14
    !> The number of pairs of a step and its change of the gradient that it keeps. It cannot change
    !> in a live optimizer.
    integer(c_int64_t) :: history_size = 10
    !> Keeps the pairs of fp64 weights in fp32. It cannot change in a live optimizer.
    logical(c_bool) :: narrow_history = .false.
    !> The search has converged when the projected gradient's norm has fallen to this share of the
    !> first, and the step to the square root of this share of the longest.
    real(c_double) :: tolerance = 1d-8
    !> The search stops after so many evaluations of one objective. 0 sets no limit.
    integer(c_int64_t) :: max_evaluations = 0
  end type

  !> The settings of Lion, which moves each weight by the sign of its momentum.
  type, bind(c) :: fusestep_lion
    integer(c_int64_t), private :: impl_kind = 15
    real(c_double) :: lr = 0.0001d0
    real(c_double) :: beta1 = 0.9d0
    real(c_double) :: beta2 = 0.99d0
    real(c_double) :: weight_decay = 0.0d0
  end type

  !> The settings of Muon, which orthogonalises each matrix's update. It needs Kokkos Kernels.
  type, bind(c) :: fusestep_muon
    integer(c_int64_t), private :: impl_kind = 16
    real(c_double) :: lr = 0.001d0
    real(c_double) :: weight_decay = 0.0d0
    !> The share of the moment that each step keeps, in [0, 1).
    real(c_double) :: momentum = 0.95d0
    logical(c_bool) :: nesterov = .true.
    !> The first of the three coefficients of the Newton-Schulz iteration.
    real(c_double) :: ns_a = 3.4445d0
    real(c_double) :: ns_b = -4.775d0
    real(c_double) :: ns_c = 2.0315d0
    !> A matrix is divided by its norm, or by this if that is larger. It must be above 0.
    real(c_double) :: eps = 1d-7
    !> The number of iterations, below 100. A captured graph keeps the number that it had.
    integer(c_int64_t) :: ns_steps = 5
    !> Chooses a factor on the learning rate that depends on the matrix's shape.
    integer(c_int) :: adjust_lr = fusestep_adjust_original
    !> The three coefficients for each iteration. Three zeros stand for ns_a, ns_b and ns_c.
    real(c_double) :: ns_schedule(3, 16) = 0.0d0
    !> The precision of the matrix products. A captured graph keeps the one that it had.
    integer(c_int) :: products = fusestep_products_automatic
  end type

  !> The settings of schedule-free AdamW, whose learning rate needs no decay. Evaluate it with the
  !> weights that `swap_averages` gives.
  type, bind(c) :: fusestep_schedule_free
    integer(c_int64_t), private :: impl_kind = 17
    real(c_double) :: lr = 0.0025d0
    !> The share of the average in the weights at which gradients are taken, in (0, 1).
    real(c_double) :: beta1 = 0.9d0
    real(c_double) :: beta2 = 0.999d0
    real(c_double) :: eps = 1d-8
    real(c_double) :: weight_decay = 0.0d0
    !> The rate rises linearly over so many updates of a tensor.
    integer(c_int64_t) :: warmup_steps = 0
    !> In the average, update t is weighted by t to this power.
    real(c_double) :: r = 0.0d0
    !> It is also weighted by the largest rate so far, to this power.
    real(c_double) :: weight_lr_power = 2.0d0
  end type

  !> The settings of stochastic gradient descent with momentum, as in PyTorch.
  type, bind(c) :: fusestep_sgd
    integer(c_int64_t), private :: impl_kind = 18
    real(c_double) :: lr = 0.001d0
    !> The share of the moment that each step keeps, in [0, 1].
    real(c_double) :: momentum = 0.0d0
    !> The share of the gradient that is left out of the moment, in [0, 1].
    real(c_double) :: dampening = 0.0d0
    real(c_double) :: weight_decay = 0.0d0
    logical(c_bool) :: nesterov = .false.
  end type

  !> The settings of SOAP, which runs Adam in bases that it learns for each matrix. Vectors take
  !> Adam's step. It needs Kokkos Kernels and LAPACK.
  type, bind(c) :: fusestep_soap
    integer(c_int64_t), private :: impl_kind = 19
    real(c_double) :: lr = 0.003d0
    real(c_double) :: beta1 = 0.95d0
    real(c_double) :: beta2 = 0.95d0
    real(c_double) :: eps = 1d-8
    real(c_double) :: weight_decay = 0.0d0
    !> The share of the factors that each step keeps, in [0, 1). The bases are their eigenvectors.
    real(c_double) :: shampoo_beta = 0.95d0
    !> The bases are renewed at a tensor's first update, and at each multiple of this.
    integer(c_int64_t) :: precondition_frequency = 10
    !> A matrix with a longer side is cut into blocks, each with its own bases. It cannot change in
    !> a live optimizer.
    integer(c_int64_t) :: max_block_size = 1024
    !> Uses the KL form, in which each factor sees the gradient divided by the other. It cannot
    !> change in a live optimizer.
    logical(c_bool) :: kl = .false.
    logical(c_bool) :: bias_correction = .true.
  end type

  ! end generated

end module
