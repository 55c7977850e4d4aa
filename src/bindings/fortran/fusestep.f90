! SPDX-License-Identifier: Apache-2.0
! FuseStep for Fortran 2008, over fusestep.h; see docs/c-and-fortran.md. Every call takes an
! optional `stat`. Without it, a failure prints its cause and stops the program.

!> The one module that programs use.
module fusestep
  use fusestep_arrays, only: fusestep_array
  use fusestep_calls, only: fusestep_build_info, fusestep_finalize, fusestep_last_error, &
                            fusestep_version
  use fusestep_flat_storages, only: fusestep_flat_storage
  use fusestep_groups, only: fusestep_group
  use fusestep_optimizers
  use fusestep_settings
  implicit none
end module
