# SPDX-License-Identifier: Apache-2.0
# Links C and Fortran programs with the plain compilers and pkg-config alone.
CFLAGS += $(shell pkg-config --cflags fusestep)
FFLAGS += $(shell pkg-config --cflags fusestep)
LDLIBS += $(shell pkg-config --libs fusestep)

all: minimal_c minimal_fortran

minimal_c: examples/c/minimal.c
	cc $(CFLAGS) -o $@ $< $(LDLIBS)

minimal_fortran: examples/fortran/minimal.f90
	gfortran $(FFLAGS) -o $@ $< $(LDLIBS)
