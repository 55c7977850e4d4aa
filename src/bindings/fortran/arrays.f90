! SPDX-License-Identifier: Apache-2.0
! Descriptions of the caller's arrays. Fortran 2008 needs a function for each type and rank.
module fusestep_arrays
  use, intrinsic :: iso_c_binding
  implicit none
  private

  integer(c_int), parameter :: float32 = 0, float64 = 1, int32 = 4, int64 = 5
  integer(c_int), parameter :: not_contiguous = -1

  !> `fusestep_array(x)` describes x, which must be contiguous and a target or a pointer: the
  !> optimizer keeps its address, so a temporary copy would not do.
  type, bind(c), public :: fusestep_array
    type(c_ptr) :: data = c_null_ptr
    integer(c_int) :: type = float32
    integer(c_int) :: rank = not_contiguous
    integer(c_int64_t) :: shape(8) = 0
    logical(c_bool) :: column_major = .true.
    logical(c_bool) :: on_device = .false.
  end type

  interface fusestep_array
    module procedure real32_0d, real32_1d, real32_2d, real32_3d, real32_4d
    module procedure real64_0d, real64_1d, real64_2d, real64_3d, real64_4d
    module procedure int32_0d, int32_1d, int64_0d, int64_1d
  end interface

contains

  type(fusestep_array) function described(address, type, extents) result(array)
    type(c_ptr), intent(in) :: address
    integer(c_int), intent(in) :: type
    integer(c_int64_t), intent(in) :: extents(:)
    array%data = address
    array%type = type
    array%rank = size(extents)
    array%shape(:size(extents)) = extents
  end function

  type(fusestep_array) function real32_0d(x) result(array)
    real(c_float), pointer, intent(in) :: x
    array = described(c_loc(x), float32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real32_1d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:)
    if (is_contiguous(x)) array = described(c_loc(x), float32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real32_2d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:, :)
    if (is_contiguous(x)) array = described(c_loc(x), float32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real32_3d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:, :, :)
    if (is_contiguous(x)) array = described(c_loc(x), float32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real32_4d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:, :, :, :)
    if (is_contiguous(x)) array = described(c_loc(x), float32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real64_0d(x) result(array)
    real(c_double), pointer, intent(in) :: x
    array = described(c_loc(x), float64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real64_1d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:)
    if (is_contiguous(x)) array = described(c_loc(x), float64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real64_2d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:, :)
    if (is_contiguous(x)) array = described(c_loc(x), float64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real64_3d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:, :, :)
    if (is_contiguous(x)) array = described(c_loc(x), float64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real64_4d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:, :, :, :)
    if (is_contiguous(x)) array = described(c_loc(x), float64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function int32_0d(x) result(array)
    integer(c_int32_t), pointer, intent(in) :: x
    array = described(c_loc(x), int32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function int32_1d(x) result(array)
    integer(c_int32_t), pointer, intent(in) :: x(:)
    if (is_contiguous(x)) array = described(c_loc(x), int32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function int64_0d(x) result(array)
    integer(c_int64_t), pointer, intent(in) :: x
    array = described(c_loc(x), int64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function int64_1d(x) result(array)
    integer(c_int64_t), pointer, intent(in) :: x(:)
    if (is_contiguous(x)) array = described(c_loc(x), int64, shape(x, c_int64_t))
  end function

end module
