// SPDX-License-Identifier: Apache-2.0
#include "linalg/cpu_libraries.hpp"

#include <fusestep/error.hpp>

#include <dnnl.hpp>

#include <array>
#include <map>
#include <string>
#include <unordered_map>

namespace fusestep::detail {
namespace {

using Operand = backend::Gemm::Operand;

/// oneDNN is at its best with row-major matrices. So it gets the transposes, and swapped factors.
dnnl::memory::desc transpose_of(const Operand& operand, std::int64_t rows, std::int64_t columns) {
  using Type = dnnl::memory::data_type;
  using Sizes = dnnl::memory::dims;
  return {{columns, rows},
          operand.type == DataType::bfloat16 ? Type::bf16 : Type::f32,
          operand.is_transposed ? Sizes{1, operand.stride} : Sizes{operand.stride, 1}};
}

/// The compiled product for one shape.
class Matmul {
 public:
  Matmul(const dnnl::engine& engine, const backend::Gemm& gemm) {
    const auto add = [&](int role, const dnnl::memory::desc& form) {
      arguments_.emplace(role, dnnl::memory(form, engine, DNNL_MEMORY_NONE));
      return form;
    };
    primitive_ = dnnl::matmul(
        {engine, add(DNNL_ARG_SRC, transpose_of(gemm.second, gemm.terms, gemm.columns)),
         add(DNNL_ARG_WEIGHTS, transpose_of(gemm.first, gemm.rows, gemm.terms)),
         add(DNNL_ARG_DST, transpose_of(gemm.result, gemm.rows, gemm.columns))});
  }

  void run(dnnl::stream& stream, const backend::Gemm& gemm) const {
    arguments_.at(DNNL_ARG_SRC).set_data_handle(gemm.second.data);
    arguments_.at(DNNL_ARG_WEIGHTS).set_data_handle(gemm.first.data);
    arguments_.at(DNNL_ARG_DST).set_data_handle(gemm.result.data);
    primitive_.execute(stream, arguments_);
    stream.wait();
  }

 private:
  dnnl::matmul primitive_;
  std::unordered_map<int, dnnl::memory> arguments_;
};

/// A primitive uses the scratch memory of the thread that made it.
struct OwnProducts {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::map<std::array<std::int64_t, 9>, Matmul> by_shape;
};

}  // namespace

bool onednn_multiplies_bfloat16() {
  const auto needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

void multiply_with_onednn(const backend::Gemm& gemm) {
  const WithoutOpenMp without_openmp;
  const auto& [first, second, result, rows, columns, terms, count] = gemm;
  try {
    thread_local OwnProducts own;
    const auto found = own.by_shape.try_emplace(
        {rows, columns, terms, first.stride, second.stride, result.stride, first.is_transposed,
         second.is_transposed, result.type == DataType::bfloat16},
        own.engine, gemm);
    found.first->second.run(own.stream, gemm);
  } catch (const dnnl::error& error) {
    throw Error(std::string("oneDNN failed: ") + error.what());
  }
}

}  // namespace fusestep::detail
