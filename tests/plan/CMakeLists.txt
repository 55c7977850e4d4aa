# SPDX-License-Identifier: Apache-2.0
fusestep_add_test_program(fusestep-plan-tests SOURCES plan_test.cpp itinerary_test.cpp slots_test.cpp)
fusestep_add_test(plan PROGRAM fusestep-plan-tests WITHOUT_MPI)
