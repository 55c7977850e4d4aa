# SPDX-License-Identifier: Apache-2.0
nanobind_add_module(fusestep_python NB_SUPPRESS_WARNINGS NOMINSIZE module.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF) # its files clash
fusestep_set_architecture(nanobind-static)
target_include_directories(fusestep_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fusestep_python PRIVATE fusestep fusestep_warnings)

# With links to the sources beside the extension, <build>/python can go on PYTHONPATH.
set(package ${PROJECT_BINARY_DIR}/python/fusestep)
set_target_properties(fusestep_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH_USE_LINK_PATH ON)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS fusestep/[a-z]* fusestep/*.py fusestep/*.pyi)
foreach(entry IN LISTS entries)
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

install(TARGETS fusestep_python LIBRARY DESTINATION fusestep COMPONENT python EXCLUDE_FROM_ALL)
