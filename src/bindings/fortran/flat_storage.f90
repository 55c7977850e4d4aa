! SPDX-License-Identifier: Apache-2.0
! Weights and gradients of many tensors side by side.
module fusestep_flat_storages
  use, intrinsic :: iso_c_binding
  use fusestep_arrays
  use fusestep_c_functions
  use fusestep_calls
  use fusestep_settings
  implicit none
  private
  public :: storage_handle

  !> Memory that holds many weights and gradients side by side. Given to a sharded optimizer, it
  !> lets the pairwise transport send them without packing.
  type, public :: fusestep_flat_storage
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: create, destroy
  end type

contains

  type(c_ptr) function storage_handle(storage)
    type(fusestep_flat_storage), intent(in) :: storage
    storage_handle = storage%handle
  end function

  !> Allocates tensors of these sizes, as reals of the kind `c_float` or `c_double`, and gives their
  !> addresses for `c_f_pointer`. `alignment` is in bytes, and 128 by default. `options` chooses the
  !> device.
  subroutine create(self, sizes, real_kind, weights, gradients, alignment, options, stat)
    class(fusestep_flat_storage), intent(inout) :: self
    integer(c_int64_t), intent(in) :: sizes(:)
    integer, intent(in) :: real_kind
    type(c_ptr), allocatable, intent(out) :: weights(:), gradients(:)
    integer, intent(in), optional :: alignment
    type(fusestep_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(fusestep_array), target :: arrays(size(sizes), 2)
    type(sized), target :: copy
    type(c_ptr) :: given, former
    integer(c_int64_t) :: bytes
    integer(c_int) :: type
    integer :: k
    type = merge(0, merge(1, -1, real_kind == c_double), real_kind == c_float)
    do k = 1, size(sizes)
      arrays(k, :) = impl_dense_array(type, sizes(k:k))
    end do
    bytes = 128
    if (present(alignment)) bytes = alignment
    given = c_null_ptr
    if (present(options)) given = address_of_sized(options, copy)
    former = self%handle
    call finish(c_flat_storage_create(self%handle, [(c_loc(arrays(k, 1)), k=1, size(sizes))], &
                                      [(c_loc(arrays(k, 2)), k=1, size(sizes))], &
                                      size(sizes, kind=c_size_t), bytes, given), stat)
    if (.not. c_associated(former, self%handle)) call c_flat_storage_destroy(former)
    weights = [(impl_data_of(arrays(k, 1)), k=1, size(sizes))]
    gradients = [(impl_data_of(arrays(k, 2)), k=1, size(sizes))]
  end subroutine

  !> Releases the storage. Its memory stays as long as an optimizer that was given it exists.
  subroutine destroy(self)
    class(fusestep_flat_storage), intent(inout) :: self
    call c_flat_storage_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

end module
