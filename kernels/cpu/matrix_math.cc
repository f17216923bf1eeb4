#include "kernels/cpu/matrix_math.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/denormals.h"
#include "kernels/cpu/highway_targets.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matrix_math.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace accrual::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;

// Only kDepth shows in the result: each block of that many products is summed by itself.
constexpr int64_t kDepth = 256;
constexpr int64_t kBlockRows = 192;
constexpr int64_t kTileRows = 6;
constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr int64_t kTileColumns = 2 * kLanes;

// Copies `count` rows or columns into a panel of [depth][kWidth], with zeros beyond them.
template <int64_t kWidth>
void Pack(const float* source, int64_t count, int64_t stride, int64_t depth, int64_t depth_stride,
          float* panel) {
  for (int64_t p = 0; p < depth; ++p) {
    for (int64_t i = 0; i < kWidth; ++i)
      *panel++ = i < count ? source[i * stride + p * depth_stride] : 0;
  }
}

HWY_NOINLINE void MultiplyPanels(const float* a, const float* b, int64_t depth, float* tile) {
#if HWY_NATIVE_FMA
  const Tag d;
  std::array<hn::Vec<Tag>, 2 * kTileRows> sums;
  HWY_UNROLL(12) for (auto& sum : sums) sum = hn::Zero(d);
  for (int64_t p = 0; p < depth; ++p, a += kTileRows, b += kTileColumns) {
    const auto left = hn::LoadU(d, b);
    const auto right = hn::LoadU(d, b + kLanes);
    HWY_UNROLL(6) for (int64_t i = 0; i < kTileRows; ++i) {
      const auto factor = hn::Set(d, a[i]);
      sums[2 * i] = hn::MulAdd(factor, left, sums[2 * i]);
      sums[2 * i + 1] = hn::MulAdd(factor, right, sums[2 * i + 1]);
    }
  }
  HWY_UNROLL(12)
  for (int64_t i = 0; i < 2 * kTileRows; ++i) hn::StoreU(sums[i], d, tile + i * kLanes);
#else
  std::fill_n(tile, kTileRows * kTileColumns, 0);
  for (int64_t p = 0; p < depth; ++p, a += kTileRows, b += kTileColumns) {
    for (int64_t i = 0; i < kTileRows * kTileColumns; ++i) {
      tile[i] = std::fma(a[i / kTileColumns], b[i % kTileColumns], tile[i]);
    }
  }
#endif
}

// With `upper`, tiles below the diagonal are skipped.
void Product(const MatrixProduct& product, bool upper, const float* a, const float* b, float* c) {
  const ScopedFlushDenormals flush;
  const auto [m, n, k, transpose_a, transpose_b, alpha, beta] = product;
  const auto [a_row, a_depth] = transpose_a ? std::pair{int64_t{1}, m} : std::pair{k, int64_t{1}};
  const auto [b_column, b_depth] =
      transpose_b ? std::pair{k, int64_t{1}} : std::pair{int64_t{1}, n};
  HWY_ALIGN std::array<float, kBlockRows * kDepth> a_panels;
  HWY_ALIGN std::array<float, kTileColumns * kDepth> b_panel;
  HWY_ALIGN std::array<float, kTileRows * kTileColumns> tile;

  for (int64_t p = 0; p < k; p += kDepth) {
    const int64_t depth = std::min(kDepth, k - p);
    const float keep = p == 0 ? beta : 1;
    for (int64_t top = 0; top < m; top += kBlockRows) {
      const int64_t bottom = std::min(m, top + kBlockRows);
      for (int64_t row = top; row < bottom; row += kTileRows) {
        Pack<kTileRows>(a + row * a_row + p * a_depth, m - row, a_row, depth, a_depth,
                        &a_panels[(row - top) * depth]);
      }
      for (int64_t column = upper ? top : 0; column < n; column += kTileColumns) {
        const int64_t columns = std::min(kTileColumns, n - column);
        Pack<kTileColumns>(b + column * b_column + p * b_depth, columns, b_column, depth, b_depth,
                           b_panel.data());
        for (int64_t row = top; row < bottom && (!upper || row < column + columns);
             row += kTileRows) {
          MultiplyPanels(&a_panels[(row - top) * depth], b_panel.data(), depth, tile.data());
          for (int64_t i = 0; i < std::min(kTileRows, m - row); ++i) {
            float* out = c + (row + i) * n + column;
            for (int64_t j = 0; j < columns; ++j) {
              out[j] = alpha * tile[i * kTileColumns + j] + (keep == 0 ? 0 : keep * out[j]);
            }
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace accrual::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace accrual {

HWY_EXPORT(Product);

void MultiplyMatrices(const MatrixProduct& product, const float* a, const float* b, float* c) {
  HWY_DYNAMIC_DISPATCH(Product)(product, /*upper=*/false, a, b, c);
}

void MultiplyBySelf(const SelfProduct& product, const float* a, float* c) {
  const auto [n, k, transpose, alpha] = product;
  const MatrixProduct general{n, n, k, transpose, !transpose, alpha};
  HWY_DYNAMIC_DISPATCH(Product)(general, /*upper=*/true, a, a, c);
  for (int64_t row = 1; row < n; ++row) {
    for (int64_t column = 0; column < row; ++column) c[row * n + column] = c[column * n + row];
  }
}

}  // namespace accrual
#endif
