! SPDX-License-Identifier: Apache-2.0
! Part 3 of docs/tutorial-fortran.md: the search resumes from a checkpoint, on any number of ranks.
program restart
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  use fusestep
  use survey
  implicit none

  real(real64), target :: speed(n, n) = 2000, gradient(n, n)
  real(real64) :: misfit
  type(fusestep_group) :: model
  type(fusestep_optimizer) :: optimizer
  type(fusestep_report) :: report
  type(fusestep_checkpoint_options), parameter :: folder = fusestep_checkpoint_options(folder=.true.)
  character(12) :: argument
  integer :: last

  call get_command_argument(1, argument)
  read (argument, *) last
  call MPI_Init()
  call model%create('model', fusestep_lbfgs(max_evaluations=30), &
                    fusestep_group_options(lower_bound=1500d0, upper_bound=2500d0))
  call model%add('speed', fusestep_array(speed), fusestep_array(gradient))
  call optimizer%create([model], sharding=fusestep_sharding(comm=MPI_COMM_WORLD%mpi_val, &
                                                            reduction=fusestep_reduction_sum))
  call optimizer%load('survey-checkpoints', folder)
  report = optimizer%report()
  do while (.not. report%finished .and. report%evaluations < last)
    call misfit_and_gradient(speed, misfit, gradient)
    call optimizer%step(loss=misfit)
    report = optimizer%report()
    call print_misfit(report%evaluations, report%loss)
    call optimizer%save('survey-checkpoints', folder)
  end do
  call optimizer%destroy()
  call model%destroy()
  call MPI_Finalize()
end program
