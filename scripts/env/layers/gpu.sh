# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# Kokkos for compiling, never linking, GPU code: /opt/kokkos-cuda and /opt/kokkos-hip.
# Debian ships every backend's headers, so a copy with another configuration is enough.
# Needs the layer kokkos-4.5, as Debian's ROCm is too old for Kokkos 5. nvcc is the host's.
has_layer kokkos-4.5 || die "the layer 'gpu' needs '--with kokkos-4.5' before it"
apt_install hipcc libamdhip64-dev librccl-dev python3
# Only its headers: the library itself takes a gigabyte.
update_lists trixie
unpack trixie "${tree:?}/opt/rocblas" librocblas-dev

# with_backend SOURCE BACKEND SETUP_NAME DEFINE...
with_backend() {
  local source=$1 backend=$2 setup=$3 name=kokkos-${2,,} prefix headers
  shift 3
  prefix=${tree:?}/opt/$name
  headers=$prefix/usr/include/kokkos
  rm -rf "$prefix"
  cp -a "$tree/opt/$source" "$prefix"
  rm -rf "$prefix"/usr/lib/*/cmake/KokkosKernels
  sed -i "s|/opt/$source/|/opt/$name/|" "$prefix"/usr/lib/*/cmake/Kokkos/*.cmake
  sed -i -E "s/^(set|SET)\(Kokkos_DEVICES /&$backend;/" "$prefix"/usr/lib/*/cmake/Kokkos/*.cmake
  printf '#define %s\n' "KOKKOS_ENABLE_$backend" "$@" >>"$headers/KokkosCore_config.h"
  echo "#include <fwd/Kokkos_Fwd_$backend.hpp>" >>"$headers/KokkosCore_Config_FwdBackend.hpp"
  echo "#include <decl/Kokkos_Declare_$backend.hpp>" >>"$headers/KokkosCore_Config_DeclareBackend.hpp"
  echo "#include <setup/Kokkos_Setup_$setup.hpp>" >>"$headers/KokkosCore_Config_SetupBackend.hpp"
  echo "#define DESUL_ATOMICS_ENABLE_$backend" >>"$headers/desul/atomics/Config.hpp"
}

with_backend kokkos CUDA Cuda KOKKOS_ARCH_HOPPER KOKKOS_ARCH_HOPPER90 KOKKOS_ENABLE_CUDA_LAMBDA
with_backend kokkos-4.5 HIP HIP KOKKOS_ARCH_AMD_GPU KOKKOS_ARCH_AMD_GFX90A
