! SPDX-License-Identifier: Apache-2.0
! Learns a matrix from samples that are divided among MPI ranks, and resumes where it stopped.
!
!   mpiexec -n 2 fusestep-fortran-example FOLDER STEPS
program linear_map
  use, intrinsic :: iso_fortran_env, only: int64, real64
  use mpi_f08
  use fusestep
  implicit none

  integer, parameter :: samples = 64
  real(real64), parameter :: truth(2, 3) = reshape([1d0, -1d0, 0.5d0, 2d0, 0d0, -0.5d0], [2, 3])
  real(real64), target :: w(2, 3) = 0, dw(2, 3) = 0
  integer(int64), target :: step = 0
  type(fusestep_checkpoint_options), parameter :: &
    folder = fusestep_checkpoint_options(folder=.true., keep=2)
  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer
  character(4096) :: path, text
  integer :: rank, ranks, steps
  real(real64) :: loss
  type(fusestep_load_result) :: resumed

  if (command_argument_count() /= 2) error stop 'usage: fusestep-fortran-example FOLDER STEPS'
  call get_command_argument(1, path)
  call get_command_argument(2, text)
  read (text, *) steps
  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)

  call group%create('map', fusestep_adam(lr=0.05d0))
  call group%add('w', fusestep_array(w), fusestep_array(dw))
  call optimizer%create([group], fusestep_options(clip_norm=1d0), &
                        fusestep_sharding(comm=MPI_COMM_WORLD%mpi_val, &
                                          reduction=fusestep_reduction_sum))
  call group%destroy()

  call optimizer%attach('step', fusestep_array(step))
  call optimizer%load(path, folder, resumed)
  if (resumed%loaded .and. rank == 0) print '(a, i0)', 'resumed at step ', step

  do while (step < steps)
    call find_loss_and_gradient(rank, ranks)
    call optimizer%step()
    step = step + 1
  end do
  call optimizer%save(path, folder)

  call find_loss_and_gradient(0, 1)
  if (rank == 0) print '(a, es22.16)', 'loss ', loss
  call optimizer%destroy()
  call MPI_Finalize()

contains

  !> One rank's part of the mean squared error and of its gradient.
  subroutine find_loss_and_gradient(part, parts)
    integer, intent(in) :: part, parts
    real(real64) :: x(3), error(2)
    integer :: sample
    loss = 0
    dw = 0
    do sample = part + 1, samples, parts
      x = cos([1d0, 2d0, 3d0]*sample)
      error = matmul(w - truth, x)
      dw = dw + 2*spread(error, 2, 3)*spread(x, 1, 2)/samples
      loss = loss + sum(error**2)/samples
    end do
  end subroutine

end program
