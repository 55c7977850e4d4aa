! SPDX-License-Identifier: Apache-2.0
! Part 1 of docs/tutorial-fortran.md: steepest descent, written by hand.
program by_hand
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use mpi_f08
  use survey
  implicit none

  real(real64) :: speed(n, n) = 2000, gradient(n, n), misfit
  integer(int64) :: evaluation

  call MPI_Init()
  do evaluation = 1, 30
    call misfit_and_gradient(speed, misfit, gradient)
    call MPI_Allreduce(MPI_IN_PLACE, misfit, 1, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD)
    call MPI_Allreduce(MPI_IN_PLACE, gradient, n*n, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD)
    call print_misfit(evaluation, misfit)
    speed = min(max(speed - 1.5d8*gradient, 1500d0), 2500d0)
  end do
  call MPI_Finalize()
end program
