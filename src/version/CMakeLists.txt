# SPDX-License-Identifier: Apache-2.0

# The commit is looked up at every build, and only build_info.cpp is compiled again when it changes.
set(header ${CMAKE_CURRENT_BINARY_DIR}/commit.hpp)
set(write_commit ${CMAKE_COMMAND} -DSOURCES=${PROJECT_SOURCE_DIR} -DHEADER=${header}
    -P ${PROJECT_SOURCE_DIR}/cmake/Commit.cmake)
execute_process(COMMAND ${write_commit} COMMAND_ERROR_IS_FATAL ANY) # for tools that do not build
add_custom_target(fusestep_commit COMMAND ${write_commit} BYPRODUCTS ${header} VERBATIM)
add_dependencies(fusestep fusestep_commit)

set(compiler "${CMAKE_${fusestep_language}_COMPILER_ID} ${CMAKE_${fusestep_language}_COMPILER_VERSION}")
file(CONFIGURE OUTPUT build_options.hpp CONTENT [[
#define FUSESTEP_COMPILER "@compiler@"
#cmakedefine01 FUSESTEP_HAS_NCCL
]])

target_sources(fusestep PRIVATE build_info.cpp)
set_source_files_properties(build_info.cpp TARGET_DIRECTORY fusestep PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR} SKIP_UNITY_BUILD_INCLUSION ON)
