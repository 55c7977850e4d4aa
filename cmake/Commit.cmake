# SPDX-License-Identifier: Apache-2.0
# cmake -DSOURCES=<the project's folder> -DHEADER=<file> -P Commit.cmake
# Writes a header that names the commit of the sources.

set(commit "$Format:%H$") # `git archive` puts the commit here
if(EXISTS ${SOURCES}/.git) # and so not that of a project which holds a copy of ours
  execute_process(COMMAND git -C ${SOURCES} describe --always --dirty --abbrev=40 --exclude=*
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT commit MATCHES "^[0-9a-f]+(-dirty)?$")
  if(EXISTS ${HEADER}) # git refuses another user's checkout, as in `sudo make install`
    return()
  endif()
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT ${HEADER} CONTENT "#define FUSESTEP_COMMIT \"${commit}\"\n")
