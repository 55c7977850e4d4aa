# SPDX-License-Identifier: Apache-2.0
# Configures only where a Kokkos that FuseStep supports is installed.
cmake_minimum_required(VERSION 3.25)
project(Probe LANGUAGES CXX)
include(../../../cmake/Kokkos.cmake)
