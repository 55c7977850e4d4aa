! SPDX-License-Identifier: Apache-2.0
! The functions of fusestep.h that the module fusestep calls.
module fusestep_c_functions
  use, intrinsic :: iso_c_binding
  use fusestep_arrays, only: fusestep_array
  implicit none

  interface
    type(c_ptr) function c_last_error() bind(c, name='fusestep_last_error')
      import
    end function

    integer(c_size_t) function c_length(text) bind(c, name='strlen')
      import
      type(c_ptr), value :: text
    end function

    subroutine c_group_destroy(group) bind(c, name='fusestep_group_destroy')
      import
      type(c_ptr), value :: group
    end subroutine

    subroutine c_destroy(optimizer) bind(c, name='fusestep_destroy')
      import
      type(c_ptr), value :: optimizer
    end subroutine

    integer(c_int) function c_group_create(group, name, rule, options) &
      bind(c, name='fusestep_group_create')
      import
      type(c_ptr) :: group
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), value :: rule, options
    end function

    integer(c_int) function c_group_add(group, name, weight, gradient, options) &
      bind(c, name='fusestep_group_add')
      import
      type(c_ptr), value :: group, gradient, options
      character(kind=c_char), intent(in) :: name(*)
      type(fusestep_array), intent(in) :: weight
    end function

    integer(c_int) function c_create(optimizer, groups, count, options, sharding) &
      bind(c, name='fusestep_create')
      import
      type(c_ptr) :: optimizer, groups(*)
      integer(c_size_t), value :: count
      type(c_ptr), value :: options, sharding
    end function

    integer(c_int) function c_step(optimizer, options) bind(c, name='fusestep_step')
      import
      type(c_ptr), value :: optimizer, options
    end function

    integer(c_int) function c_zero_grad(optimizer) bind(c, name='fusestep_zero_grad')
      import
      type(c_ptr), value :: optimizer
    end function

    integer(c_int) function c_wait(optimizer) bind(c, name='fusestep_wait')
      import
      type(c_ptr), value :: optimizer
    end function

    integer(c_int) function c_finalize() bind(c, name='fusestep_finalize')
      import
    end function

    integer(c_int) function c_get_report(optimizer, report) bind(c, name='fusestep_get_report')
      import
      type(c_ptr), value :: optimizer, report
    end function

    integer(c_int) function c_get_tensor_norms(optimizer, tensor, norms) &
      bind(c, name='fusestep_get_tensor_norms')
      import
      type(c_ptr), value :: optimizer, norms
      character(kind=c_char), intent(in) :: tensor(*)
    end function

    integer(c_int) function c_swap_averages(optimizer) bind(c, name='fusestep_swap_averages')
      import
      type(c_ptr), value :: optimizer
    end function

    integer(c_int) function c_add_group(optimizer, group) bind(c, name='fusestep_add_group')
      import
      type(c_ptr), value :: optimizer, group
    end function

    integer(c_int) function c_set_has_gradient(optimizer, tensor, has_gradient) &
      bind(c, name='fusestep_set_has_gradient')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      logical(c_bool), value :: has_gradient
    end function

    integer(c_int) function c_gradients_ready(optimizer, tensors, count) &
      bind(c, name='fusestep_gradients_ready')
      import
      type(c_ptr), value :: optimizer, tensors
      integer(c_size_t), value :: count
    end function

    integer(c_int) function c_wait_for_weights(optimizer, tensors, count) &
      bind(c, name='fusestep_wait_for_weights')
      import
      type(c_ptr), value :: optimizer, tensors
      integer(c_size_t), value :: count
    end function

    integer(c_int) function c_rebind(optimizer, tensor, weight, gradient) &
      bind(c, name='fusestep_rebind')
      import
      type(c_ptr), value :: optimizer, weight, gradient
      character(kind=c_char), intent(in) :: tensor(*)
    end function

    integer(c_int) function c_set_rule(optimizer, group, rule) bind(c, name='fusestep_set_rule')
      import
      type(c_ptr), value :: optimizer, rule
      character(kind=c_char), intent(in) :: group(*)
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

    integer(c_int) function c_attach(optimizer, name, array) bind(c, name='fusestep_attach')
      import
      type(c_ptr), value :: optimizer, array
      character(kind=c_char), intent(in) :: name(*)
    end function

    integer(c_int) function c_save(optimizer, path, options) bind(c, name='fusestep_save')
      import
      type(c_ptr), value :: optimizer, options
      character(kind=c_char), intent(in) :: path(*)
    end function

    integer(c_int) function c_load(optimizer, path, options, found) bind(c, name='fusestep_load')
      import
      type(c_ptr), value :: optimizer, options, found
      character(kind=c_char), intent(in) :: path(*)
    end function

    integer(c_int) function c_measure(optimizer, options) bind(c, name='fusestep_measure')
      import
      type(c_ptr), value :: optimizer, options
    end function

    integer(c_int) function c_close_window(optimizer, options) bind(c, name='fusestep_close_window')
      import
      type(c_ptr), value :: optimizer, options
    end function

    integer(c_int) function c_apply(optimizer, gradient_norm, veto) bind(c, name='fusestep_apply')
      import
      type(c_ptr), value :: optimizer, gradient_norm
      logical(c_bool), value :: veto
    end function

    integer(c_int) function c_set_next_step(optimizer, multiplier, last_in_window) &
      bind(c, name='fusestep_set_next_step')
      import
      type(c_ptr), value :: optimizer
      real(c_double), value :: multiplier
      logical(c_bool), value :: last_in_window
    end function

    integer(c_int) function c_get_trust_ratio(optimizer, tensor, ratio) &
      bind(c, name='fusestep_get_trust_ratio')
      import
      type(c_ptr), value :: optimizer, ratio
      character(kind=c_char), intent(in) :: tensor(*)
    end function

    integer(c_int) function c_get_text(optimizer, list, index, text) &
      bind(c, name='fusestep_get_text')
      import
      type(c_ptr), value :: optimizer
      integer(c_int), value :: list
      integer(c_size_t), value :: index
      type(c_ptr) :: text
    end function

    integer(c_int) function c_rebind_several(optimizer, tensors, weights, gradients, count) &
      bind(c, name='fusestep_rebind_several')
      import
      type(c_ptr), value :: optimizer, tensors
      type(c_ptr), intent(in) :: weights(*), gradients(*)
      integer(c_size_t), value :: count
    end function

    integer(c_int) function c_get_rule(optimizer, group, rule) bind(c, name='fusestep_get_rule')
      import
      type(c_ptr), value :: optimizer, rule
      character(kind=c_char), intent(in) :: group(*)
    end function

    integer(c_int) function c_get_group_options(optimizer, group, options) &
      bind(c, name='fusestep_get_group_options')
      import
      type(c_ptr), value :: optimizer, options
      character(kind=c_char), intent(in) :: group(*)
    end function

    integer(c_int) function c_set_group_options(optimizer, group, options) &
      bind(c, name='fusestep_set_group_options')
      import
      type(c_ptr), value :: optimizer, options
      character(kind=c_char), intent(in) :: group(*)
    end function

    integer(c_int) function c_get_scheduled_learning_rate(optimizer, group, lr) &
      bind(c, name='fusestep_get_scheduled_learning_rate')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: group(*)
      real(c_double) :: lr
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
      type(fusestep_array), intent(in) :: destination
    end function

    integer(c_int) function c_set_steps(optimizer, steps) bind(c, name='fusestep_set_steps')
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
      type(fusestep_array), intent(in) :: destination
    end function

    integer(c_int) function c_write_state(optimizer, tensor, state, source) &
      bind(c, name='fusestep_write_state')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
      integer(c_int), value :: state
      type(fusestep_array), intent(in) :: source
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

    integer(c_int) function c_reset_state(optimizer, tensor) bind(c, name='fusestep_reset_state')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
    end function

    integer(c_int) function c_refresh_masters(optimizer) bind(c, name='fusestep_refresh_masters')
      import
      type(c_ptr), value :: optimizer
    end function

    integer(c_int) function c_refresh_master(optimizer, tensor) &
      bind(c, name='fusestep_refresh_master')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: tensor(*)
    end function

    integer(c_int) function c_set_integer(optimizer, name, value) &
      bind(c, name='fusestep_set_integer')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int64_t), value :: value
    end function

    integer(c_int) function c_set_real(optimizer, name, value) bind(c, name='fusestep_set_real')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      real(c_double), value :: value
    end function

    integer(c_int) function c_set_string(optimizer, name, value) bind(c, name='fusestep_set_string')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*), value(*)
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
      type(c_ptr), value :: optimizer, offsets
      character(kind=c_char), intent(in) :: name(*)
      integer(c_size_t), value :: axes
      integer(c_int64_t), intent(in) :: global_shape(*)
    end function

    integer(c_int) function c_set_hint(optimizer, key, value) bind(c, name='fusestep_set_hint')
      import
      type(c_ptr), value :: optimizer, value
      character(kind=c_char), intent(in) :: key(*)
    end function

    integer(c_int) function c_remove_value(optimizer, name) bind(c, name='fusestep_remove_value')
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

    integer(c_int) function c_get_real(optimizer, name, value) bind(c, name='fusestep_get_real')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      real(c_double) :: value
    end function

    integer(c_int) function c_get_string(optimizer, name, value) bind(c, name='fusestep_get_string')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr) :: value
    end function

    integer(c_int) function c_export_weights(optimizer, path) &
      bind(c, name='fusestep_export_weights')
      import
      type(c_ptr), value :: optimizer
      character(kind=c_char), intent(in) :: path(*)
    end function

    integer(c_int) function c_wait_for_save(optimizer) bind(c, name='fusestep_wait_for_save')
      import
      type(c_ptr), value :: optimizer
    end function

    integer(c_int) function c_save_several(optimizers, names, count, path, options) &
      bind(c, name='fusestep_save_several')
      import
      type(c_ptr), intent(in) :: optimizers(*)
      type(c_ptr), value :: names, options
      integer(c_size_t), value :: count
      character(kind=c_char), intent(in) :: path(*)
    end function

    integer(c_int) function c_load_several(optimizers, names, count, path, options, found) &
      bind(c, name='fusestep_load_several')
      import
      type(c_ptr), intent(in) :: optimizers(*)
      type(c_ptr), value :: names, options, found
      integer(c_size_t), value :: count
      character(kind=c_char), intent(in) :: path(*)
    end function

    integer(c_int) function c_export_weights_several(optimizers, names, count, path) &
      bind(c, name='fusestep_export_weights_several')
      import
      type(c_ptr), intent(in) :: optimizers(*)
      type(c_ptr), value :: names
      integer(c_size_t), value :: count
      character(kind=c_char), intent(in) :: path(*)
    end function

    type(c_ptr) function c_version() bind(c, name='fusestep_version')
      import
    end function

    type(c_ptr) function c_build_info() bind(c, name='fusestep_build_info')
      import
    end function
  end interface

end module
