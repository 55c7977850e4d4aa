! SPDX-License-Identifier: Apache-2.0
! The optimizer's checkpoints; part of optimizer.f90.

  !> Makes an array of your own part of every later save and load, except loads of weights alone.
  !> Without `array`, it detaches the array of this name.
  subroutine attach(self, name, array, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name
    type(fusestep_array), intent(in), optional, target :: array
    integer, intent(out), optional :: stat
    call finish(c_attach(self%handle, terminated(name), address_of(array)), stat)
  end subroutine

  !> Sets an integer of your own, such as the epoch, which every later save includes. A load
  !> replaces it with the file's, and adds the values that only the file has.
  subroutine set_integer(self, name, value, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name
    integer(c_int64_t), intent(in) :: value
    integer, intent(out), optional :: stat
    call finish(c_set_integer(self%handle, terminated(name), value), stat)
  end subroutine

  !> Sets a real number of your own, which is saved and loaded as by `set_integer`.
  subroutine set_real(self, name, value, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name
    real(c_double), intent(in) :: value
    integer, intent(out), optional :: stat
    call finish(c_set_real(self%handle, terminated(name), value), stat)
  end subroutine

  !> Sets a string of your own, which is saved and loaded as by `set_integer`.
  subroutine set_string(self, name, value, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name, value
    integer, intent(out), optional :: stat
    call finish(c_set_string(self%handle, terminated(name), terminated(value)), stat)
  end subroutine

  !> Removes a number or string of your own, so that later saves leave it out.
  subroutine remove_value(self, name, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    call finish(c_remove_value(self%handle, terminated(name)), stat)
  end subroutine

  !> Declares that each rank saves and loads its own value or array of this name.
  subroutine set_per_rank(self, name, is_per_rank, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name
    logical, intent(in) :: is_per_rank
    integer, intent(out), optional :: stat
    call finish(c_set_per_rank(self%handle, terminated(name), logical(is_per_rank, c_bool)), stat)
  end subroutine

  !> Declares that the attached array of this name is this rank's block of a global array. There is
  !> an offset for each axis, counted from 0. With empty lists, it is no longer a block.
  subroutine set_piece(self, name, global_shape, offsets, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: name
    integer, intent(in) :: global_shape(:), offsets(:)
    integer, intent(out), optional :: stat
    integer(c_int64_t), target :: copy(size(offsets) + 1)
    type(c_ptr) :: given
    copy(:size(offsets)) = offsets
    given = c_null_ptr
    if (size(offsets) == size(global_shape)) given = c_loc(copy)
    call finish(c_set_piece(self%handle, terminated(name), size(global_shape, kind=c_size_t), &
                            int(global_shape, c_int64_t), given), stat)
  end subroutine

  !> Sets an MPI-IO hint for every later save. Without `value`, it removes the hint.
  subroutine set_hint(self, key, value, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: key
    character(*), intent(in), optional :: value
    integer, intent(out), optional :: stat
    character(kind=c_char), allocatable, target :: letters(:)
    type(c_ptr) :: given
    given = c_null_ptr
    if (present(value)) then
      letters = transfer(terminated(value), c_null_char, len(terminated(value)))
      given = c_loc(letters)
    end if
    call finish(c_set_hint(self%handle, terminated(key), given), stat)
  end subroutine

  !> Returns an integer of your own that was set or loaded.
  integer(c_int64_t) function get_integer(self, name, stat) result(value)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    value = 0
    call finish(c_get_integer(self%handle, terminated(name), value), stat)
  end function

  !> Returns a real number of your own that was set or loaded.
  real(c_double) function get_real(self, name, stat) result(value)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    value = 0
    call finish(c_get_real(self%handle, terminated(name), value), stat)
  end function

  !> Returns a string of your own that was set or loaded.
  function get_string(self, name, stat) result(value)
    class(fusestep_optimizer), intent(in) :: self
    character(*), intent(in) :: name
    integer, intent(out), optional :: stat
    character(:), allocatable :: value
    type(c_ptr) :: address
    address = c_null_ptr
    call finish(c_get_string(self%handle, terminated(name), address), stat)
    value = text_at(address)
  end function

  !> Writes the weights, the state and your own entries to a checkpoint. Even after a crash, the
  !> path holds either the complete old file or the complete new one.
  subroutine save(self, path, options, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: path
    type(fusestep_checkpoint_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy
    type(c_ptr) :: given
    given = c_null_ptr
    if (present(options)) given = address_of_words(options, copy)
    call finish(c_save(self%handle, terminated(path), given), stat)
  end subroutine

  !> Verifies a checkpoint and then loads it, on any number of ranks. `result%loaded` is false after
  !> a failure, and for a folder that holds no checkpoint yet.
  subroutine load(self, path, options, result, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: path
    type(fusestep_checkpoint_options), intent(in), optional :: options
    type(fusestep_load_result), intent(out), optional :: result
    integer, intent(out), optional :: stat
    type(c_struct), target :: copy, found
    type(c_ptr) :: given
    given = c_null_ptr
    if (present(options)) given = address_of_words(options, copy)
    call finish(c_load(self%handle, terminated(path), given, &
                       address_of_words(fusestep_load_result(), found)), stat)
    if (present(result)) result = transfer(found%words, result)
  end subroutine

  !> Writes only the weights. Load such a file with `fusestep_restore_weights`.
  subroutine export_weights(self, path, stat)
    class(fusestep_optimizer), intent(inout) :: self
    character(*), intent(in) :: path
    integer, intent(out), optional :: stat
    call finish(c_export_weights(self%handle, terminated(path)), stat)
  end subroutine

  !> Waits until a save in the background is on the disk, and fails if that save did.
  subroutine wait_for_save(self, stat)
    class(fusestep_optimizer), intent(inout) :: self
    integer, intent(out), optional :: stat
    call finish(c_wait_for_save(self%handle), stat)
  end subroutine

  !> Saves several optimizers in one file, each under a name. Your own entries are taken from the
  !> first optimizer, which is also the one to call `wait_for_save` on.
  subroutine fusestep_save_several(optimizers, names, path, options, stat)
    type(fusestep_optimizer), intent(in) :: optimizers(:)
    character(*), intent(in) :: names(:), path
    type(fusestep_checkpoint_options), intent(in), optional :: options
    integer, intent(out), optional :: stat
    type(c_names), target :: list
    type(c_ptr) :: handles(size(optimizers))
    type(c_struct), target :: copy
    type(c_ptr) :: given
    handles = optimizers%handle
    given = c_null_ptr
    if (present(options)) given = address_of_words(options, copy)
    call finish(c_save_several(handles, address_of_names(names, size(handles), list), &
                               size(handles, kind=c_size_t), terminated(path), given), stat)
  end subroutine

  !> Loads several optimizers from one file, by name. Your own entries go to the first optimizer.
  subroutine fusestep_load_several(optimizers, names, path, options, result, stat)
    type(fusestep_optimizer), intent(in) :: optimizers(:)
    character(*), intent(in) :: names(:), path
    type(fusestep_checkpoint_options), intent(in), optional :: options
    type(fusestep_load_result), intent(out), optional :: result
    integer, intent(out), optional :: stat
    type(c_names), target :: list
    type(c_ptr) :: handles(size(optimizers))
    type(c_struct), target :: copy, found
    type(c_ptr) :: given
    handles = optimizers%handle
    given = c_null_ptr
    if (present(options)) given = address_of_words(options, copy)
    call finish(c_load_several(handles, address_of_names(names, size(handles), list), &
                               size(handles, kind=c_size_t), terminated(path), given, &
                               address_of_words(fusestep_load_result(), found)), stat)
    if (present(result)) result = transfer(found%words, result)
  end subroutine

  !> Writes only the weights of several optimizers to one file, each under a name.
  subroutine fusestep_export_weights_several(optimizers, names, path, stat)
    type(fusestep_optimizer), intent(in) :: optimizers(:)
    character(*), intent(in) :: names(:), path
    integer, intent(out), optional :: stat
    type(c_names), target :: list
    type(c_ptr) :: handles(size(optimizers))
    handles = optimizers%handle
    call finish(c_export_weights_several(handles, address_of_names(names, size(handles), list), &
                                         size(handles, kind=c_size_t), terminated(path)), stat)
  end subroutine
