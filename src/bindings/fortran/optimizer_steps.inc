! SPDX-License-Identifier: Apache-2.0
! The optimizer's steps and reports; part of optimizer.f90.

  !> Calls one of C's functions that take a step's options.
  integer(c_int) function take_step(c_function, self, options, loss_scale, overflow) result(status)
    procedure(c_step) :: c_function
    class(fusestep_optimizer), intent(in) :: self
    type(fusestep_step_options), intent(in), optional :: options
    type(fusestep_array), intent(in), optional, target :: loss_scale, overflow
    type(fusestep_step_options) :: all
    type(c_struct), target :: copy
    if (present(options)) all = options
    all%impl_loss_scale = address_of(loss_scale)
    all%impl_overflow = address_of(overflow)
    status = c_function(self%handle, address_of_words(all, copy))
  end function

  !> Updates the weights from the current gradients. With accumulation, it adds the gradients to a
  !> sum, and only the last call of each window updates. `loss_scale` is your own loss scale, and
  !> `overflow` is a flag that skips the step if it is not 0. Each describes one number. `loss` is
  !> the loss at the present weights, which L-BFGS and Broyden need.
  subroutine step(self, options, stat, loss_scale, overflow, loss)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_step_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(fusestep_array), intent(in), optional, target :: loss_scale, overflow
    real(c_double), intent(in), optional :: loss
    type(fusestep_step_options) :: all
    if (present(options)) all = options
    if (present(loss)) all%loss = loss
    call finish(take_step(c_step, self, all, loss_scale, overflow), stat)
  end subroutine

  !> With L-BFGS or Broyden, puts the best point so far into the weights, in place of the next one
  !> to try.
  subroutine restore_best(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_restore_best(self%handle), stat)
  end subroutine

  !> Says that later losses are those of another function, or that you have set the weights. The
  !> search starts again from its best point, or from the weights that you set, and keeps what it
  !> knows of the curvature.
  subroutine objective_changed(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_objective_changed(self%handle), stat)
  end subroutine

  !> Does the first half of `step`: it measures the gradients, so that `report` gives their norm.
  !> Leave them unchanged until `apply`.
  subroutine measure(self, options, stat, loss_scale, overflow)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_step_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(fusestep_array), intent(in), optional, target :: loss_scale, overflow
    call finish(take_step(c_measure, self, options, loss_scale, overflow), stat)
  end subroutine

  !> Ends an accumulation window early, and updates the weights from its sum. The current gradients
  !> are not added. Does nothing if no window is open.
  subroutine close_window(self, options, stat, loss_scale, overflow)
    class(fusestep_optimizer), intent(inout) :: self
    type(fusestep_step_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(fusestep_array), intent(in), optional, target :: loss_scale, overflow
    call finish(take_step(c_close_window, self, options, loss_scale, overflow), stat)
  end subroutine

  !> Does the second half of `step`, after `measure`. It clips by `gradient_norm`, or by the
  !> measured norm if that is absent. `veto` skips the step.
  subroutine apply(self, gradient_norm, veto, stat)
    class(fusestep_optimizer), intent(inout) :: self
    real(c_double), intent(in), optional, target :: gradient_norm
    logical, intent(in), optional :: veto
    integer, intent(out), optional :: stat
    type(c_ptr) :: norm
    logical(c_bool) :: vetoes
    norm = c_null_ptr
    if (present(gradient_norm)) norm = c_loc(gradient_norm)
    vetoes = .false.
    if (present(veto)) vetoes = logical(veto, c_bool)
    call finish(c_apply(self%handle, norm, vetoes), stat)
  end subroutine

  !> Sets options for the next step only, for a step that is replayed from a graph.
  subroutine set_next_step(self, gradient_multiplier, last_in_window, stat)
    class(fusestep_optimizer), intent(inout) :: self
    real(c_double), intent(in) :: gradient_multiplier
    logical, intent(in) :: last_in_window
    integer, intent(out), optional :: stat
    call finish(c_set_next_step(self%handle, gradient_multiplier, &
                                logical(last_in_window, c_bool)), stat)
  end subroutine

  !> Fills all gradients with zeros.
  subroutine zero_grad(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_zero_grad(self%handle), stat)
  end subroutine

  !> Waits until the optimizer's work on the device has ended, and all weights have arrived.
  subroutine wait(self, stat)
    class(fusestep_optimizer), intent(in) :: self
    integer, intent(out), optional :: stat
    call finish(c_wait(self%handle), stat)
  end subroutine

  !> Waits for the latest step, and returns what it did.
  type(fusestep_report) function report(self, stat)
    class(fusestep_optimizer), intent(in) :: self
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    call finish(c_get_report(self%handle, address_of_words(fusestep_report(), copy)), stat)
    report = transfer(copy%words, report)
  end function

  !> Returns one tensor's norms. The latest step must have had `tensor_norms` in its options.
  type(fusestep_tensor_norms) function tensor_norms(self, tensor, stat) result(norms)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: tensor
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    call finish(c_get_tensor_norms(self%handle, terminated(tensor), &
                                   address_of_words(fusestep_tensor_norms(), copy)), stat)
    norms = transfer(copy%words, norms)
  end function

  !> Returns the latest trust ratio of a tensor that LAMB updates.
  type(fusestep_trust_ratio) function trust_ratio(self, tensor, stat) result(ratio)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: tensor
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    call finish(c_get_trust_ratio(self%handle, terminated(tensor), &
                                  address_of_words(fusestep_trust_ratio(), copy)), stat)
    ratio = transfer(copy%words, ratio)
  end function

  !> Returns entry `index` of a list such as `fusestep_text_missing`, or an empty string past its
  !> end. `index` counts from 1, which is also its default.
  function text(self, list, index, stat) result(found)
    class(fusestep_optimizer), intent(in) :: self
    integer(c_int), intent(in) :: list
    integer, intent(in), optional :: index
    integer, intent(out), optional :: stat
    character(:), allocatable :: found
    type(c_ptr) :: address
    integer(c_size_t) :: place
    address = c_null_ptr
    place = 0
    if (present(index)) place = index - 1
    call finish(c_get_text(self%handle, list, place, address), stat)
    found = text_at(address)
  end function

  !> With `overlap` in the sharding, starts to reduce these tensors' gradients in the background.
  !> Leave them unchanged until the next step returns.
  subroutine gradients_ready(self, tensors, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: tensors(:)
    integer, intent(out), optional :: stat
    type(c_names), target :: list
    call finish(c_gradients_ready(self%handle, address_of_names(tensors, size(tensors), list), &
                                  size(tensors, kind=c_size_t)), stat)
  end subroutine

  !> With `overlap` in the sharding, waits until these tensors' new weights have arrived. Call it
  !> after a step, before you use them. Without `tensors`, it waits for all weights.
  subroutine wait_for_weights(self, tensors, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in), optional :: tensors(:)
    integer, intent(out), optional :: stat
    type(c_names), target :: list
    if (present(tensors)) then
      call finish(c_wait_for_weights(self%handle, address_of_names(tensors, size(tensors), list), &
                                     size(tensors, kind=c_size_t)), stat)
    else
      call finish(c_wait_for_weights(self%handle, c_null_ptr, 0_c_size_t), stat)
    end if
  end subroutine
