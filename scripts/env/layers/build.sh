# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# What the demo needs: the compiler, the libraries that Debian 13 has, and the data.
apt_install g++ cmake ninja-build ccache libopenmpi-dev openmpi-bin libhdf5-openmpi-dev \
  libcli11-dev zlib1g-dev libopenblas-openmp-dev libdnnl-dev dataset-fashion-mnist
