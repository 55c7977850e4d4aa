// SPDX-License-Identifier: Apache-2.0
#include "hdf5/format/hdf5.hpp"

#include <algorithm>
#include <vector>

#if !H5_VERSION_GE(1, 10, 7)
#error "FuseStep needs HDF5 1.10.7 or later."
#endif

namespace fusestep::detail::hdf5 {
namespace {

Handle copy_of(hid_t type) { return {H5Tcopy(type), set_up}; }

Handle two_byte_float(std::size_t exponent_bits) {
  const std::size_t mantissa_bits = 15 - exponent_bits;
  Handle type = copy_of(H5T_IEEE_F32LE);
  check(H5Tset_fields(*type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits), set_up);
  check(H5Tset_size(*type, 2), set_up);
  check(H5Tset_ebias(*type, (std::size_t{1} << (exponent_bits - 1)) - 1), set_up);
  return type;
}

}  // namespace

void fail(std::string_view action) {
  struct Cause {
    std::string text;
    bool is_systems = false;
  } cause;
  const auto innermost = [](unsigned /*depth*/, const H5E_error2_t* error, void* data) -> herr_t {
    Cause& found = *static_cast<Cause*>(data);
    if (error->desc != nullptr) found.text = error->desc;
    found.is_systems = error->maj_num == H5E_RESOURCE || error->min_num == H5E_CANTALLOC ||
                       error->min_num == H5E_NOSPACE;
    return 1;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &cause);
  H5Eclear2(H5E_DEFAULT);
  const std::string text =
      "cannot " + std::string(action) + (cause.text.empty() ? "" : " (HDF5: " + cause.text + ")");
  if (cause.is_systems) throw SystemFault(text);
  throw Error(text);
}

std::string library_version() {
  return std::to_string(H5_VERS_MAJOR) + '.' + std::to_string(H5_VERS_MINOR) + '.' +
         std::to_string(H5_VERS_RELEASE);
}

Silence::Silence()
    : changed_(H5Eget_auto2(H5E_DEFAULT, &printer_, &printer_data_) >= 0 &&
               H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr) >= 0) {}

Silence::~Silence() {
  if (changed_) H5Eset_auto2(H5E_DEFAULT, printer_, printer_data_);
}

Types::Types()
    : types_{copy_of(H5T_IEEE_F32LE), copy_of(H5T_IEEE_F64LE), two_byte_float(5),
             two_byte_float(8),       copy_of(H5T_STD_I8LE),   copy_of(H5T_STD_U8LE),
             copy_of(H5T_STD_I16LE),  copy_of(H5T_STD_U16LE),  copy_of(H5T_STD_I32LE),
             copy_of(H5T_STD_U32LE),  copy_of(H5T_STD_I64LE),  copy_of(H5T_STD_U64LE)} {}

Handle Types::complex_of(DataType element) const {
  const auto size = static_cast<std::size_t>(size_of(element));
  Handle type(H5Tcreate(H5T_COMPOUND, 2 * size), set_up);
  check(H5Tinsert(*type, "r", 0, (*this)[element]), set_up);
  check(H5Tinsert(*type, "i", size, (*this)[element]), set_up);
  return type;
}

std::optional<ArrayType> Types::array_of(hid_t type) const {
  const auto found =
      std::ranges::find_if(types_, [&](const Handle& ours) { return H5Tequal(*ours, type) > 0; });
  if (found != types_.end())
    return ArrayType{.element = static_cast<DataType>(found - types_.begin())};
  for (const DataType part :
       {DataType::float32, DataType::float64, DataType::float16, DataType::bfloat16}) {
    if (H5Tequal(*complex_of(part), type) > 0)
      return ArrayType{.element = part, .is_complex = true};
  }
  return {};
}

H5AC_cache_config_t cache_of(std::size_t bytes) {
  H5AC_cache_config_t cache{};
  cache.version = H5AC__CURR_CACHE_CONFIG_VERSION;
  check(H5Pget_mdc_config(H5P_FILE_ACCESS_DEFAULT, &cache), set_up);
  cache.set_initial_size = true;
  cache.initial_size = cache.min_size = cache.max_size = bytes;
  return cache;
}

Handle make_space(const Shape& shape) {
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return {shape.empty() ? H5Screate(H5S_SCALAR)
                        : H5Screate_simple(static_cast<int>(shape.size()), extents.data(), nullptr),
          "describe a shape"};
}

}  // namespace fusestep::detail::hdf5
