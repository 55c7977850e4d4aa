! SPDX-License-Identifier: Apache-2.0
! Sections, blocks and complex fields in Fortran, and the calls that only some programs need. It
! runs on two ranks. A step of SGD at rate 1 takes the gradient off each weight.
program fortran_fields_test
  use, intrinsic :: iso_c_binding
  use fusestep
  use mpi_f08
  implicit none

  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer
  type(fusestep_sharding) :: world
  integer :: rank, granted, stat

  call MPI_Init_thread(MPI_THREAD_MULTIPLE, granted)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  world = fusestep_sharding(comm=MPI_COMM_WORLD%mpi_val)
  call test_sections()
  call test_blocks_and_checkpoints()
  call test_steps_settings_and_state()
  call group%destroy()
  call fusestep_finalize()
  call MPI_Finalize()

contains

  subroutine expect(holds, what)
    logical, intent(in) :: holds
    character(*), intent(in) :: what
    if (holds) return
    print '(4a)', 'failed: ', what, '; last error: ', fusestep_last_error()
    call MPI_Abort(MPI_COMM_WORLD, 1)
  end subroutine

  elemental logical function near(value, expected)
    real(c_double), intent(in) :: value, expected
    near = abs(value - expected) < 1d-9
  end function

  subroutine test_sections()
    type :: node
      complex(c_double_complex) :: z
      real(c_double) :: w
    end type
    type(node), target :: nodes(3)
    real(c_double), target :: u(-1:5, 0:4, 0:3), du(3, 3, 2), slopes(3), mask(3), lowest(3)
    complex(c_double_complex), target :: dz(3)
    real(c_double), pointer :: w(:)
    complex(c_double_complex), pointer :: z(:)
    real(c_double) :: expected(-1:5, 0:4, 0:3)
    integer :: k
    u = 0
    du = reshape([(k, k=1, 18)], shape(du))
    nodes = node((0, 0), 0)
    slopes = [1, 2, 3]
    mask = [1, 0, 1]
    lowest = -2
    dz = [(1, 2), (3, 4), (5, 6)]
    call group%create('g', fusestep_sgd(lr=1d0))
    call group%add('u', fusestep_array(u(1:3, 1:3, 1:2)), fusestep_array(du))
    w => nodes%w
    z => nodes%z
    call group%add('w', fusestep_array(w), fusestep_array(slopes(3:1:-1)), &
                   step_factor=fusestep_array(mask), lower_bound=fusestep_array(lowest))
    call group%add('z', fusestep_array(z), fusestep_array(dz))
    call optimizer%create([group])
    call optimizer%step()
    expected = 0
    expected(1:3, 1:3, 1:2) = -du
    call expect(all(near(u, expected)), 'the interior')
    call expect(all(near(nodes%w, [-2d0, 0d0, -1d0])), 'a component, with a mask and a bound')
    call expect(all(near(abs(nodes%z + dz), 0d0)), 'a complex component')

    call group%create('more', fusestep_sgd())
    call group%add('edge', fusestep_array(u(3:4, 3, 2)))
    call optimizer%add_group(group, stat)
    call expect(index(fusestep_last_error(), 'overlaps that of tensor "u"') > 0, 'a shared cell')

    ! Some compilers pass a component of a derived-type array wrongly unless it goes through a
    ! pointer. The library must update the right component or refuse the array.
    do k = 1, 3, 2
      nodes = node((0, 0), 0)
      call group%create('g', fusestep_sgd(lr=1d0))
      call group%add('w', fusestep_array(nodes(:k)%w), fusestep_array(slopes(:k)), stat=stat)
      if (stat == fusestep_ok) then
        call optimizer%create([group])
        call optimizer%step()
        call expect(all(near(nodes(:k)%w, -slopes(:k))), 'a component')
      else
        call expect(index(fusestep_last_error(), 'expected a pointer') > 0, 'a component, refused')
      end if
    end do
    call optimizer%destroy()
  end subroutine

  subroutine test_blocks_and_checkpoints()
    real(c_double), target :: u(0:3, 0:3), whole(2, 4), row(1, 4), copy(2, 4)
    type(fusestep_optimizer) :: both(2)
    type(fusestep_load_result) :: result
    character(*), parameter :: path = 'fortran_fields_test.h5'
    integer :: k
    whole = reshape([(k, k=1, 8)], shape(whole))
    u(1:2, 1:2) = whole(:, 2*rank + 1:2*rank + 2)
    call group%create('g', fusestep_adam())
    call group%add('u', fusestep_array(u(1:2, 1:2)), global_shape=[2, 4], offsets=[0])
    call optimizer%create([group], sharding=world, stat=stat)
    call expect(index(fusestep_last_error(), 'offsets (0, -1)') > 0, 'too few offsets')
    call group%create('g', fusestep_adam())
    call group%add('u', fusestep_array(u(1:2, 1:2)), global_shape=[2, 4], offsets=[0, 2*rank])
    call optimizer%create([group], sharding=world)
    call optimizer%set_integer('epoch', 3_c_int64_t)
    call optimizer%set_real('misfit', 0.5d0)
    call optimizer%set_string('survey', 'north')
    call optimizer%set_integer('seed', int(42 + rank, c_int64_t))
    call optimizer%set_per_rank('seed', .true.)
    call optimizer%attach('copy', fusestep_array(u(1:2, 1:2)))
    call optimizer%set_piece('copy', [2, 4], [0], stat)
    call expect(index(fusestep_last_error(), 'lacks offsets') > 0, 'a piece with too few offsets')
    call optimizer%set_piece('copy', [2, 4], [0, 2*rank])
    call optimizer%set_hint('striping_unit', 'wide')
    call optimizer%save(path, stat=stat)
    call expect(index(fusestep_last_error(), 'wide') > 0, 'a bad hint')
    call optimizer%set_hint('striping_unit')
    call optimizer%save(path, fusestep_checkpoint_options(background=.true., writers=2))
    call expect(optimizer%text(fusestep_text_foreground_reason) == '', 'a save in the background')
    call optimizer%wait_for_save()

    call group%create('g', fusestep_adam())
    call group%add('u', fusestep_array(row), global_shape=[2, 4], offsets=[rank, 0])
    call both(1)%create([group], sharding=world)
    call both(1)%set_per_rank('seed', .true.)
    call both(1)%attach('copy', fusestep_array(copy))
    call both(1)%load(path)
    call expect(both(1)%get_integer('seed') == 42 + rank, 'a value of each rank')
    call expect(all(near(copy, whole)), 'an entry in pieces')
    call expect(all(near(row(1, :), whole(rank + 1, :))), 'another grid')
    call expect(both(1)%text(fusestep_text_path) == path, 'the path')
    call expect(both(1)%get_integer('epoch') == 3, 'an integer')
    call expect(near(both(1)%get_real('misfit'), 0.5d0), 'a real')
    call expect(both(1)%get_string('survey') == 'north', 'a string')
    call both(1)%remove_value('epoch')
    k = int(both(1)%get_integer('epoch', stat))
    call expect(stat == fusestep_error, 'a removed value')

    both(2) = optimizer
    call fusestep_save_several(both, ['rows   ', 'columns'], path)
    row = 0
    call fusestep_load_several(both, ['rows   ', 'columns'], path, result=result)
    call expect(result%loaded .and. all(near(row(1, :), whole(rank + 1, :))), 'several')
    call fusestep_export_weights_several(both, ['rows'], path, stat)
    call expect(stat == fusestep_error, 'too few names')
    call optimizer%export_weights(path)
    row = 0
    call both(1)%load(path, fusestep_checkpoint_options(restore=fusestep_restore_weights))
    call expect(all(near(row(1, :), whole(rank + 1, :))), 'exported weights')
    call both(1)%destroy()
    call optimizer%destroy()
  end subroutine

  subroutine test_steps_settings_and_state()
    real(c_double), target :: w(2), dw(2), moment(2), scale
    type(fusestep_lamb) :: lamb
    type(fusestep_group_options) :: options
    type(fusestep_trust_ratio) :: trust
    type(fusestep_report) :: report
    w = [6, 8]
    dw = [3, 4]
    scale = 2
    call group%create('g', fusestep_lamb(lr=0.5d0, beta1=0.5d0))
    call group%add('w', fusestep_array(w), fusestep_array(dw))
    call optimizer%create([group], fusestep_options(accumulation_calls=2))
    call optimizer%set_next_step(2d0, .true.)
    call optimizer%measure(loss_scale=fusestep_array(scale))
    report = optimizer%report()
    call expect(report%outcome == fusestep_outcome_measured, 'measure')
    call optimizer%apply(veto=.true.)
    call optimizer%step()
    call optimizer%close_window()
    trust = optimizer%trust_ratio('w')
    call expect(near(trust%weight_norm, 10d0), 'a veto, and then a window of one call')
    call optimizer%read_state('w', fusestep_state_first_moment, fusestep_array(moment))
    call expect(all(near(moment, dw/2)), 'read_state')
    call optimizer%write_state('w', fusestep_state_master, fusestep_array(moment(2:1:-1)))
    call expect(all(near(w, [2d0, 1.5d0])), 'write_state')

    call optimizer%get_rule('g', lamb)
    call optimizer%set_group_options('g', fusestep_group_options(schedule_warmup_steps=10))
    options = optimizer%group_options('g')
    call expect(near(lamb%beta1, 0.5d0) .and. options%schedule_warmup_steps == 10, 'settings')
    call optimizer%set_steps(3_c_int64_t)
    call expect(near(optimizer%scheduled_learning_rate('g'), 0.2d0), 'the rate')
    call optimizer%set_step_count('w', 7_c_int64_t)
    call expect(optimizer%step_count('w') == 7, 'the count')
    call optimizer%reset_state('w')
    call optimizer%refresh_masters()
    call optimizer%refresh_master('w')
    call expect(optimizer%step_count('w') == 0, 'a reset')
    call optimizer%rebind_several(['w'], gradients=[fusestep_array(dw), fusestep_array(w)], stat=stat)
    call expect(stat == fusestep_error, 'lists of unequal lengths')
    call optimizer%rebind_several(['w'], gradients=[fusestep_array(dw)])
    call optimizer%rebind_several(['w'], [fusestep_array(dw)], [fusestep_array(w)])
    call optimizer%zero_grad()
    call expect(all(near(w, 0d0)), 'arrays that trade places')

    call optimizer%create([group], fusestep_options(loss_scaling=.true.))
    call optimizer%set_loss_scale(8d0)
    call optimizer%copy_loss_scale(fusestep_array(scale))
    call expect(near(scale, 8d0), 'the loss scale')
    call expect(fusestep_version() /= '', 'the version')
    call expect(index(fusestep_build_info(), 'FuseStep '//fusestep_version()) == 1, 'the build')
    call optimizer%destroy()
  end subroutine

end program
