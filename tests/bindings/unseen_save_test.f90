! SPDX-License-Identifier: Apache-2.0
! Starts a save in the background, and ends without a wait. The test around it looks at the result.
program unseen_save_test
  use fusestep
  implicit none
  real(8), allocatable, target :: w(:)
  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer

  allocate (w(2000000), source=1d0)
  call group%create('g', fusestep_adam())
  call group%add('w', fusestep_array(w))
  call optimizer%create([group])
  call optimizer%save('unseen.h5', fusestep_checkpoint_options(background=.true.))
  print '(a)', 'the end'
end program
