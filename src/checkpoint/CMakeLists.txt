# SPDX-License-Identifier: Apache-2.0
find_package(Threads REQUIRED)

target_sources(fusestep PRIVATE
  background.cpp catalog.cpp checksum.cpp disk.cpp folder.cpp hdf5.cpp memory_driver.cpp ranks.cpp
  reader.cpp skeleton.cpp slice.cpp survey.cpp writer.cpp
  ../step/checkpoint_parts.cpp ../step/load_plan.cpp ../step/loading.cpp ../step/saving.cpp)
target_link_libraries(fusestep PRIVATE fusestep_hdf5 ${CMAKE_THREAD_LIBS_INIT})

add_executable(fusestep-inspect inspect/main.cpp inspect/norms.cpp inspect/printing.cpp)
target_include_directories(fusestep-inspect PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fusestep-inspect PRIVATE fusestep fusestep_warnings)
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(fusestep-inspect PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${libraries}"
  INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS fusestep-inspect)
