# SPDX-License-Identifier: Apache-2.0
# cmake -DLAUNCH=<mpiexec ... program> [-DRESUME=<another such>] -DFOLDER=<scratch> -P restart_test.cmake
# A run that is stopped and resumed must end with the very loss of one that is not, and a small one.

function(train name steps)
  execute_process(COMMAND ${LAUNCH} ${FOLDER}/${name} ${steps}
                  OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  message(STATUS "${name}, to step ${steps}: ${output}")
  set(${name} "${output}" PARENT_SCOPE)
endfunction()

file(REMOVE_RECURSE ${FOLDER})
train(straight 200)
train(stopped 30)
if(RESUME)
  set(LAUNCH ${RESUME})
endif()
train(stopped 200)
file(REMOVE_RECURSE ${FOLDER})

if(NOT stopped STREQUAL "resumed at step 30\n${straight}")
  message(FATAL_ERROR "the resumed run differs from the straight one")
endif()
string(REGEX MATCH "loss (.*)\n" line "${straight}")
if(NOT CMAKE_MATCH_1 LESS 1e-6)
  message(FATAL_ERROR "the loss is ${CMAKE_MATCH_1}, expected less than 1e-6")
endif()
