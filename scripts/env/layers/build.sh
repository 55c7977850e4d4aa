# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# The compiler, the libraries that Debian 13 has, and the demo's data.
apt_install g++ cmake ninja-build make ccache git pkgconf libopenmpi-dev openmpi-bin \
  libhdf5-openmpi-dev hdf5-tools libcatch2-dev libcli11-dev nlohmann-json3-dev zlib1g-dev \
  libopenblas-openmp-dev dataset-fashion-mnist
