// SPDX-License-Identifier: Apache-2.0
#include "comm/gpu_support.hpp"

#include <catch2/catch_test_macros.hpp>

namespace fusestep::test {

using detail::shows_gpu_support;

TEST_CASE("Open MPI's claim counts only if its UCX has the GPU's module", "[exchange]") {
  using enum detail::backend::Kind;
  detail::MpiEvidence mpi{.version = "Open MPI v5.0.7, package: Debian", .claims_gpu = true};
  CHECK(shows_gpu_support(mpi, cuda));
  mpi.libraries = "/usr/lib/libucp.so.0.0.0\n/usr/lib/ucx/libuct_ib.so.0.0.0\n";
  CHECK_FALSE(shows_gpu_support(mpi, cuda));
  mpi.libraries += "/usr/lib/ucx/libuct_cuda.so.0.0.0\n";
  CHECK(shows_gpu_support(mpi, cuda));
  CHECK_FALSE(shows_gpu_support(mpi, hip));
  mpi.libraries += "/usr/lib/ucx/libuct_rocm.so.0.0.0\n";
  CHECK(shows_gpu_support(mpi, hip));
  mpi.claims_gpu = false;
  CHECK_FALSE(shows_gpu_support(mpi, cuda));
}

TEST_CASE("Cray's variable counts only for Cray's MPICH with its GPU library", "[exchange]") {
  using enum detail::backend::Kind;
  detail::MpiEvidence mpi{
      .version = "MPI VERSION    : CRAY MPICH version 8.1.28.29 (ANL base 3.4a2)",
      .cray_enabled = true};
  CHECK_FALSE(shows_gpu_support(mpi, hip));
  mpi.libraries = "/opt/cray/pe/lib64/libmpi_gtl_hsa.so.0\n";
  CHECK(shows_gpu_support(mpi, hip));
  mpi.cray_enabled = false;
  CHECK_FALSE(shows_gpu_support(mpi, hip));

  mpi.version = "MPICH Version:      4.2.1";
  mpi.cray_enabled = true;
  CHECK_FALSE(shows_gpu_support(mpi, hip));
  mpi.cray_enabled = false;
  mpi.claims_gpu = true;
  CHECK(shows_gpu_support(mpi, hip));
}

}  // namespace fusestep::test
