# SPDX-License-Identifier: Apache-2.0
# For CMAKE_PROJECT_INCLUDE. Parsing Kokkos is most of the cost of an unoptimised build of the
# library, and of linting it. The default build goes without, so it still finds missing includes.
cmake_language(DEFER CALL target_precompile_headers fusestep PRIVATE
               "$<$<COMPILE_LANGUAGE:CXX>:<Kokkos_Core.hpp$<ANGLE-R>>")
