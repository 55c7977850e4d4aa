# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# For the benchmarks that need a network: SimGrid simulates one, and iproute2 makes one here.
apt_install libsimgrid-dev iproute2 hostname
