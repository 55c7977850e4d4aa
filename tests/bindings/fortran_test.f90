! SPDX-License-Identifier: Apache-2.0
! The Fortran module. Expected values are worked out from the rules' formulas.
program fortran_test
  use, intrinsic :: iso_c_binding
  use fusestep
  implicit none

  real, target :: w(1, 2), dw(1, 2), other(1, 2), stack(1, 2, 2), dstack(1, 2, 2)
  real, target :: large(64, 128), dlarge(64, 128)
  type(fusestep_group) :: group
  type(fusestep_optimizer) :: optimizer
  type(fusestep_report) :: report
  type(fusestep_load_result) :: result
  type(fusestep_tensor_norms) :: norms
  type(fusestep_snapshot) :: snapshot
  real(c_double), target :: weight_sum
  integer :: stat

  call expect_step(fusestep_adam(lr=0.1d0, weight_decay=0.5d0), 0.85, 'adam')
  call expect_step(fusestep_lion(lr=0.1d0), 0.9, 'lion')
  call expect_step(fusestep_lamb(lr=0.1d0, weight_decay=0.5d0), 0.9, 'lamb')
  call expect_step(fusestep_sgd(lr=0.1d0, momentum=0.5d0, nesterov=.true.), 0.55, 'sgd')
  call expect_step(fusestep_muon(lr=0.1d0, ns_steps=1), 1 - 0.06*0.701, 'muon')
  call expect_step(fusestep_muon(lr=0.1d0, ns_steps=2, ns_schedule= &
                                 reshape([0.5d0, 0d0, 0d0, 0d0, 2d0], [3, 16], pad=[0d0])), &
                   1 - 0.06*0.25, 'a schedule for muon')
  call expect_step(fusestep_soap(lr=0.1d0, eps=1d0), 1 - 0.06*5/6, 'soap')

  stack = 1
  dstack = reshape([3, 4, 8, 6], shape(dstack))
  call group%create('g', fusestep_soap(lr=0.1d0, eps=1d0))
  call group%add('stack', fusestep_array(stack), fusestep_array(dstack), &
                 fusestep_tensor_options(matrices=fusestep_matrices_stack_last))
  call optimizer%create([group])
  call optimizer%step()
  call expect(all(abs(stack(1, 1, :) - [1 - 0.06*5/6, 1 - 0.08*10/11]) < 1e-5), 'a stack')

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

  call start(fusestep_schedule_free(lr=0.25d0))
  call optimizer%create([group])
  call optimizer%step()
  call optimizer%snapshot(snapshot)
  call optimizer%step()
  call optimizer%swap_averages()
  call expect(abs(w(1, 1) - 0.625) < 1e-5, 'the mean of z')
  call optimizer%swap_averages()
  call optimizer%write_rule_state('w', 'z', fusestep_array(other))
  call optimizer%read_rule_state('w', 'weight_sum', fusestep_array(weight_sum))
  call expect(abs(weight_sum - 0.125) < 1e-9, 'a number by its name')
  call optimizer%restore(snapshot)
  call optimizer%read_rule_state('w', 'z', fusestep_array(other))
  call expect(maxval(abs(other - 0.75) + abs(w - 0.75)) < 1e-5, 'a restored snapshot')
  call snapshot%destroy()

  call start(fusestep_broyden())
  call optimizer%create([group])
  do
    dw = 2*(w - 3)
    call optimizer%step(loss=real(sum((w - 3)**2), c_double))
    report = optimizer%report()
    if (report%finished .or. report%evaluations > 100) exit
  end do
  call optimizer%restore_best()
  call expect(maxval(abs(w - 3)) < 1e-5 .and. report%loss < 1e-9, 'the minimum')
  call expect(report%stop_reason == fusestep_stop_reason_converged, 'why it stopped')
  call optimizer%objective_changed()
  report = optimizer%report()
  call expect(.not. logical(report%finished), 'a new objective')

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
