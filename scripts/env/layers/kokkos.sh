# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash disable=SC2046
# Kokkos with OpenMP in /opt/kokkos, and Kokkos Kernels for it in /opt/kokkos-kernels.
update_lists sid

prefix=${tree:?}/opt/kokkos
unpack sid "$prefix" libkokkos-dev kokkos $(runtime_of libkokkos-dev ^libkokkos)
libraries=$(dirname "$prefix"/usr/lib/*/libkokkoscore.so)
sed -i 's|"/usr/include/kokkos"|"/opt/kokkos/usr/include/kokkos"|' "$libraries"/cmake/Kokkos/*.cmake
# The CMake files name two archives of header-only parts, which the package omits.
for name in algorithms simd; do echo '!<arch>' >"$libraries/libkokkos$name.a"; done
echo "${libraries#"$tree"}" >"$tree/etc/ld.so.conf.d/kokkos.conf"
in_tree ldconfig

# Debian builds Kokkos Kernels only for a serial Kokkos 4.5. Its headers serve any Kokkos once they
# stop referring to compiled instantiations and to BLAS.
prefix=$tree/opt/kokkos-kernels
unpack sid "$prefix" libtrilinos-kokkos-kernels-dev
mv "$prefix/usr/include/trilinos" "$prefix/include"
rm -r "${prefix:?}/usr"
truncate --size=0 "$prefix"/include/generated_specializations_hpp/*
sed -i -E '/^#define KOKKOSKERNELS_(INST_|ENABLE_TPL_|ENABLE_SUPERNODAL_)/d' \
  "$prefix/include/KokkosKernels_config.h"
cat >"$prefix/KokkosKernelsConfig.cmake" <<'CMAKE'
if(NOT TARGET Kokkos::kokkoskernels)
  add_library(Kokkos::kokkoskernels INTERFACE IMPORTED)
  target_include_directories(Kokkos::kokkoskernels INTERFACE "${CMAKE_CURRENT_LIST_DIR}/include")
  target_link_libraries(Kokkos::kokkoskernels INTERFACE Kokkos::kokkos)
endif()
CMAKE
