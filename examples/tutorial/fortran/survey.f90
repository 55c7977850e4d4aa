! SPDX-License-Identifier: Apache-2.0
! The problem of docs/tutorial-fortran.md: the speed of sound between two boreholes, from the travel
! times of straight rays.
module survey
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use mpi_f08
  implicit none
  private
  public :: misfit_and_gradient, print_misfit

  integer, parameter, public :: n = 24  ! cells on each side, and shots
  real(real64), parameter :: width = 10  ! of a cell, in metres

contains

  !> In m/s. It rises with depth, and a fast body lies in the middle.
  real(real64) function true_speed(i, j)
    integer, intent(in) :: i, j
    true_speed = 1800 + 15*j + merge(300, 0, (i - 12)**2 + (j - 12)**2 < 20)
  end function

  !> For this rank's shots: the sum of the squared errors of the times, and its gradient.
  subroutine misfit_and_gradient(speed, misfit, gradient)
    real(real64), intent(in) :: speed(n, n)
    real(real64), intent(out) :: misfit, gradient(n, n)
    integer :: rank, ranks, shot, receiver, i, depth(n)
    real(real64) :: length, error
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    misfit = 0
    gradient = 0
    do shot = rank + 1, n, ranks
      do receiver = 1, n
        depth = [((shot*(n - i) + receiver*(i - 1) + n/2)/(n - 1), i=1, n)]
        length = width*sqrt(1 + (real(receiver - shot, real64)/n)**2)
        error = length*sum([(1/speed(i, depth(i)) - 1/true_speed(i, depth(i)), i=1, n)])
        misfit = misfit + error**2
        do i = 1, n
          gradient(i, depth(i)) = gradient(i, depth(i)) - 2*error*length/speed(i, depth(i))**2
        end do
      end do
    end do
  end subroutine

  !> After every tenth evaluation, rank 0 prints the root mean square of the errors.
  subroutine print_misfit(evaluations, total_misfit)
    integer(int64), intent(in) :: evaluations
    real(real64), intent(in) :: total_misfit
    integer :: rank
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    if (rank /= 0 .or. mod(evaluations, 10_int64) /= 0) return
    print '(a, i0, a, i0, a)', 'evaluation ', evaluations, ': the times are off by ', &
      nint(1d6*sqrt(total_misfit)/n), ' us'
  end subroutine

end module
