! SPDX-License-Identifier: Apache-2.0
! The functions of fusestep.h that the module fusestep calls.
module fusestep_c_functions
  use, intrinsic :: iso_c_binding
  implicit none

  interface
    integer(c_size_t) function c_length(text) bind(c, name='strlen')
      import
      type(c_ptr), value :: text
    end function

    ! begin generated in_fortran.interfaces: set_strides
    type(c_ptr) function c_last_error() &
      bind(c, name='fusestep_last_error')
      import
    end function
    type(c_ptr) function c_version() &
      bind(c, name='fusestep_version')
      import
    end function
    type(c_ptr) function c_build_info() &
      bind(c, name='fusestep_build_info')
      import
    end function
    integer(c_int) function c_finalize() &
      bind(c, name='fusestep_finalize')
      import
    end function
    integer(c_int) function c_group_create(group, name, rule, options) &
      bind(c, name='fusestep_group_create')
      import
      type(c_ptr) :: group
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), value :: rule
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_group_add(group, name, weight, gradient, options) &
      bind(c, name='fusestep_group_add')
      import
      type(c_ptr), value :: group
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), value :: weight
      type(c_ptr), value :: gradient
      type(c_ptr), value :: options
    end function
    subroutine c_group_destroy(group) &
      bind(c, name='fusestep_group_destroy')
      import
      type(c_ptr), value :: group
    end subroutine
    integer(c_int) function c_create(optimizer, groups, group_count, options, sharding) &
      bind(c, name='fusestep_create')
      import
      type(c_ptr) :: optimizer
      type(c_ptr), intent(in) :: groups(*)
      integer(c_size_t), value :: group_count
      type(c_ptr), value :: options
      type(c_ptr), value :: sharding
    end function
    subroutine c_destroy(optimizer) &
      bind(c, name='fusestep_destroy')
      import
      type(c_ptr), value :: optimizer
    end subroutine
    integer(c_int) function c_step(optimizer, options) &
      bind(c, name='fusestep_step')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_measure(optimizer, options) &
      bind(c, name='fusestep_measure')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_apply(optimizer, gradient_norm, veto) &
      bind(c, name='fusestep_apply')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: gradient_norm
      logical(c_bool), value :: veto
    end function
    integer(c_int) function c_close_window(optimizer, options) &
      bind(c, name='fusestep_close_window')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_set_next_step(optimizer, gradient_multiplier, last_in_window) &
      bind(c, name='fusestep_set_next_step')
      import
      type(c_ptr), value :: optimizer
      real(c_double), value :: gradient_multiplier
      logical(c_bool), value :: last_in_window
    end function
    integer(c_int) function c_zero_grad(optimizer) &
      bind(c, name='fusestep_zero_grad')
      import
      type(c_ptr), value :: optimizer
    end function
    integer(c_int) function c_wait(optimizer) &
      bind(c, name='fusestep_wait')
      import
      type(c_ptr), value :: optimizer
    end function
    integer(c_int) function c_get_report(optimizer, report) &
      bind(c, name='fusestep_get_report')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: report
    end function
    integer(c_int) function c_get_tensor_norms(optimizer, tensor, norms) &
      bind(c, name='fusestep_get_tensor_norms')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      type(c_ptr), value :: norms
    end function
    integer(c_int) function c_get_trust_ratio(optimizer, tensor, ratio) &
      bind(c, name='fusestep_get_trust_ratio')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      type(c_ptr), value :: ratio
    end function
    integer(c_int) function c_get_text(optimizer, list, index, text) &
      bind(c, name='fusestep_get_text')
      import
      type(c_ptr), value :: optimizer
      integer(c_int), value :: list
      integer(c_size_t), value :: index
      type(c_ptr) :: text
    end function
    integer(c_int) function c_gradients_ready(optimizer, tensors, tensor_count) &
      bind(c, name='fusestep_gradients_ready')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: tensors
      integer(c_size_t), value :: tensor_count
    end function
    integer(c_int) function c_wait_for_weights(optimizer, tensors, tensor_count) &
      bind(c, name='fusestep_wait_for_weights')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: tensors
      integer(c_size_t), value :: tensor_count
    end function
    integer(c_int) function c_add_group(optimizer, group) &
      bind(c, name='fusestep_add_group')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: group
    end function
    integer(c_int) function c_set_has_gradient(optimizer, tensor, has_gradient) &
      bind(c, name='fusestep_set_has_gradient')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      logical(c_bool), value :: has_gradient
    end function
    integer(c_int) function c_rebind(optimizer, tensor, weight, gradient) &
      bind(c, name='fusestep_rebind')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      type(c_ptr), value :: weight
      type(c_ptr), value :: gradient
    end function
    integer(c_int) function c_rebind_several(optimizer, tensors, weights, gradients, tensor_count) &
      bind(c, name='fusestep_rebind_several')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: tensors
      type(c_ptr), intent(in) :: weights(*)
      type(c_ptr), intent(in) :: gradients(*)
      integer(c_size_t), value :: tensor_count
    end function
    integer(c_int) function c_get_rule(optimizer, group, rule) &
      bind(c, name='fusestep_get_rule')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: group(*)
      type(c_ptr), value :: rule
    end function
    integer(c_int) function c_get_group_options(optimizer, group, options) &
      bind(c, name='fusestep_get_group_options')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: group(*)
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_get_scheduled_learning_rate(optimizer, group, lr) &
      bind(c, name='fusestep_get_scheduled_learning_rate')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: group(*)
      real(c_double) :: lr
    end function
    integer(c_int) function c_set_group_options(optimizer, group, options) &
      bind(c, name='fusestep_set_group_options')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: group(*)
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_set_rule(optimizer, group, rule) &
      bind(c, name='fusestep_set_rule')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: group(*)
      type(c_ptr), value :: rule
    end function
    integer(c_int) function c_set_learning_rate(optimizer, group, lr) &
      bind(c, name='fusestep_set_learning_rate')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: group(*)
      real(c_double), value :: lr
    end function
    integer(c_int) function c_set_clip_norm(optimizer, clip_norm) &
      bind(c, name='fusestep_set_clip_norm')
      import
      type(c_ptr), value :: optimizer
      real(c_double), value :: clip_norm
    end function
    integer(c_int) function c_set_loss_scale(optimizer, scale) &
      bind(c, name='fusestep_set_loss_scale')
      import
      type(c_ptr), value :: optimizer
      real(c_double), value :: scale
    end function
    integer(c_int) function c_copy_loss_scale(optimizer, destination) &
      bind(c, name='fusestep_copy_loss_scale')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: destination
    end function
    integer(c_int) function c_set_steps(optimizer, steps) &
      bind(c, name='fusestep_set_steps')
      import
      type(c_ptr), value :: optimizer
      integer(c_int64_t), value :: steps
    end function
    integer(c_int) function c_read_state(optimizer, tensor, state, destination) &
      bind(c, name='fusestep_read_state')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      integer(c_int), value :: state
      type(c_ptr), value :: destination
    end function
    integer(c_int) function c_write_state(optimizer, tensor, state, source) &
      bind(c, name='fusestep_write_state')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      integer(c_int), value :: state
      type(c_ptr), value :: source
    end function
    integer(c_int) function c_read_rule_state(optimizer, tensor, array, destination) &
      bind(c, name='fusestep_read_rule_state')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      character(kind=c_char), intent(in) :: array(*)
      type(c_ptr), value :: destination
    end function
    integer(c_int) function c_write_rule_state(optimizer, tensor, array, source) &
      bind(c, name='fusestep_write_rule_state')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      character(kind=c_char), intent(in) :: array(*)
      type(c_ptr), value :: source
    end function
    integer(c_int) function c_get_step_count(optimizer, tensor, count) &
      bind(c, name='fusestep_get_step_count')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      integer(c_int64_t) :: count
    end function
    integer(c_int) function c_set_step_count(optimizer, tensor, count) &
      bind(c, name='fusestep_set_step_count')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      integer(c_int64_t), value :: count
    end function
    integer(c_int) function c_reset_state(optimizer, tensor) &
      bind(c, name='fusestep_reset_state')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
    end function
    integer(c_int) function c_refresh_masters(optimizer) &
      bind(c, name='fusestep_refresh_masters')
      import
      type(c_ptr), value :: optimizer
    end function
    integer(c_int) function c_refresh_master(optimizer, tensor) &
      bind(c, name='fusestep_refresh_master')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
    end function
    integer(c_int) function c_swap_averages(optimizer) &
      bind(c, name='fusestep_swap_averages')
      import
      type(c_ptr), value :: optimizer
    end function
    integer(c_int) function c_restore_best(optimizer) &
      bind(c, name='fusestep_restore_best')
      import
      type(c_ptr), value :: optimizer
    end function
    integer(c_int) function c_objective_changed(optimizer) &
      bind(c, name='fusestep_objective_changed')
      import
      type(c_ptr), value :: optimizer
    end function
    integer(c_int) function c_take_snapshot(optimizer, snapshot) &
      bind(c, name='fusestep_take_snapshot')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr) :: snapshot
    end function
    integer(c_int) function c_restore(optimizer, snapshot) &
      bind(c, name='fusestep_restore')
      import
      type(c_ptr), value :: optimizer
      type(c_ptr), value :: snapshot
    end function
    subroutine c_snapshot_destroy(snapshot) &
      bind(c, name='fusestep_snapshot_destroy')
      import
      type(c_ptr), value :: snapshot
    end subroutine
    integer(c_int) function c_attach(optimizer, name, array) &
      bind(c, name='fusestep_attach')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), value :: array
    end function
    integer(c_int) function c_set_integer(optimizer, name, value) &
      bind(c, name='fusestep_set_integer')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int64_t), value :: value
    end function
    integer(c_int) function c_set_real(optimizer, name, value) &
      bind(c, name='fusestep_set_real')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      real(c_double), value :: value
    end function
    integer(c_int) function c_set_string(optimizer, name, value) &
      bind(c, name='fusestep_set_string')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      character(kind=c_char), intent(in) :: value(*)
    end function
    integer(c_int) function c_remove_value(optimizer, name) &
      bind(c, name='fusestep_remove_value')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
    end function
    integer(c_int) function c_get_integer(optimizer, name, value) &
      bind(c, name='fusestep_get_integer')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int64_t) :: value
    end function
    integer(c_int) function c_get_real(optimizer, name, value) &
      bind(c, name='fusestep_get_real')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      real(c_double) :: value
    end function
    integer(c_int) function c_get_string(optimizer, name, value) &
      bind(c, name='fusestep_get_string')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr) :: value
    end function
    integer(c_int) function c_set_per_rank(optimizer, name, is_per_rank) &
      bind(c, name='fusestep_set_per_rank')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      logical(c_bool), value :: is_per_rank
    end function
    integer(c_int) function c_set_piece(optimizer, name, axes, global_shape, offsets) &
      bind(c, name='fusestep_set_piece')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      integer(c_size_t), value :: axes
      integer(c_int64_t) :: global_shape(*)
      type(c_ptr), value :: offsets
    end function
    integer(c_int) function c_set_hint(optimizer, key, value) &
      bind(c, name='fusestep_set_hint')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: key(*)
      type(c_ptr), value :: value
    end function
    integer(c_int) function c_save(optimizer, path, options) &
      bind(c, name='fusestep_save')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_load(optimizer, path, options, result) &
      bind(c, name='fusestep_load')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), value :: options
      type(c_ptr), value :: result
    end function
    integer(c_int) function c_export_weights(optimizer, path) &
      bind(c, name='fusestep_export_weights')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: path(*)
    end function
    integer(c_int) function c_wait_for_save(optimizer) &
      bind(c, name='fusestep_wait_for_save')
      import
      type(c_ptr), value :: optimizer
    end function
    integer(c_int) function c_save_several(optimizers, names, count, path, options) &
      bind(c, name='fusestep_save_several')
      import
      type(c_ptr), intent(in) :: optimizers(*)
      type(c_ptr), value :: names
      integer(c_size_t), value :: count
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), value :: options
    end function
    integer(c_int) function c_load_several(optimizers, names, count, path, options, result) &
      bind(c, name='fusestep_load_several')
      import
      type(c_ptr), intent(in) :: optimizers(*)
      type(c_ptr), value :: names
      integer(c_size_t), value :: count
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), value :: options
      type(c_ptr), value :: result
    end function
    integer(c_int) function c_export_weights_several(optimizers, names, count, path) &
      bind(c, name='fusestep_export_weights_several')
      import
      type(c_ptr), intent(in) :: optimizers(*)
      type(c_ptr), value :: names
      integer(c_size_t), value :: count
      character(kind=c_char), intent(in) :: path(*)
    end function
    ! end generated
  end interface

end module
