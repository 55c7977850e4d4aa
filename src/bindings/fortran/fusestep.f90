! SPDX-License-Identifier: Apache-2.0

!> FuseStep for Fortran 2008. This is the only module that programs use. Calls and components mean
!> what those of the same names do in C++.
!>
!> Every call that can fail takes an optional `stat`, which is `fusestep_ok` after a success.
!> Without `stat`, a failure prints its cause and stops the program.
!>
!> Construct settings by keyword, naming only what differs from the defaults, as in
!> `fusestep_adam(lr=0.01d0)`.
module fusestep
  use fusestep_arrays, only: fusestep_array
  use fusestep_calls, only: fusestep_build_info, fusestep_finalize, fusestep_last_error, &
                            fusestep_version
  use fusestep_groups, only: fusestep_group
  use fusestep_optimizers
  use fusestep_settings
  implicit none
end module
