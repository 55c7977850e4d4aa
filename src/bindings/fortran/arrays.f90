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
    private
    type(c_ptr) :: data = c_null_ptr
    integer(c_int) :: type = float32
    integer(c_int) :: rank = not_contiguous
    integer(c_int64_t) :: shape(8) = 0
    logical(c_bool) :: column_major = .true.
    logical(c_bool), public :: on_device = .false.
    integer(c_int64_t) :: reserved(4) = 0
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

  !> `is_contiguous` alone lets a component through, such as nodes%w, which has gaps.
  subroutine check_span(array, has_plain_strides, element_bits, last)
    type(fusestep_array), intent(inout) :: array
    logical, intent(in) :: has_plain_strides
    integer, intent(in) :: element_bits
    type(c_ptr), intent(in) :: last
    integer(c_int64_t) :: span
    span = transfer(last, 0_c_intptr_t) - transfer(array%data, 0_c_intptr_t)
    if (has_plain_strides .and. 8*span == (product(array%shape(:array%rank)) - 1)*element_bits) return
    array%rank = not_contiguous
  end subroutine

  type(fusestep_array) function real32_0d(x) result(array)
    real(c_float), pointer, intent(in) :: x
    array = described(c_loc(x), float32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real32_1d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:)
    array = described(c_null_ptr, float32, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1))))
  end function

  type(fusestep_array) function real32_2d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:, :)
    array = described(c_null_ptr, float32, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1), lbound(x, 2)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1), ubound(x, 2))))
  end function

  type(fusestep_array) function real32_3d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:, :, :)
    array = described(c_null_ptr, float32, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1), lbound(x, 2), lbound(x, 3)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1), ubound(x, 2), ubound(x, 3))))
  end function

  type(fusestep_array) function real32_4d(x) result(array)
    real(c_float), pointer, intent(in) :: x(:, :, :, :)
    array = described(c_null_ptr, float32, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1), lbound(x, 2), lbound(x, 3), lbound(x, 4)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1), ubound(x, 2), ubound(x, 3), ubound(x, 4))))
  end function

  type(fusestep_array) function real64_0d(x) result(array)
    real(c_double), pointer, intent(in) :: x
    array = described(c_loc(x), float64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function real64_1d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:)
    array = described(c_null_ptr, float64, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1))))
  end function

  type(fusestep_array) function real64_2d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:, :)
    array = described(c_null_ptr, float64, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1), lbound(x, 2)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1), ubound(x, 2))))
  end function

  type(fusestep_array) function real64_3d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:, :, :)
    array = described(c_null_ptr, float64, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1), lbound(x, 2), lbound(x, 3)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1), ubound(x, 2), ubound(x, 3))))
  end function

  type(fusestep_array) function real64_4d(x) result(array)
    real(c_double), pointer, intent(in) :: x(:, :, :, :)
    array = described(c_null_ptr, float64, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1), lbound(x, 2), lbound(x, 3), lbound(x, 4)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1), ubound(x, 2), ubound(x, 3), ubound(x, 4))))
  end function

  type(fusestep_array) function int32_0d(x) result(array)
    integer(c_int32_t), pointer, intent(in) :: x
    array = described(c_loc(x), int32, shape(x, c_int64_t))
  end function

  type(fusestep_array) function int32_1d(x) result(array)
    integer(c_int32_t), pointer, intent(in) :: x(:)
    array = described(c_null_ptr, int32, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1))))
  end function

  type(fusestep_array) function int64_0d(x) result(array)
    integer(c_int64_t), pointer, intent(in) :: x
    array = described(c_loc(x), int64, shape(x, c_int64_t))
  end function

  type(fusestep_array) function int64_1d(x) result(array)
    integer(c_int64_t), pointer, intent(in) :: x(:)
    array = described(c_null_ptr, int64, shape(x, c_int64_t))
    if (size(x, kind=c_int64_t) == 0) return
    array%data = c_loc(x(lbound(x, 1)))
    call check_span(array, is_contiguous(x), storage_size(x), &
                    c_loc(x(ubound(x, 1))))
  end function

end module
