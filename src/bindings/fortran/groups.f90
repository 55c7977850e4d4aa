! SPDX-License-Identifier: Apache-2.0
! Groups of arrays.
module fusestep_groups
  use, intrinsic :: iso_c_binding
  use fusestep_arrays
  use fusestep_c_functions
  use fusestep_calls
  use fusestep_settings
  implicit none
  private
  public :: group_handle

  !> Named tensors that share one rule. A group is only a description. An optimizer checks and
  !> copies it, after which you may destroy it.
  type, public :: fusestep_group
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create => create_group, add, destroy => destroy_group
  end type

contains

  type(c_ptr) function group_handle(group)
    type(fusestep_group), intent(in) :: group
    group_handle = group%handle
  end function

  !> Makes an empty group. `rule` is a rule's settings, such as `fusestep_adam(lr=0.01d0)`.
  subroutine create_group(self, name, rule, options, stat)
    class(fusestep_group), intent(inout) :: self
    character(*), intent(in) :: name
    class(*), intent(in) :: rule
    type(fusestep_group_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(c_struct), target :: rule_copy, copy
    type(c_ptr) :: given, former
    given = c_null_ptr
    if (present(options)) given = address_of_words(options, copy)
    former = self%handle
    call finish(c_group_create(self%handle, terminated(name), address_of_words(rule, rule_copy), &
                               given), stat)
    if (.not. c_associated(former, self%handle)) call c_group_destroy(former)
  end subroutine

  !> Adds a tensor. With `global_shape` and `offsets`, which count from 0, the array is this rank's
  !> block of a larger tensor. The bounds and `step_factor` have a number for each cell.
  subroutine add(self, name, weight, gradient, options, stat, global_shape, offsets, &
                 lower_bound, upper_bound, step_factor)
    class(fusestep_group), intent(inout) :: self
    character(*), intent(in) :: name
    type(fusestep_array), intent(in), target :: weight
    type(fusestep_array), intent(in), optional, target :: gradient
    type(fusestep_tensor_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    integer, intent(in), optional :: global_shape(:), offsets(:)
    type(fusestep_array), intent(in), optional, target :: lower_bound, upper_bound, step_factor
    type(fusestep_tensor_options) :: all
    type(c_struct), target :: copy
    if (present(options)) all = options
    if (present(global_shape) .or. present(offsets)) then
      call take_axes(global_shape, all%impl_piece_global_shape, all%impl_piece_axes)
      call take_axes(offsets, all%impl_piece_offsets, all%impl_piece_axes)
    end if
    all%impl_lower_bound = address_of(lower_bound)
    all%impl_upper_bound = address_of(upper_bound)
    all%impl_step_factor = address_of(step_factor)
    call finish(c_group_add(self%handle, terminated(name), c_loc(weight), address_of(gradient), &
                            address_of_words(all, copy)), stat)
  end subroutine

  !> Copies a shape or a list of offsets. Missing axes get -1, so that the library refuses two lists
  !> of different lengths.
  subroutine take_axes(given, axes, rank)
    integer, intent(in), optional :: given(:)
    integer(c_int64_t), intent(inout) :: axes(:), rank
    axes = -1
    if (.not. present(given)) return
    rank = max(rank, size(given, kind=c_int64_t))
    if (size(given) <= size(axes)) axes(:size(given)) = given
  end subroutine

  !> Frees the group. Your arrays are not touched.
  subroutine destroy_group(self)
    class(fusestep_group), intent(inout) :: self
    call c_group_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

end module
