! SPDX-License-Identifier: Apache-2.0
! Part 2 of docs/tutorial-fortran.md: bounded L-BFGS.
program search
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

  call MPI_Init()
  call model%create('model', fusestep_lbfgs(max_evaluations=30), &
                    fusestep_group_options(lower_bound=1500d0, upper_bound=2500d0))
  call model%add('speed', fusestep_array(speed), fusestep_array(gradient))
  call optimizer%create([model], sharding=fusestep_sharding(comm=MPI_COMM_WORLD%mpi_val, &
                                                            reduction=fusestep_reduction_sum))
  do while (.not. report%finished)
    call misfit_and_gradient(speed, misfit, gradient)
    call optimizer%step(loss=misfit)
    report = optimizer%report()
    call print_misfit(report%evaluations, report%loss)
  end do
  call optimizer%destroy()
  call model%destroy()
  call MPI_Finalize()
end program
