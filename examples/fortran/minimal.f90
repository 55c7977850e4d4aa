! SPDX-License-Identifier: Apache-2.0
! Minimises the sum of (w - 3)^2 with Adam.
program minimise
  use fusestep
  implicit none
  real(8), target :: w(10) = 0, dw(10) = 0
  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer
  integer :: step

  call group%create('weights', fusestep_adam(lr=0.1d0))
  call group%add('w', fusestep_array(w), fusestep_array(dw))
  call optimizer%create([group])
  call group%destroy()

  do step = 1, 300
    dw = 2*(w - 3)
    call optimizer%step()
  end do
  print '(a, f5.3)', 'w = ', w(1)
  call optimizer%destroy()
end program
