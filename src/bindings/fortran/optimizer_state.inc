! SPDX-License-Identifier: Apache-2.0
! The optimizer's tensors, settings and state; part of optimizer.f90.

  !> Adds a group of tensors. Their step counts start at 0.
  subroutine add_group(self, group, stat)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_group), intent(in) :: group
    integer, intent(out), optional :: stat
    call finish(c_add_group(self%handle, group_handle(group)), stat)
  end subroutine

  !> Marks a tensor as having a gradient or not. Steps leave a tensor without one untouched.
  subroutine set_has_gradient(self, tensor, has_gradient, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    logical, intent(in) :: has_gradient
    integer, intent(out), optional :: stat
    call finish(c_set_has_gradient(self%handle, terminated(tensor), &
                                   logical(has_gradient, c_bool)), stat)
  end subroutine

  !> Gives a tensor new arrays, and keeps its state. Without `weight`, the current one stays.
  !> Without `gradient`, the tensor is marked as having none.
  subroutine rebind(self, tensor, weight, gradient, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    type(fusestep_array), intent(in), optional, target :: weight, gradient
    integer, intent(out), optional :: stat
    call finish(c_rebind(self%handle, terminated(tensor), address_of(weight), &
                         address_of(gradient)), stat)
  end subroutine

  !> Rebinds several tensors at once, so they may also swap arrays with each other.
  subroutine rebind_several(self, tensors, weights, gradients, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensors(:)
    type(fusestep_array), intent(in), optional, target :: weights(:), gradients(:)
    integer, intent(out), optional :: stat
    type(c_names), target :: list
    type(c_ptr) :: arrays(size(tensors), 2)
    integer :: k, count
    ! Lists of unequal lengths leave a name null, which C refuses.
    count = size(tensors)
    if (present(weights)) count = merge(count, 0, size(weights) == size(tensors))
    if (present(gradients)) count = merge(count, 0, size(gradients) == size(tensors))
    arrays = c_null_ptr
    do k = 1, count
      if (present(weights)) arrays(k, 1) = c_loc(weights(k))
      if (present(gradients)) arrays(k, 2) = c_loc(gradients(k))
    end do
    call finish(c_rebind_several(self%handle, address_of_names(tensors(:count), size(tensors), list), &
                                 arrays(:, 1), arrays(:, 2), size(tensors, kind=c_size_t)), stat)
  end subroutine

  function words_of_rule(self, group, defaults, stat) result(words)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    class(*), intent(in) :: defaults
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    integer(c_size_t) :: words(size(copy%words))
    call finish(c_get_rule(self%handle, terminated(group), address_of_words(defaults, copy)), stat)
    words = copy%words
  end function

  ! begin generated in_fortran.rule_getters
  !> Gives the settings of a group whose rule is `fusestep_adam`.
  subroutine get_adam(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_adam), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_broyden`.
  subroutine get_broyden(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_broyden), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_lamb`.
  subroutine get_lamb(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_lamb), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_lbfgs`.
  subroutine get_lbfgs(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_lbfgs), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_lion`.
  subroutine get_lion(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_lion), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_muon`.
  subroutine get_muon(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_muon), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_schedule_free`.
  subroutine get_schedule_free(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_schedule_free), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_sgd`.
  subroutine get_sgd(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_sgd), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  !> Gives the settings of a group whose rule is `fusestep_soap`.
  subroutine get_soap(self, group, rule, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    type(fusestep_soap), intent(out) :: rule
    integer, intent(out), optional :: stat
    rule = transfer(words_of_rule(self, group, rule, stat), rule)
  end subroutine

  ! end generated

  !> Returns a group's options.
  type(fusestep_group_options) function group_options(self, group, stat) result(options)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    call finish(c_get_group_options(self%handle, terminated(group), &
                                    address_of_words(fusestep_group_options(), copy)), stat)
    options = transfer(copy%words, options)
  end function

  !> Returns a group's learning rate for the next step: its `lr` times the schedule's factor.
  real(c_double) function scheduled_learning_rate(self, group, stat) result(lr)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: group
    integer, intent(out), optional :: stat
    lr = 0
    call finish(c_get_scheduled_learning_rate(self%handle, terminated(group), lr), stat)
  end function

  !> Changes a group's options. Those that decide what state is kept cannot change.
  subroutine set_group_options(self, group, options, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: group
    type(fusestep_group_options), intent(in) :: options
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    call finish(c_set_group_options(self%handle, terminated(group), &
                                    address_of_words(options, copy)), stat)
  end subroutine

  !> Changes the settings of a group's rule. It must stay the same kind of rule.
  subroutine set_rule(self, group, rule, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: group
    class(*), intent(in) :: rule
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    call finish(c_set_rule(self%handle, terminated(group), address_of_words(rule, copy)), stat)
  end subroutine

  !> Sets the `lr` of a group's rule. The schedule still multiplies it.
  subroutine set_learning_rate(self, group, lr, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: group
    real(c_double), intent(in) :: lr
    integer, intent(out), optional :: stat
    call finish(c_set_learning_rate(self%handle, terminated(group), lr), stat)
  end subroutine

  !> Sets the norm that gradients are clipped to; infinity clips nothing. The optimizer must have
  !> been made with `clip_norm`, `loss_scaling` or `skip_non_finite`.
  subroutine set_clip_norm(self, clip_norm, stat)
    class(fusestep_optimizer), intent(inout) :: self
    real(c_double), intent(in) :: clip_norm
    integer, intent(out), optional :: stat
    call finish(c_set_clip_norm(self%handle, clip_norm), stat)
  end subroutine

  !> Sets the loss scale. It needs `loss_scaling`, and fails while an accumulation window is open.
  subroutine set_loss_scale(self, scale, stat)
    class(fusestep_optimizer), intent(inout) :: self
    real(c_double), intent(in) :: scale
    integer, intent(out), optional :: stat
    call finish(c_set_loss_scale(self%handle, scale), stat)
  end subroutine

  !> Copies the loss scale to one real number, which may be on the device, without waiting.
  subroutine copy_loss_scale(self, destination, stat)
    class(fusestep_optimizer), intent(in) :: self
    type(fusestep_array), intent(in), target :: destination
    integer, intent(out), optional :: stat
    call finish(c_copy_loss_scale(self%handle, c_loc(destination)), stat)
  end subroutine

  !> Sets the count of applied steps, which drives the schedules.
  subroutine set_steps(self, steps, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer(c_int64_t), intent(in) :: steps
    integer, intent(out), optional :: stat
    call finish(c_set_steps(self%handle, steps), stat)
  end subroutine

  !> Copies an array of a tensor's state, such as `fusestep_state_first_moment`, to `destination`,
  !> which has the weight's shape and kind.
  subroutine read_state(self, tensor, state, destination, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: tensor
    integer(c_int), intent(in) :: state
    type(fusestep_array), intent(in), target :: destination
    integer, intent(out), optional :: stat
    call finish(c_read_state(self%handle, terminated(tensor), state, c_loc(destination)), stat)
  end subroutine

  !> Overwrites an array of a tensor's state. Writing the master also sets the weight.
  subroutine write_state(self, tensor, state, source, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    integer(c_int), intent(in) :: state
    type(fusestep_array), intent(in), target :: source
    integer, intent(out), optional :: stat
    call finish(c_write_state(self%handle, terminated(tensor), state, c_loc(source)), stat)
  end subroutine

  !> Like `read_state`, but finds the array by its name, such as 'z'. A single number is a
  !> scalar of kind `c_double`.
  subroutine read_rule_state(self, tensor, array, destination, stat)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: tensor, array
    type(fusestep_array), intent(in), target :: destination
    integer, intent(out), optional :: stat
    call finish(c_read_rule_state(self%handle, terminated(tensor), terminated(array), &
                                  c_loc(destination)), stat)
  end subroutine

  !> Like `write_state`, but finds the array by its name.
  subroutine write_rule_state(self, tensor, array, source, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor, array
    type(fusestep_array), intent(in), target :: source
    integer, intent(out), optional :: stat
    call finish(c_write_rule_state(self%handle, terminated(tensor), terminated(array), &
                                   c_loc(source)), stat)
  end subroutine

  !> Returns the number of updates that a tensor has had.
  integer(c_int64_t) function step_count(self, tensor, stat) result(count)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: tensor
    integer, intent(out), optional :: stat
    count = 0
    call finish(c_get_step_count(self%handle, terminated(tensor), count), stat)
  end function

  !> Sets a tensor's count of updates, which bias correction uses.
  subroutine set_step_count(self, tensor, count, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    integer(c_int64_t), intent(in) :: count
    integer, intent(out), optional :: stat
    call finish(c_set_step_count(self%handle, terminated(tensor), count), stat)
  end subroutine

  !> Resets a tensor's moments and step count, and restarts its average.
  subroutine reset_state(self, tensor, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    integer, intent(out), optional :: stat
    call finish(c_reset_state(self%handle, terminated(tensor)), stat)
  end subroutine

  !> Rebuilds the masters of 16-bit weights, as in C++. Fortran's arrays have none.
  subroutine refresh_masters(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_refresh_masters(self%handle), stat)
  end subroutine

  !> Does what `refresh_masters` does, for one tensor.
  subroutine refresh_master(self, tensor, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensor
    integer, intent(out), optional :: stat
    call finish(c_refresh_master(self%handle, terminated(tensor)), stat)
  end subroutine

  !> Copies the weights and all state to `copy`, in place of what that held.
  subroutine snapshot(self, copy, stat)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_snapshot), intent(inout) :: copy
    integer, intent(out), optional :: stat
    call finish(c_take_snapshot(self%handle, copy%handle), stat)
  end subroutine

  !> Goes back to a snapshot of this optimizer, to the bit. Settings stay as they are now.
  subroutine restore(self, snapshot, stat)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_snapshot), intent(in) :: snapshot
    integer, intent(out), optional :: stat
    call finish(c_restore(self%handle, snapshot%handle), stat)
  end subroutine

  !> Frees the snapshot's memory.
  subroutine destroy_snapshot(self)
    class(fusestep_snapshot), intent(inout) :: self
    call c_snapshot_destroy(self%handle)
    self%handle = c_null_ptr
  end subroutine

  !> Puts each average in its weight's place, for evaluation. A second call restores the weights
  !> exactly. Between the two, steps, saves and loads fail.
  subroutine swap_averages(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_swap_averages(self%handle), stat)
  end subroutine
