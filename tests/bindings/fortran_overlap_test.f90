! SPDX-License-Identifier: Apache-2.0
! Overlap in Fortran, on two ranks.
program fortran_overlap_test
  use fusestep
  use mpi_f08
  implicit none

  real, target :: w(100000), dw(100000), bias(3), dbias(3)
  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer
  integer :: granted, rank, step, stat

  call MPI_Init_thread(MPI_THREAD_MULTIPLE, granted)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  w = 0
  bias = 0
  call group%create('g', fusestep_sgd(lr=1d0))
  call group%add('w', fusestep_array(w), fusestep_array(dw))
  call group%add('bias', fusestep_array(bias), fusestep_array(dbias))
  call optimizer%create([group], sharding=fusestep_sharding(comm=MPI_COMM_WORLD%MPI_VAL, &
                                                            overlap=.true.))
  do step = 1, 3
    dw = real(2*rank)
    dbias = real(4*rank)
    call optimizer%gradients_ready([character(4) :: 'bias', 'w'])
    call optimizer%step()
    call optimizer%wait_for_weights(['w'])
    if (maxval(abs(w + real(step))) > 0) error stop 'the weights'
    call optimizer%wait_for_weights()
    if (maxval(abs(bias + real(2*step))) > 0) error stop 'the bias'
  end do
  call optimizer%gradients_ready(['v'], stat)
  if (stat /= fusestep_error) error stop 'an unknown name'

  call optimizer%destroy()
  call group%destroy()
  call MPI_Finalize()
end program
