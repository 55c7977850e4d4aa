! SPDX-License-Identifier: Apache-2.0
! Descriptions of the caller's arrays.
module fusestep_arrays
  use, intrinsic :: iso_c_binding
  implicit none
  private

  integer(c_int), parameter :: real32 = 0, real64 = 1, int32 = 4, int64 = 5
  integer(c_int), parameter :: complex32 = 6, complex64 = 7, int8 = 8, int16 = 9
  integer(c_int), parameter :: bool = 14
  integer(c_int), parameter :: default_logical = merge(15_c_int, int64, storage_size(.true.) == 32)
  integer(c_int), parameter :: misplaced_component = -2

  !> Describes an array of yours: write `fusestep_array(x)`. `x` may be any section of a target or a
  !> pointer, of rank 0 to 7. It is real or complex; a `step_factor` or an attached array may also be
  !> integer or logical. A bound or a `step_factor` may be a profile: `fusestep_array(x, axis=3)`.
  !> The optimizer keeps the address, so `x` must not be a temporary copy.
  type, bind(c), public :: fusestep_array
    private
    ! The address. For an array without `target`, the compiler's error quotes this name.
    type(c_ptr) :: needs_an_array_of_numbers_with_the_target_attribute = c_null_ptr
    integer(c_int) :: type = real32
    integer(c_int) :: rank = -1
    integer(c_int64_t) :: shape(8) = 0
    logical(c_bool) :: column_major = .true.
    !> Set it if the array's address is in the device's memory.
    logical(c_bool), public :: on_device = .false.
    integer(c_int64_t) :: has_strides = 0, axis = 0
    integer(c_int64_t) :: byte_strides(8) = 0
  end type

  ! Fortran 2008 needs a function for each type and rank. CMake writes them from describe.f90.in.
  interface fusestep_array
    include 'describer_names.inc'
  end interface

  public :: impl_dense_array, impl_data_of

contains

  type(fusestep_array) function impl_dense_array(type, extents) result(array)
    integer(c_int), intent(in) :: type
    integer(c_int64_t), intent(in) :: extents(:)
    array%type = type
    array%rank = size(extents)
    array%shape(:size(extents)) = extents
  end function

  type(c_ptr) function impl_data_of(array)
    type(fusestep_array), intent(in) :: array
    impl_data_of = array%needs_an_array_of_numbers_with_the_target_attribute
  end function

  !> 0 would stand for no axis, so it is passed on as another wrong one.
  subroutine set_axis(array, axis)
    type(fusestep_array), intent(inout) :: array
    integer, intent(in) :: axis
    array%has_strides = 1
    array%axis = merge(-1, axis, axis == 0)
  end subroutine

  !> Sets the stride of one axis, from `next`, the address of its second element. An axis without
  !> one gets the stride that a dense array would have, so that the axes keep their order.
  subroutine set_stride(array, axis, next, element_bits)
    type(fusestep_array), intent(inout) :: array
    integer, intent(in) :: axis, element_bits
    type(c_ptr), intent(in) :: next
    array%has_strides = 1
    if (array%shape(axis) > 1) then
      array%byte_strides(axis) = transfer(next, 0_c_intptr_t) - &
                                 transfer(impl_data_of(array), 0_c_intptr_t)
    else if (axis > 1) then
      array%byte_strides(axis) = array%byte_strides(axis - 1)*array%shape(axis - 1)
    else
      array%byte_strides(axis) = element_bits/8
    end if
  end subroutine

  include 'describers.inc'

end module
