! SPDX-License-Identifier: Apache-2.0

subroutine expect(holds, what)
  logical, intent(in) :: holds
  character(*), intent(in) :: what
  if (holds) return
  print '(4a)', 'failed: ', what, '; last error: ', fusestep_last_error()
  error stop 1
end subroutine
