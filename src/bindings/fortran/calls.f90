! SPDX-License-Identifier: Apache-2.0
! What every call into the C interface needs: its arguments in C's form, and its status handled.
module fusestep_calls
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  use fusestep_arrays
  use fusestep_c_functions
  use fusestep_settings
  implicit none

  !> A copy of any struct of settings, of which C can take the address.
  type :: c_struct
    integer(c_size_t) :: words(64) = 0
  end type

  !> Names as C's list of strings.
  type :: c_names
    character(kind=c_char), allocatable :: letters(:, :)
    type(c_ptr), allocatable :: starts(:)
  end type

contains

  !> Copies a C string. A null pointer gives an empty string.
  function text_at(address) result(text)
    type(c_ptr), intent(in) :: address
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    text = ''
    if (.not. c_associated(address)) return
    call c_f_pointer(address, letters, [c_length(address)])
    text = repeat(' ', size(letters))
    if (size(letters) > 0) text = transfer(letters, text)
  end function

  !> Returns why this thread's latest failed call failed.
  function fusestep_last_error() result(text)
    character(:), allocatable :: text
    text = text_at(c_last_error())
  end function

  !> Returns the version of the linked library, as "major.minor.patch".
  function fusestep_version() result(text)
    character(:), allocatable :: text
    text = text_at(c_version())
  end function

  !> Returns several lines for a bug report: the version, commit, backend and optional parts.
  function fusestep_build_info() result(text)
    character(:), allocatable :: text
    text = text_at(c_build_info())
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

  !> Finalises Kokkos if FuseStep started it. Destroy every optimizer and snapshot first.
  subroutine fusestep_finalize(stat)
    integer, intent(out), optional :: stat
    call finish(c_finalize(), stat)
  end subroutine

  function terminated(text)
    character(*), intent(in) :: text
    character(len_trim(text) + 1, c_char) :: terminated
    terminated = trim(text)//c_null_char
  end function

  type(c_ptr) function address_of_words(settings, copy) result(address)
    class(*), intent(in) :: settings
    type(c_struct), intent(out), target :: copy
    integer :: count
    count = min(storage_size(settings)/storage_size(copy%words), size(copy%words))
    copy%words(:count) = transfer(settings, copy%words, count)
    address = c_loc(copy%words)
  end function

  type(c_ptr) function address_of(array)
    type(fusestep_array), intent(in), optional, target :: array
    address_of = c_null_ptr
    if (present(array)) address_of = c_loc(array)
  end function

  !> The list has `count` entries. Those that `names` lacks are null, which C refuses.
  type(c_ptr) function address_of_names(names, count, copy) result(address)
    character(*), intent(in) :: names(:)
    integer, intent(in) :: count
    type(c_names), intent(out), target :: copy
    integer :: k
    allocate (copy%letters(len(names) + 1, size(names)), copy%starts(max(1, count)))
    copy%starts = c_null_ptr
    do k = 1, min(count, size(names))
      copy%letters(:len_trim(names(k)) + 1, k) = transfer(terminated(names(k)), copy%letters)
      copy%starts(k) = c_loc(copy%letters(1, k))
    end do
    address = c_loc(copy%starts)
  end function

end module
