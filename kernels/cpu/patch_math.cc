#include "kernels/cpu/patch_math.h"

#include <array>

#include "kernels/cpu/highway_targets.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/patch_math.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace accrual::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using StripTag = hn::CappedTag<float, kStrip>;

// Pools the channels that fit one vector, at every position.
template <typename D>
HWY_INLINE void PoolChannels(D d, const float* input, const Plane plane, const Window window,
                             const Extent step, float* output, int32_t* origins) {
  const hn::RebindToSigned<D> di;
  for (int top = 0; top + window.kernel.height <= plane.height; top += window.stride.height) {
    for (int left = 0; left + window.kernel.width <= plane.width; left += window.stride.width) {
      auto best = hn::LoadU(d, input + (top * plane.width + left) * plane.depth);
      auto origin = hn::Set(di, top * step.height + left * step.width);
      for (int row = top; row < top + window.kernel.height; ++row) {
        for (int column = row == top ? left + 1 : left; column < left + window.kernel.width;
             ++column) {
          const auto value = hn::LoadU(d, input + (row * plane.width + column) * plane.depth);
          const auto wins = hn::Or(hn::Gt(value, best), hn::IsNaN(value));
          best = hn::IfThenElse(wins, value, best);
          origin = hn::IfThenElse(hn::RebindMask(di, wins),
                                  hn::Set(di, row * step.height + column * step.width), origin);
        }
      }
      hn::StoreU(best, d, output);
      hn::StoreU(origin, di, origins);
      output += plane.depth;
      origins += plane.depth;
    }
  }
}

void MaxPool(const float* input, const Plane& plane, const Window& window, const Extent& step,
             float* output, int32_t* origins) {
  size_t channel = 0;
  const auto run = [&](auto d) HWY_ATTR {
    for (; channel + hn::Lanes(d) <= static_cast<size_t>(plane.depth); channel += hn::Lanes(d)) {
      PoolChannels(d, input + channel, plane, window, step, output + channel, origins + channel);
    }
  };
  run(StripTag());
  run(hn::CappedTag<float, 4>());
  run(hn::CappedTag<float, 1>());
}

// Keeps kCount strips of one filter after the other in registers while its hits go by.
template <size_t kCount, bool kToFilters, typename Image, typename Filters>
HWY_NOINLINE void AddStrips(const PatchWork work, size_t first, Image* image, Filters* filters) {
  const StripTag d;
  std::array<ptrdiff_t, kCount> offsets;
  for (size_t i = 0; i < kCount; ++i) offsets[i] = work.strips[first + i];
  for (size_t f = 0; f + 1 < work.first_hit.size(); ++f) {
    const Hit* const end = work.hits + work.first_hit[f + 1];
    for (size_t lane = 0; lane < kStrip; lane += hn::Lanes(d)) {
      Filters* filter = filters + (f * work.strips.size() + first) * kStrip + lane;
      std::array<hn::Vec<StripTag>, kCount> held;
      HWY_UNROLL(10)
      for (size_t i = 0; i < kCount; ++i) held[i] = hn::LoadU(d, filter + i * kStrip);
      for (const Hit* hit = work.hits + work.first_hit[f]; hit != end; ++hit) {
        const auto gradient = hn::Set(d, hit->gradient);
        Image* patch = image + hit->origin + lane;
        HWY_UNROLL(10) for (size_t i = 0; i < kCount; ++i) {
          const auto pixels = hn::LoadU(d, patch + offsets[i]);
          if constexpr (kToFilters) {
            held[i] = hn::MulAdd(gradient, pixels, held[i]);
          } else {
            hn::StoreU(hn::MulAdd(gradient, held[i], pixels), d, patch + offsets[i]);
          }
        }
      }
      if constexpr (kToFilters) {
        HWY_UNROLL(10)
        for (size_t i = 0; i < kCount; ++i) hn::StoreU(held[i], d, filter + i * kStrip);
      }
    }
  }
}

template <bool kToFilters, typename Image, typename Filters>
void AddAllStrips(const PatchWork& work, Image* image, Filters* filters) {
  const size_t count = work.strips.size();
  size_t i = 0;
  for (; i + 10 <= count; i += 10) AddStrips<10, kToFilters>(work, i, image, filters);
  for (; i + 5 <= count; i += 5) AddStrips<5, kToFilters>(work, i, image, filters);
  for (; i + 3 <= count; i += 3) AddStrips<3, kToFilters>(work, i, image, filters);
  for (; i < count; ++i) AddStrips<1, kToFilters>(work, i, image, filters);
}

void ToFilters(const PatchWork& work, const float* image, float* filters) {
  AddAllStrips<true>(work, image, filters);
}

void ToPatches(const PatchWork& work, const float* filters, float* image) {
  AddAllStrips<false>(work, image, filters);
}

}  // namespace
}  // namespace accrual::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace accrual {

HWY_EXPORT(MaxPool);
HWY_EXPORT(ToFilters);
HWY_EXPORT(ToPatches);

void MaxPoolPlane(const float* input, const Plane& plane, const Window& window, const Extent& step,
                  float* output, int32_t* origins) {
  HWY_DYNAMIC_DISPATCH(MaxPool)(input, plane, window, step, output, origins);
}

void AddPatchesToFilters(const PatchWork& work, const float* image, float* filters) {
  HWY_DYNAMIC_DISPATCH(ToFilters)(work, image, filters);
}

void AddFiltersToPatches(const PatchWork& work, const float* filters, float* image) {
  HWY_DYNAMIC_DISPATCH(ToPatches)(work, filters, image);
}

}  // namespace accrual
#endif
