! SPDX-License-Identifier: Apache-2.0
! FuseStep for Fortran 2008, over fusestep.h; see docs/c-and-fortran.md. Every call takes an
! optional `stat`. Without it, a failure prints its cause and stops the program.
module fusestep_handles
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  use fusestep_arrays
  use fusestep_c_functions
  use fusestep_settings
  implicit none
  private
  public :: fusestep_finalize, fusestep_last_error

  !> Named arrays that share one rule. An optimizer copies it in; it can then be destroyed.
  type, public :: fusestep_group
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create => create_group, add, destroy => destroy_group
  end type

  type, public :: fusestep_optimizer
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create, destroy, step, zero_grad, report, add_group, set_has_gradient, rebind
    procedure :: set_rule, set_learning_rate, set_clip_norm, attach, save, load, wait
    procedure :: tensor_norms, swap_averages, gradients_ready, wait_for_weights
  end type

  !> A copy of any struct of settings, with its size filled in.
  type :: sized
    integer(c_size_t) :: words(32) = 0
  end type

contains

  !> Why this thread's latest failed call failed.
  function fusestep_last_error() result(text)
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    call c_f_pointer(c_last_error(), letters, [c_length(c_last_error())])
    allocate (character(size(letters)) :: text)
    text = transfer(letters, text)
  end function

  subroutine finish(status, stat)
    integer(c_int), intent(in) :: status
    integer, intent(out), optional :: stat
    if (present(stat)) then
      stat = status
    else if (status /= fusestep_ok) then
      write (error_unit, '(2a)') 'fusestep: ', fusestep_last_error()
      error stop 1
    end if
  end subroutine

  !> Finalises Kokkos if FuseStep started it. Every optimizer must have been destroyed.
  subroutine fusestep_finalize(stat)
    integer, intent(out), optional :: stat
    call finish(c_finalize(), stat)
  end subroutine

  function terminated(text)
    character(*), intent(in) :: text
    character(len_trim(text) + 1, c_char) :: terminated
    terminated = trim(text)//c_null_char
  end function

  type(c_ptr) function address_of_sized(settings, copy) result(address)
    class(*), intent(in) :: settings
    type(sized), intent(out), target :: copy
    integer :: count
    count = min(storage_size(settings)/storage_size(copy%words), size(copy%words))
    copy%words(:count) = transfer(settings, copy%words, count)
    copy%words(1) = storage_size(settings)/8
    address = c_loc(copy%words)
  end function

  type(c_ptr) function address_of(array)
    type(fusestep_array), intent(in), optional, target :: array
    address_of = c_null_ptr
    if (present(array)) address_of = c_loc(array)
  end function

  !> `rule` is a rule's settings, such as fusestep_adam(lr=0.01d0).
  subroutine create_group(self, name, rule, options, stat)
    class(fusestep_group), intent(inout) :: self
    character(*), intent(in) :: name
    class(*), intent(in) :: rule
    type(fusestep_group_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(sized), target :: rule_copy, copy
    type(c_ptr) :: given, former
    given = c_null_ptr
    if (present(options)) given = address_of_sized(options, copy)
    former = self%handle
    call finish(c_group_create(self%handle, terminated(name), address_of_sized(rule, rule_copy), &
                               given), stat)
    if (.not. c_associated(former, self%handle)) call c_group_destroy(former)
  end subroutine

  subroutine add(self, name, weight, gradient, options, stat)
    class(fusestep_group), intent(inout) :: self
    character(*), intent(in) :: name
    type(fusestep_array), intent(in) :: weight, gradient
    type(fusestep_tensor_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(sized), target :: copy
    type(c_ptr) :: given
    given = c_null_ptr
    if (present(options)) given = address_of_sized(options, copy)
    call finish(c_group_add(self%handle, terminated(name), weight, gradient, given), stat)
  end subroutine

  subroutine destroy_group(self)
    class(fusestep_group), intent(inout) :: self
    call c_group_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  subroutine create(self, groups, options, sharding, stat)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_group), intent(in) :: groups(:)
    type(fusestep_options), intent(in), optional :: options
    type(fusestep_sharding), intent(in), optional :: sharding
    integer, intent(out), optional :: stat
    type(sized), target :: options_copy, sharding_copy
    type(c_ptr) :: handles(size(groups)), given, ranks, former
    handles = groups%handle
    given = c_null_ptr
    ranks = c_null_ptr
    if (present(options)) given = address_of_sized(options, options_copy)
    if (present(sharding)) ranks = address_of_sized(sharding, sharding_copy)
    former = self%handle
    call finish(c_create(self%handle, handles, size(handles, kind=c_size_t), given, ranks), stat)
    if (.not. c_associated(former, self%handle)) call c_destroy(former)
  end subroutine

  subroutine destroy(self)
    class(fusestep_optimizer), intent(inout) :: self
    call c_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  subroutine step(self, options, stat)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_step_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(sized), target :: copy
    type(c_ptr) :: given
    given = c_null_ptr
    if (present(options)) given = address_of_sized(options, copy)
    call finish(c_step(self%handle, given), stat)
  end subroutine

  subroutine zero_grad(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_zero_grad(self%handle), stat)
  end subroutine

  !> Returns once the optimizer's work on the device has ended.
  subroutine wait(self, stat)
    class(fusestep_optimizer), intent(in) :: self
    integer, intent(out), optional :: stat
    call finish(c_wait(self%handle), stat)
  end subroutine

  type(fusestep_report) function report(self, stat)
    class(fusestep_optimizer), intent(in) :: self
    integer, intent(out), optional :: stat
    type(sized), target :: copy
    call finish(c_get_report(self%handle, address_of_sized(fusestep_report(), copy)), stat)
    report = transfer(copy%words, report)
  end function

  !> After a step with `tensor_norms`.
  type(fusestep_tensor_norms) function tensor_norms(self, tensor, stat) result(norms)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: tensor
    integer, intent(out), optional :: stat
    type(sized), target :: copy
    call finish(c_get_tensor_norms(self%handle, terminated(tensor), &
                                   address_of_sized(fusestep_tensor_norms(), copy)), stat)
    norms = transfer(copy%words, norms)
  end function

  subroutine swap_averages(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_swap_averages(self%handle), stat)
  end subroutine

  subroutine add_group(self, group, stat)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_group), intent(in) :: group
    integer, intent(out), optional :: stat
    call finish(c_add_group(self%handle, group%handle), stat)
  end subroutine

  subroutine set_has_gradient(self, tensor, has_gradient, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    logical, intent(in) :: has_gradient
    integer, intent(out), optional :: stat
    call finish(c_set_has_gradient(self%handle, terminated(tensor), &
                                   logical(has_gradient, c_bool)), stat)
  end subroutine

  !> Calls one of C's functions that take a list of names.
  integer(c_int) function with_names(c_function, self, tensors) result(status)
    procedure(c_gradients_ready) :: c_function
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: tensors(:)
    character(kind=c_char), target :: letters(len(tensors) + 1, size(tensors))
    type(c_ptr), target :: names(max(1, size(tensors)))
    integer :: k
    do k = 1, size(tensors)
      letters(:len_trim(tensors(k)) + 1, k) = transfer(terminated(tensors(k)), letters)
      names(k) = c_loc(letters(1, k))
    end do
    status = c_function(self%handle, c_loc(names), size(tensors, kind=c_size_t))
  end function

  subroutine gradients_ready(self, tensors, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensors(:)
    integer, intent(out), optional :: stat
    call finish(with_names(c_gradients_ready, self, tensors), stat)
  end subroutine

  !> Without `tensors`, for all.
  subroutine wait_for_weights(self, tensors, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in), optional :: tensors(:)
    integer, intent(out), optional :: stat
    if (present(tensors)) then
      call finish(with_names(c_wait_for_weights, self, tensors), stat)
    else
      call finish(c_wait_for_weights(self%handle, c_null_ptr, 0_c_size_t), stat)
    end if
  end subroutine

  !> Without `weight` the present one stays.
  subroutine rebind(self, tensor, weight, gradient, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    type(fusestep_array), intent(in), optional, target :: weight
    type(fusestep_array), intent(in), target :: gradient
    integer, intent(out), optional :: stat
    call finish(c_rebind(self%handle, terminated(tensor), address_of(weight), &
                         address_of(gradient)), stat)
  end subroutine

  subroutine set_rule(self, group, rule, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: group
    class(*), intent(in) :: rule
    integer, intent(out), optional :: stat
    type(sized), target :: copy
    call finish(c_set_rule(self%handle, terminated(group), address_of_sized(rule, copy)), stat)
  end subroutine

  subroutine set_learning_rate(self, group, lr, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: group
    real(c_double), intent(in) :: lr
    integer, intent(out), optional :: stat
    call finish(c_set_learning_rate(self%handle, terminated(group), lr), stat)
  end subroutine

  subroutine set_clip_norm(self, clip_norm, stat)
    class(fusestep_optimizer), intent(inout) :: self
    real(c_double), intent(in) :: clip_norm
    integer, intent(out), optional :: stat
    call finish(c_set_clip_norm(self%handle, clip_norm), stat)
  end subroutine

  !> Makes an array of the caller's own part of later saves, and of all loads but those of weights
  !> alone. No array undoes that.
  subroutine attach(self, name, array, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name
    type(fusestep_array), intent(in), optional, target :: array
    integer, intent(out), optional :: stat
    call finish(c_attach(self%handle, terminated(name), address_of(array)), stat)
  end subroutine

  subroutine save(self, path, options, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: path
    type(fusestep_checkpoint_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(sized), target :: copy
    type(c_ptr) :: given
    given = c_null_ptr
    if (present(options)) given = address_of_sized(options, copy)
    call finish(c_save(self%handle, terminated(path), given), stat)
  end subroutine

  !> `loaded` is false after a failure, and for a folder that holds no checkpoint yet.
  subroutine load(self, path, options, result, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: path
    type(fusestep_checkpoint_options), intent(in), optional :: options
    type(fusestep_load_result), intent(out), optional :: result
    integer, intent(out), optional :: stat
    type(sized), target :: copy, found
    type(c_ptr) :: given
    given = c_null_ptr
    if (present(options)) given = address_of_sized(options, copy)
    call finish(c_load(self%handle, terminated(path), given, &
                       address_of_sized(fusestep_load_result(), found)), stat)
    if (present(result)) result = transfer(found%words, result)
  end subroutine

end module

!> The one module that programs use.
module fusestep
  use fusestep_arrays
  use fusestep_handles
  use fusestep_settings
  implicit none
end module
