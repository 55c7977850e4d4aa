// SPDX-License-Identifier: Apache-2.0
#include "checkpoint/sound_state.hpp"

#include "kernels/cell_limits.hpp"
#include "state/view_checks.hpp"

#include <fusestep/error.hpp>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

namespace fusestep::detail {
namespace {

/// Calls `body` with the bits of this type's infinity, in a word of its size.
template <class Body>
auto with_infinity(DataType type, const Body& body) {
  if (type == DataType::float64) return body(std::uint64_t{0x7FF} << 52U);
  if (type == DataType::float32) return body(std::uint32_t{0xFF} << 23U);
  return body(static_cast<std::uint16_t>(type == DataType::float16 ? 0x7C00 : 0x7F80));
}

template <class Word>
constexpr Word all_but_sign = static_cast<Word>(~Word{0}) >> 1U;

template <class Word>
Word magnitude_at(const std::byte* numbers, std::int64_t index) {
  Word word;
  std::memcpy(&word, numbers + index * sizeof(Word), sizeof(Word));
  return word & all_but_sign<Word>;
}

struct BadNumbers {
  DataType type;
  bool allows_infinity;

  [[nodiscard]] bool are_among(const std::byte* numbers, std::int64_t count) const {
    return with_infinity(type, [&]<class Word>(Word infinite) {
      const Word most = allows_infinity ? infinite : infinite - 1;
      Word differences = 0;
      for (std::int64_t i = 0; i < count; ++i)
        differences |= static_cast<Word>(most - magnitude_at<Word>(numbers, i));
      return differences > all_but_sign<Word>;
    });
  }
};

std::int64_t count_infinite(const std::byte* numbers, std::int64_t count, DataType type) {
  return with_infinity(type, [&]<class Word>(Word infinite) {
    std::int64_t found = 0;
    for (std::int64_t i = 0; i < count; ++i)
      found += magnitude_at<Word>(numbers, i) == infinite ? 1 : 0;
    return found;
  });
}

bool is_zero(const std::byte* number, DataType type) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, number, size_of(type));
  // A floating-point 0 may have either sign.
  return bits << (64 - 8 * size_of(type) + (is_integer(type) ? 0 : 1)) == 0;
}

/// Reads the whole array again, beside the tensor's mask.
bool has_bad_free_cell(const StateAccess& access, TensorArray array, BadNumbers bad) {
  const TensorEntry& entry = access.entry();
  if (access.extent_of(array) != Extent::weight || !entry.cells || !entry.cells->views.back().given)
    return true;
  const ViewRecord& view = entry.cells->views.back();
  ViewOwner(view).use(false);
  const StridedArray mask{{view.data, view.type}, strides_of(view, entry.layout)};
  constexpr std::int64_t batch = 1 << 16;
  std::vector<std::byte> numbers(batch * size_of(bad.type));
  std::vector<std::byte> factors(batch * size_of(view.type));
  for (std::int64_t index = 0; index < divide_up(access.owned(array).size(), batch); ++index) {
    const Range range = access.owned(array).slice(index, batch);
    access.read(array, range, numbers.data());
    mask.download(access.device(), range, factors.data());
    for (std::int64_t i = 0; i < range.size(); ++i) {
      if (bad.are_among(&numbers[i * size_of(bad.type)], 1) &&
          !is_zero(&factors[i * size_of(view.type)], view.type)) {
        return true;
      }
    }
  }
  return false;
}

[[noreturn]] void refuse(const StateAccess& access, TensorArray array, BadNumbers bad) {
  throw Error(
      access.entry().context() + "its " +
      std::string(access.name_of(array == TensorArray::master ? TensorArray::weight : array)) +
      (bad.allows_infinity ? " holds NaN" : " is not finite") +
      ", so nothing was saved, and earlier files are as they were. Resume from one of "
      "them; to look at this state, save it to a path with allow_non_finite");
}

}  // namespace

void require_sound_state(hdf5::Slice& slice, std::shared_ptr<const StateAccess> access,
                         TensorArray array) {
  if (array == TensorArray::window) return;
  const BadNumbers bad{access->type_of(array), !access->is_moment(array)};
  slice.check = [access = std::move(access), array, bad, are_frozen = false](
                    const std::byte* numbers, std::int64_t count) mutable -> std::int64_t {
    if (!BadNumbers{bad.type, false}.are_among(numbers, count)) return 0;
    if (!are_frozen && bad.are_among(numbers, count)) {
      if (has_bad_free_cell(*access, array, bad)) refuse(*access, array, bad);
      are_frozen = true;
    }
    return array == TensorArray::weight ? count_infinite(numbers, count, bad.type) : 0;
  };
}

}  // namespace fusestep::detail
