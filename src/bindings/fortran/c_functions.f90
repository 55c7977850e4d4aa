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
      type(c_ptr), value :: group, options
      character(kind=c_char), intent(in) :: name(*)
      type(fusestep_array), intent(in) :: weight, gradient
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
  end interface

end module
