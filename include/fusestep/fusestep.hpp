// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <fusestep/config.hpp>

#include <fusestep/error.hpp>
#include <fusestep/float16.hpp>
#include <fusestep/group.hpp>
#include <fusestep/multi_tensor.hpp>
#include <fusestep/optimizer.hpp>

#if FUSESTEP_HAS_HDF5
#include <fusestep/checkpoint.hpp>
#endif
#if FUSESTEP_HAS_MPI
#include <fusestep/sharding.hpp>
#endif
