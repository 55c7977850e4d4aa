# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash disable=SC2046
# The oldest supported pair, Kokkos and Kokkos Kernels 4.5 (Serial), in /opt/kokkos-4.5.
update_lists sid
unpack sid "${tree:?}/opt/kokkos-4.5" trilinos-dev \
  libtrilinos-kokkos-dev $(runtime_of libtrilinos-kokkos-dev ^libtrilinos-kokkos) \
  libtrilinos-kokkos-kernels-dev $(runtime_of libtrilinos-kokkos-kernels-dev ^libtrilinos-kokkos)
grep -qE '^#define KOKKOS_VERSION 405' "$tree/opt/kokkos-4.5/usr/include/kokkos/KokkosCore_config.h" ||
  die "Trilinos in Debian unstable no longer holds Kokkos 4.5"
# Its libraries load each other. Their names hold the version, so they do not shadow the main build's.
libraries=$(dirname "$tree"/opt/kokkos-4.5/usr/lib/*/libkokkoscore.so)
echo "${libraries#"$tree"}" >"$tree/etc/ld.so.conf.d/kokkos-4.5.conf"
in_tree ldconfig
