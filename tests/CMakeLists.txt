# SPDX-License-Identifier: Apache-2.0
add_subdirectory(support)

foreach(part plan checkpoint bindings)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
