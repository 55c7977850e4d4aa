# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# The peers of L-BFGS and Broyden, and public test problems, in the environment of the layer peers.
apt_install python3-petsc4py-real
in_tree /opt/peers/bin/pip install --no-cache-dir --no-compile scipy optiprofiler \
  ssbroyden-optimistix
# Debian keeps petsc4py beside its PETSc, where Python does not look.
# shellcheck disable=SC2016  # the tree's shell expands it
in_tree bash -c 'ls -d /usr/lib/petscdir/*/*-real/lib/python3/dist-packages \
  >"$(echo /opt/peers/lib/python3*/site-packages)/petsc4py.pth"'
