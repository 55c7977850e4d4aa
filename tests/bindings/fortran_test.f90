! SPDX-License-Identifier: Apache-2.0
! The Fortran module. Expected values are worked out from the rules' formulas.
program fortran_test
  use, intrinsic :: iso_c_binding
  use fusestep
  implicit none

  interface
    integer(c_int) function fill_defaults(words) bind(c, name='fusestep_fill_defaults')
      import
      integer(c_size_t) :: words(*)
    end function
  end interface

  real, target :: w(1, 2), dw(1, 2), other(1, 2)
  real, target :: large(64, 128), dlarge(64, 128)
  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer
  type(fusestep_report) :: report
  type(fusestep_load_result) :: result
  type(fusestep_tensor_norms) :: norms
  integer :: stat

  call expect_defaults(fusestep_adam(), 'adam')
  call expect_defaults(fusestep_lion(), 'lion')
  call expect_defaults(fusestep_lamb(), 'lamb')
  call expect_defaults(fusestep_sgd(), 'sgd')
  call expect_defaults(fusestep_muon(), 'muon')
  call expect_defaults(fusestep_options(), 'options')
  call expect_defaults(fusestep_group_options(), 'group options')
  call expect_defaults(fusestep_tensor_options(), 'tensor options')
  call expect_defaults(fusestep_step_options(), 'step options')
  call expect_defaults(fusestep_sharding(), 'sharding')
  call expect_defaults(fusestep_checkpoint_options(), 'checkpoint options')
  call expect_defaults(fusestep_report(), 'report')
  call expect_defaults(fusestep_load_result(), 'load result')
  call expect_defaults(fusestep_tensor_norms(), 'tensor norms')
  call expect_defaults(fusestep_trust_ratio(), 'trust ratio')

  call expect_step(fusestep_adam(lr=0.1d0, weight_decay=0.5d0), 0.85, 'adam')
  call expect_step(fusestep_lion(lr=0.1d0), 0.9, 'lion')
  call expect_step(fusestep_lamb(lr=0.1d0, weight_decay=0.5d0), 0.9, 'lamb')
  call expect_step(fusestep_sgd(lr=0.1d0, momentum=0.5d0, nesterov=.true.), 0.55, 'sgd')
  call expect_step(fusestep_muon(lr=0.1d0, ns_steps=1), 1 - 0.06*0.701, 'muon')
  call expect_step(fusestep_muon(lr=0.1d0, ns_steps=2, ns_schedule= &
                                 reshape([0.5d0, 0d0, 0d0, 0d0, 2d0], [3, 16], pad=[0d0])), &
                   1 - 0.06*0.25, 'a schedule for muon')

  call start(fusestep_sgd(lr=1d0))
  call optimizer%create([group], fusestep_options(clip_norm=1d0))
  call optimizer%step(fusestep_step_options(gradient_multiplier=2d0))
  report = optimizer%report()
  call expect(report%applied .and. abs(report%gradient_norm - 10) < 1e-5, 'the norm')
  call expect(abs(w(1, 1) - 0.4) < 1e-5, 'clipping')

  other = 1
  call optimizer%set_clip_norm(100d0)
  call optimizer%set_rule('g', fusestep_sgd(lr=5d0, weight_decay=1d0))
  call optimizer%set_learning_rate('g', 0.5d0)
  call optimizer%set_has_gradient('w', .false.)
  call optimizer%step()
  call expect(abs(w(1, 1) - 0.4) < 1e-5, 'no gradient')
  call optimizer%rebind('w', gradient=fusestep_array(other))
  call optimizer%step()
  call expect(abs(w(1, 1) + 0.3) < 1e-5, 'changed settings')
  call optimizer%zero_grad()
  call expect(maxval(abs(other)) < tiny(other), 'zero_grad')

  w = 1
  call group%create('g', fusestep_sgd(lr=1d0), &
                    fusestep_group_options(average=.true., average_decay=0.75d0, &
                                           schedule_decay=fusestep_decay_linear, &
                                           schedule_stable_steps=1, schedule_total_steps=2))
  call group%add('w', fusestep_array(w), fusestep_array(dw))
  call optimizer%create([group], fusestep_options(clip_norm=5d0, clip_eps=5d0))
  call optimizer%step()
  call optimizer%step(fusestep_step_options(tensor_norms=.true.))
  norms = optimizer%tensor_norms('w')
  call expect(abs(norms%gradient - 5) + abs(norms%update - 2.5) < 1e-5, 'norms')
  call optimizer%swap_averages()
  call expect(abs(w(1, 2) + 0.375) < 1e-5, 'the average')
  call optimizer%swap_averages()
  call expect(abs(w(1, 2) + 3) < 1e-5, 'the weight behind the average')

  large = 1
  dlarge = 1
  call group%create('large', fusestep_adam(lr=0.1d0))
  call group%add('large', fusestep_array(large), fusestep_array(dlarge))
  call optimizer%create([group])
  call optimizer%save('fortran_test.h5')
  call group%create('large', fusestep_adam(lr=0.1d0), &
                    fusestep_group_options(moments=fusestep_moments_int8))
  call group%add('large', fusestep_array(large), fusestep_array(dlarge))
  call optimizer%add_group(group, stat)
  call expect(stat == fusestep_error, 'a repeated name')
  call optimizer%create([group])
  call optimizer%load('fortran_test.h5', result=result)
  call expect(result%loaded .and. result%encoded_again == 1, 'fp32 moments into 8 bits')
  call optimizer%step(fusestep_step_options(zero_grad=.true.))
  call expect(maxval(abs(large - 0.9)) < 5e-3, '8-bit moments')
  call expect(maxval(abs(dlarge)) < tiny(dlarge), 'zero_grad in a step')

  call optimizer%load('no such file.h5', stat=stat)
  call expect(stat == fusestep_error, 'a missing file')
  call group%create('g', 1d0, stat=stat)
  call expect(stat == fusestep_error, 'a number for a rule')
  call start(fusestep_sgd(lr=0.25d0))
  call optimizer%create([group], fusestep_options(device_id=-2), stat=stat)
  call expect(index(fusestep_last_error(), 'device_id is -2') > 0, 'a device that cannot be')
  call optimizer%create([group])
  call optimizer%step()
  call optimizer%wait()
  call expect(abs(w(1, 1) - 0.25) < 1e-5, 'a step that was waited for')
  call fusestep_finalize(stat)
  call expect(stat == fusestep_error, 'finalising under a live optimizer')
  call group%destroy()
  call optimizer%destroy()
  call fusestep_finalize()
  call optimizer%step(stat=stat)
  call expect(stat == fusestep_error, 'a destroyed optimizer')

contains

  include 'expect.inc'

  !> The library writes its own defaults over a copy, and must find nothing to change.
  subroutine expect_defaults(settings, what)
    class(*), intent(in) :: settings
    character(*), intent(in) :: what
    integer(c_size_t) :: ours(storage_size(settings)/storage_size(0_c_size_t)), filled(size(ours))
    ours = transfer(settings, ours, size(ours))
    ours(1) = storage_size(settings)/8
    filled = ours
    call expect(fill_defaults(filled) == fusestep_ok, 'the kind and size of '//what)
    call expect(all(filled == ours), 'the defaults of '//what)
  end subroutine

  subroutine start(rule)
    class(*), intent(in) :: rule
    w = 1
    dw(1, :) = [3, 4]
    call group%create('g', rule)
    call group%add('w', fusestep_array(w), fusestep_array(dw))
  end subroutine

  subroutine expect_step(rule, expected, what)
    class(*), intent(in) :: rule
    real, intent(in) :: expected
    character(*), intent(in) :: what
    call start(rule)
    call optimizer%create([group])
    call optimizer%step()
    call expect(abs(w(1, 1) - expected) < 1e-5, what)
  end subroutine

end program
