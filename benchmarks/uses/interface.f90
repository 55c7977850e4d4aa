! SPDX-License-Identifier: Apache-2.0
! Builds and steps an optimizer through the Fortran module, for interfaces.cpp.
module bench_interface
  use, intrinsic :: iso_c_binding
  use fusestep
  implicit none
  private

contains

  subroutine create_group(group, rule_index, rule, options)
    type(fusestep_group), intent(inout) :: group
    integer(c_int), intent(in) :: rule_index
    type(c_ptr), intent(in) :: rule
    type(fusestep_group_options), intent(in) :: options
    type(fusestep_adam), pointer :: adam
    type(fusestep_lion), pointer :: lion
    type(fusestep_sgd), pointer :: sgd
    type(fusestep_lamb), pointer :: lamb
    type(fusestep_schedule_free), pointer :: schedule_free
    select case (rule_index)
    case (0)
      call c_f_pointer(rule, adam)
      call group%create('all', adam, options)
    case (1)
      call c_f_pointer(rule, lion)
      call group%create('all', lion, options)
    case (2)
      call c_f_pointer(rule, sgd)
      call group%create('all', sgd, options)
    case (3)
      call c_f_pointer(rule, lamb)
      call group%create('all', lamb, options)
    case default
      call c_f_pointer(rule, schedule_free)
      call group%create('all', schedule_free, options)
    end select
  end subroutine

  !> A null pointer stands for an absent argument.
  function at(address) result(array)
    type(c_ptr), intent(in) :: address
    type(fusestep_array), pointer :: array
    array => null()
    if (c_associated(address)) call c_f_pointer(address, array)
  end function

  type(c_ptr) function bench_create(rule_index, rule, in_group, options, tensors, arrays) bind(c)
    integer(c_int), value :: rule_index, tensors
    type(c_ptr), value :: rule
    type(fusestep_group_options), intent(in) :: in_group
    type(fusestep_options), intent(in) :: options
    type(c_ptr), intent(in) :: arrays(5, tensors)
    type(fusestep_optimizer), pointer :: optimizer
    type(fusestep_group) :: group
    character(12) :: name
    integer :: k
    call create_group(group, rule_index, rule, in_group)
    do k = 1, tensors
      write (name, '(i0)') k
      call group%add(trim(name), at(arrays(1, k)), at(arrays(2, k)), lower_bound=at(arrays(3, k)), &
                     upper_bound=at(arrays(4, k)), step_factor=at(arrays(5, k)))
    end do
    allocate (optimizer)
    call optimizer%create([group], options)
    call group%destroy()
    bench_create = c_loc(optimizer)
  end function

  subroutine bench_step(handle, options) bind(c)
    type(c_ptr), value :: handle
    type(fusestep_step_options), intent(in) :: options
    type(fusestep_optimizer), pointer :: optimizer
    call c_f_pointer(handle, optimizer)
    call optimizer%step(options)
  end subroutine

  subroutine bench_destroy(handle) bind(c)
    type(c_ptr), value :: handle
    type(fusestep_optimizer), pointer :: optimizer
    call c_f_pointer(handle, optimizer)
    call optimizer%destroy()
    deallocate (optimizer)
  end subroutine

end module
