# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# What the bindings are built and tested with: Python with PyTorch, and a Fortran compiler.
apt_install gfortran python3-dev python3-nanobind python3-scikit-build-core python3-pip \
  python3-venv python3-numpy python3-torch python3-mpi4py python3-h5py python3-pytest \
  python3-setuptools python3-expecttest
