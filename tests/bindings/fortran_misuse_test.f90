! SPDX-License-Identifier: Apache-2.0
! Copied handles, masks, profiles and temporary arrays. A step of SGD at rate 1 takes the gradient
! off each weight.
program fortran_misuse_test
  use, intrinsic :: iso_c_binding
  use fusestep
  implicit none

  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer
  integer :: stat

  call test_temporary_copy(10)
  call test_temporary_copy(1000000)
  call test_copied_handles()
  call test_masks_and_profiles()
  call test_changed_settings()
  call group%destroy()
  call optimizer%destroy()
  call fusestep_finalize()

contains

  include 'expect.inc'

  subroutine expect_error(words)
    character(*), intent(in) :: words
    call expect(stat == fusestep_error, words)
    call expect(index(fusestep_last_error(), words) > 0, words)
  end subroutine

  elemental logical function near(value, expected)
    real(c_double), intent(in) :: value, expected
    near = abs(value - expected) < 1d-9
  end function

  subroutine add_explicit_shape(n, w)
    integer, intent(in) :: n
    real(c_double), target :: w(n)
    call group%add('w', fusestep_array(w))
  end subroutine

  subroutine test_temporary_copy(n)
    integer, intent(in) :: n
    real(c_double), allocatable, target :: u(:, :)
    allocate (u(2, n), source=0d0)
    call group%create('g', fusestep_sgd())
    call add_explicit_shape(n, u(1, :))
    call optimizer%create([group], stat=stat)
    call expect_error('temporary copy')
  end subroutine

  subroutine test_copied_handles()
    real(c_double), target :: w(2), dw(2)
    type(fusestep_group) :: same_group
    type(fusestep_optimizer) :: copy
    w = 0
    dw = 1
    call group%create('g', fusestep_sgd(lr=1d0))
    call group%add('w', fusestep_array(w), fusestep_array(dw))
    call optimizer%create([group])
    copy = optimizer
    call copy%step()
    call optimizer%step()
    call expect(all(near(w, -2d0)), 'a copy is the same optimizer')
    call copy%destroy()
    call copy%create([group])
    call optimizer%step(stat=stat)
    call expect_error('destroyed')
    call optimizer%destroy()
    call copy%step()
    call copy%destroy()

    same_group = group
    call same_group%destroy()
    call optimizer%create([group], stat=stat)
    call expect_error('the group has been destroyed')
  end subroutine

  subroutine test_masks_and_profiles()
    real(c_double), target :: u(2, 3, 3), du(2, 3, 3), v(2, 3, 3), lowest(3), across(2)
    logical, target :: wet(2, 3, 3)
    integer, target :: times(2)
    u = 0
    v = 0
    du = 10
    lowest = [-1, -2, -3]
    across = [-100, -15]
    wet = .true.
    wet(2, :, :) = .false.
    times = [0, 2]
    call group%create('g', fusestep_sgd(lr=1d0))
    call group%add('u', fusestep_array(u), lower_bound=fusestep_array(lowest), stat=stat)
    call expect_error('axis=3')
    call group%add('u', fusestep_array(u), lower_bound=fusestep_array(lowest, axis=0), stat=stat)
    call expect_error('axis 0, expected 1 to 3')
    call group%add('u', fusestep_array(u), fusestep_array(du), step_factor=fusestep_array(wet), &
                   lower_bound=fusestep_array(lowest(3:1:-1), axis=3))
    call group%add('v', fusestep_array(v), fusestep_array(du), step_factor=fusestep_array(times), &
                   lower_bound=fusestep_array(across))
    call optimizer%create([group])
    call optimizer%step()
    call expect(all(near(u(1, :, :), spread(lowest(3:1:-1), 1, 3))), 'a profile in depth')
    call expect(all(near(u(2, :, :), 0d0)), 'a logical mask')
    call expect(all(near(v(1, :, :), 0d0) .and. near(v(2, :, :), -15d0)), 'an integer profile')
  end subroutine

  subroutine test_changed_settings()
    character(*), parameter :: path = 'fortran_misuse.h5'
    real(c_double), target :: w(2)
    type(fusestep_load_result) :: found
    integer :: k, unit
    w = 0
    do k = 1, 2
      call group%create('g', fusestep_sgd(lr=real(k, c_double)))
      call group%add('w', fusestep_array(w))
      call optimizer%create([group])
      if (k == 1) call optimizer%save(path)
    end do
    call optimizer%load(path, stat=stat)
    call expect_error('lr is 2 in the program and 1 in the file')
    call optimizer%load(path, fusestep_checkpoint_options(take_settings=.true.), found)
    call expect(found%replaced_settings == 1, 'the count of settings')
    call expect(index(optimizer%text(fusestep_text_replaced_setting), 'lr is 2') > 0, 'their text')
    open (newunit=unit, file=path)
    close (unit, status='delete')
  end subroutine

end program
