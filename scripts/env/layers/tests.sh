# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# What the tests, the tools and the checks of the packages need beyond the demo.
apt_install make git pkgconf hdf5-tools libcatch2-dev nlohmann-json3-dev xz-utils
