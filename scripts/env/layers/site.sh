# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# Builds the manual as a site. Doxygen reads the C++ and C, FORD the Fortran, and Griffe the Python.
apt_install doxygen python3-venv
in_tree python3 -m venv --clear /opt/site
in_tree /opt/site/bin/pip install --no-cache-dir sphinx==9.2.0 myst-parser==5.2.0 furo==2025.12.19 \
  breathe==5.1.0 ford==7.0.13 griffe==2.5.0
