// SPDX-License-Identifier: Apache-2.0
#include "backend/blas.hpp"

namespace fusestep::detail::backend {

std::shared_ptr<Blas> make_blas() { return nullptr; }
const char* blas_name() { return nullptr; }

}  // namespace fusestep::detail::backend
