# SPDX-License-Identifier: Apache-2.0
add_executable(fusestep-inspect inspect/main.cpp inspect/norms.cpp inspect/printing.cpp)
target_include_directories(fusestep-inspect PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fusestep-inspect PRIVATE fusestep fusestep_warnings nlohmann_json::nlohmann_json)
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(fusestep-inspect PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${libraries}"
  INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS fusestep-inspect)
