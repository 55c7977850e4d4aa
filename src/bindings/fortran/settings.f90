! SPDX-License-Identifier: Apache-2.0
! The structs and constants of fusestep.h. A constructor names only what differs from the
! defaults, as in fusestep_adam(lr=0.01d0).
module fusestep_settings
  use, intrinsic :: iso_c_binding, only: c_bool, c_double, c_int, c_int64_t, c_intptr_t, c_null_ptr, &
                                         c_ptr, c_size_t
  implicit none
  private :: c_bool, c_double, c_int, c_int64_t, c_intptr_t, c_null_ptr, c_ptr, c_size_t

  enum, bind(c)
    !> The values of `stat`.
    enumerator :: fusestep_ok = 0, fusestep_error, fusestep_unsupported, fusestep_internal_error
    !> The curves of a schedule, for `schedule_decay` in a group's options.
    enumerator :: fusestep_decay_constant = 0, fusestep_decay_linear, fusestep_decay_cosine, &
                  fusestep_decay_polynomial
    !> The precisions of moments, for `moments` in a group's options.
    enumerator :: fusestep_moments_full = 0, fusestep_moments_int8, fusestep_moments_bfloat16
    !> Muon's factors on the learning rate, for its `adjust_lr`.
    enumerator :: fusestep_adjust_original = 0, fusestep_adjust_match_rms_adamw, &
                  fusestep_adjust_spectral_unclamped, fusestep_adjust_none
    !> How the ranks' gradients are combined, for `reduction` in the sharding.
    enumerator :: fusestep_reduction_mean = 0, fusestep_reduction_sum, &
                  fusestep_reduction_already_reduced
    !> How data travels between ranks, for `transport` in the sharding.
    enumerator :: fusestep_transport_automatic = 0, fusestep_transport_nccl, fusestep_transport_tree
    !> A value for `ranks_per_node` that groups the ranks which share a machine's memory.
    enumerator :: fusestep_from_machine = -1
    !> What a load takes from the file, for `restore` in the checkpoint options.
    enumerator :: fusestep_restore_everything = 0, fusestep_restore_weights, fusestep_restore_state
    !> What the latest step did, for `outcome` in the report.
    enumerator :: fusestep_outcome_none = 0, fusestep_outcome_applied, &
                  fusestep_outcome_accumulating, fusestep_outcome_skipped, &
                  fusestep_outcome_measured
    !> The arrays kept for a tensor, for `read_state` and `write_state`.
    enumerator :: fusestep_state_first_moment = 0, fusestep_state_second_moment, &
                  fusestep_state_max_second_moment, fusestep_state_master, fusestep_state_average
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

  !> Starts every struct of settings. `address_of_sized` fills in the size before C sees it.
  type, bind(c), private :: struct_header
    integer(c_size_t) :: size = 0
    integer(c_int64_t) :: kind = 0
  end type

  ! begin generated rules: cmake/RuleBindings.cmake writes them from rules.hpp
  !> The settings of Adam. By default its weight decay is decoupled, as in AdamW.
  type, bind(c) :: fusestep_adam
    type(struct_header), private :: header = struct_header(kind=100)
    real(c_double) :: lr = 1d-3
    real(c_double) :: beta1 = 0.9d0
    real(c_double) :: beta2 = 0.999d0
    real(c_double) :: eps = 1d-8
    real(c_double) :: weight_decay = 0d0
    !> Decay the weight directly (AdamW). If false, the decay is added to the gradient (L2).
    logical(c_bool) :: decoupled_decay = .true.
    logical(c_bool) :: bias_correction = .true.
    !> Use the running maximum of the second moment. Fixed once the group is in an optimizer.
    logical(c_bool) :: amsgrad = .false.
  end type

  !> The settings of Lion, which moves each weight by the sign of its momentum.
  type, bind(c) :: fusestep_lion
    type(struct_header), private :: header = struct_header(kind=101)
    real(c_double) :: lr = 1d-4
    real(c_double) :: beta1 = 0.9d0
    real(c_double) :: beta2 = 0.99d0
    real(c_double) :: weight_decay = 0d0
  end type

  !> The settings of LAMB, which scales Adam's update by a trust ratio for each tensor.
  type, bind(c) :: fusestep_lamb
    type(struct_header), private :: header = struct_header(kind=102)
    real(c_double) :: lr = 1d-3
    real(c_double) :: beta1 = 0.9d0
    real(c_double) :: beta2 = 0.999d0
    real(c_double) :: eps = 1d-6
    real(c_double) :: weight_decay = 0d0
    logical(c_bool) :: bias_correction = .true.
    !> For 16-bit weights, take the trust ratio from the master's norm, not the weight's.
    logical(c_bool) :: norm_of_master = .true.
  end type

  !> The settings of stochastic gradient descent with momentum, as in PyTorch.
  type, bind(c) :: fusestep_sgd
    type(struct_header), private :: header = struct_header(kind=103)
    real(c_double) :: lr = 1d-3
    !> The share of the moment that each step keeps, in [0, 1].
    real(c_double) :: momentum = 0d0
    !> The share of the gradient that is left out of the moment, in [0, 1].
    real(c_double) :: dampening = 0d0
    real(c_double) :: weight_decay = 0d0
    logical(c_bool) :: nesterov = .false.
  end type

  !> The settings of Muon, which orthogonalises each matrix's update. It needs Kokkos Kernels.
  type, bind(c) :: fusestep_muon
    type(struct_header), private :: header = struct_header(kind=104)
    real(c_double) :: lr = 1d-3
    real(c_double) :: weight_decay = 0d0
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
    integer(c_int) :: adjust_lr = 0
    !> The three coefficients for each iteration. Three zeros stand for ns_a, ns_b and ns_c.
    real(c_double) :: ns_schedule(3, 16) = 0d0
  end type

  ! end generated

  !> The settings of a whole optimizer: clipping, loss scaling, accumulation and the device.
  type, bind(c) :: fusestep_options
    type(struct_header), private :: header = struct_header(kind=1)
    !> The norm that gradients are clipped to. 0 means no clipping.
    real(c_double) :: clip_norm = 0
    logical(c_bool) :: skip_non_finite = .false., on_device = .false.
    logical(c_bool) :: loss_scaling = .false., loss_scaling_dynamic = .true.
    real(c_double) :: loss_scaling_initial = 65536, loss_scaling_growth = 2
    real(c_double) :: loss_scaling_backoff = 0.5d0, loss_scaling_floor = 2d0**(-24)
    integer(c_int64_t) :: loss_scaling_interval = 2000, loss_scaling_hysteresis = 1
    integer(c_int64_t) :: accumulation_calls = 1
    logical(c_bool) :: accumulation_mean = .false., accumulation_in_gradient_type = .false.
    integer(c_int64_t) :: seed = 0
    !> The GPU, as its runtime numbers it. -1 means the one that holds the weights.
    integer(c_int64_t) :: device_id = -1
    !> A CUDA or HIP stream, or the address of an in-order SYCL queue, which must outlive the
    !> optimizer. With 0, the library uses a stream of its own, and each call waits for its work.
    integer(c_intptr_t) :: stream = 0
    real(c_double) :: clip_eps = 0
  end type

  !> A group's settings apart from its rule: the schedule of its learning rate, bounds on its
  !> weights, the precision of its moments, and averaging.
  type, bind(c) :: fusestep_group_options
    type(struct_header), private :: header = struct_header(kind=2)
    integer(c_int) :: schedule_decay = fusestep_decay_constant
    integer(c_int64_t) :: schedule_warmup_steps = 0, schedule_total_steps = 0
    real(c_double) :: schedule_final_factor = 0, schedule_power = 1
    real(c_double) :: lower_bound = -infinity, upper_bound = infinity
    integer(c_int), private :: master = 0 ! Fortran has no 16-bit weights
    integer(c_int) :: moments = fusestep_moments_full
    integer(c_int64_t) :: schedule_stable_steps = 0
    real(c_double) :: average_decay = 0.999d0
    logical(c_bool) :: average = .false., average_warmup = .false.
    logical(c_bool), private :: master_follows_weight = .true.
  end type

  !> The settings of one tensor. If `piece_global_extent` is not 0, the array is this rank's block
  !> of a tensor whose first axis has that length. The block starts at `piece_offset`, counted from
  !> 0.
  type, bind(c) :: fusestep_tensor_options
    type(struct_header), private :: header = struct_header(kind=3)
    logical(c_bool) :: use_weight_decay = .true., use_trust_ratio = .true.
    integer(c_int64_t) :: piece_global_extent = 0, piece_offset = 0
    ! A group's `add` fills these from its arguments.
    integer(c_int64_t) :: impl_piece_axes = 0, impl_global_shape(8) = 0, impl_offsets(8) = 0
    type(c_ptr) :: impl_cells(3) = c_null_ptr
  end type

  !> The options of one call to `step`, `measure` or `close_window`.
  type, bind(c) :: fusestep_step_options
    type(struct_header), private :: header = struct_header(kind=4)
    real(c_double) :: gradient_multiplier = 1
    logical(c_bool) :: last_in_window = .false.
    logical(c_bool), private :: impl_padding(7) = .false.
    logical(c_bool) :: tensor_norms = .false.
    type(c_ptr) :: impl_loss_scale = c_null_ptr, impl_overflow = c_null_ptr
    !> The stream for this step and the calls up to the next. 0 means the optimizer's stream.
    integer(c_intptr_t) :: stream = 0
    logical(c_bool) :: zero_grad = .false.
  end type

  !> Makes an optimizer data-parallel: each rank keeps and updates its share of the state.
  type, bind(c) :: fusestep_sharding
    type(struct_header), private :: header = struct_header(kind=5)
    !> A communicator of the module `mpi`. With `mpi_f08`, give `comm%mpi_val`.
    integer(c_int64_t) :: comm = -1
    integer(c_int) :: reduction = fusestep_reduction_mean, transport = fusestep_transport_automatic
    !> How many ranks share one replica of the state: a number, 0 for all, or
    !> `fusestep_from_machine`.
    integer(c_int) :: ranks_per_node = 0
    logical(c_bool) :: clip_before_reduction = .false., broadcast_weights = .true.
    !> 1 if MPI accepts device memory, 0 if not, and -1 to ask it.
    integer(c_int64_t) :: gpu_aware_mpi = -1
    logical(c_bool) :: overlap = .false., reduce_each_call = .false.
  end type

  !> The options of a save or a load. A load fails if the program's settings have changed since the
  !> save, unless you choose the program's with `keep_settings`, or the file's with `take_settings`.
  type, bind(c) :: fusestep_checkpoint_options
    type(struct_header), private :: header = struct_header(kind=6)
    !> The path is a folder of numbered checkpoints, not one file.
    logical(c_bool) :: folder = .false.
    !> How many of the run's newest files a save leaves in a folder.
    integer(c_int64_t) :: keep = 3
    integer(c_int) :: restore = fusestep_restore_everything
    logical(c_bool) :: keep_settings = .false., allow_missing = .false., allow_extra = .false.
    logical(c_bool), private :: impl_padding = .false.
    !> A save copies the state and returns, while a thread writes the file.
    logical(c_bool) :: background = .false.
    !> The most ranks that write the file. 0 means one on each node.
    integer(c_int64_t) :: writers = 0
    logical(c_bool) :: take_settings = .false.
    !> A save to one file takes state that holds NaN, so that you can look at it.
    logical(c_bool) :: allow_non_finite = .false.
  end type

  !> What the latest step did, and the optimizer's running counts.
  type, bind(c) :: fusestep_report
    type(struct_header), private :: header = struct_header(kind=7)
    integer(c_int) :: outcome = fusestep_outcome_none
    logical(c_bool) :: applied = .false., loss_scale_at_floor = .false.
    integer(c_int64_t) :: steps = 0, skips = 0, window_calls = 0
    real(c_double) :: gradient_norm = 0, loss_scale = 1
  end type

  !> The 2-norms of one tensor's gradient, weight and update in one step.
  type, bind(c) :: fusestep_tensor_norms
    type(struct_header), private :: header = struct_header(kind=9)
    real(c_double) :: gradient = 0, weight = 0, update = 0
    integer(c_int64_t) :: lost_elements = 0
  end type

  !> The norms and the trust ratio of one LAMB tensor, in its latest update.
  type, bind(c) :: fusestep_trust_ratio
    type(struct_header), private :: header = struct_header(kind=10)
    real(c_double) :: weight_norm = 0, update_norm = 0, ratio = 1
  end type

  !> What a load found. It counts the tensors that the file lacks (`missing`), that only the file
  !> has (`extra`) and whose moments may have been rounded (`encoded_again`), and the damaged files
  !> that the load skipped (`passed_over`). An optimizer's `text` gives their names.
  type, bind(c) :: fusestep_load_result
    type(struct_header), private :: header = struct_header(kind=8)
    logical(c_bool) :: loaded = .false.
    integer(c_int64_t) :: missing = 0, extra = 0, encoded_again = 0, passed_over = 0
    !> How many of the program's settings the file's have replaced, and how many entries differed
    !> between ranks and are now rank 0's.
    integer(c_int64_t) :: replaced_settings = 0, from_first_rank = 0
  end type

end module
