! SPDX-License-Identifier: Apache-2.0
! The optimizer. Its procedures are in three files beside this one.
module fusestep_optimizers
  use, intrinsic :: iso_c_binding
  use fusestep_arrays
  use fusestep_c_functions
  use fusestep_calls
  use fusestep_groups
  use fusestep_settings
  implicit none
  private
  public :: fusestep_save_several, fusestep_load_several, fusestep_export_weights_several

  !> The weights and all state of one optimizer, as its `snapshot` has copied them.
  type, public :: fusestep_snapshot
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: destroy => destroy_snapshot
  end type

  !> Updates your weights from their gradients, and owns the state that this needs. With sharding,
  !> all ranks must make a call together, unless its counterpart in C is marked as local. A copy
  !> of this handle stands for the same optimizer, and fails with an error once that is destroyed.
  type, public :: fusestep_optimizer
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create, destroy

    procedure :: step, measure, apply, close_window, set_next_step, zero_grad, wait
    procedure :: report, tensor_norms, trust_ratio, text, gradients_ready, wait_for_weights

    procedure :: add_group, set_has_gradient, rebind, rebind_several
    ! begin generated in_fortran.rule_bindings
    procedure, private :: get_adam
    generic :: get_rule => get_adam
    procedure, private :: get_broyden
    generic :: get_rule => get_broyden
    procedure, private :: get_lamb
    generic :: get_rule => get_lamb
    procedure, private :: get_lbfgs
    generic :: get_rule => get_lbfgs
    procedure, private :: get_lion
    generic :: get_rule => get_lion
    procedure, private :: get_muon
    generic :: get_rule => get_muon
    procedure, private :: get_schedule_free
    generic :: get_rule => get_schedule_free
    procedure, private :: get_sgd
    generic :: get_rule => get_sgd
    procedure, private :: get_soap
    generic :: get_rule => get_soap
    ! end generated
    procedure :: group_options, scheduled_learning_rate, set_rule, set_group_options
    procedure :: set_learning_rate, set_clip_norm, set_loss_scale, copy_loss_scale, set_steps
    procedure :: read_state, write_state, read_rule_state, write_rule_state
    procedure :: step_count, set_step_count, reset_state
    procedure :: refresh_masters, refresh_master, snapshot, restore, swap_averages
    procedure :: restore_best, objective_changed

    procedure :: attach, set_integer, set_real, set_string, get_integer, get_real, get_string
    procedure :: remove_value, set_per_rank, set_piece, set_hint
    procedure :: save, load, export_weights, wait_for_save
  end type

contains

  !> Checks the groups, and makes an optimizer for them. Without `sharding` it serves one process.
  subroutine create(self, groups, options, sharding, stat)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_group), intent(in) :: groups(:)
    type(fusestep_options), intent(in), optional :: options
    type(fusestep_sharding), intent(in), optional :: sharding
    integer, intent(out), optional :: stat
    integer :: k
    type(c_struct), target :: options_copy, sharding_copy
    type(c_ptr) :: handles(size(groups)), given, ranks, former
    handles = [(group_handle(groups(k)), k=1, size(groups))]
    given = c_null_ptr
    ranks = c_null_ptr
    if (present(options)) given = address_of_words(options, options_copy)
    if (present(sharding)) ranks = address_of_words(sharding, sharding_copy)
    former = self%handle
    call finish(c_create(self%handle, handles, size(handles, kind=c_size_t), given, ranks), stat)
    if (.not. c_associated(former, self%handle)) call c_destroy(former)
  end subroutine

  !> Frees the optimizer and its state, after waiting for its save in the background.
  subroutine destroy(self)
    class(fusestep_optimizer), intent(inout) :: self
    call c_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  include 'optimizer_steps.inc'
  include 'optimizer_state.inc'
  include 'optimizer_checkpoints.inc'

end module
