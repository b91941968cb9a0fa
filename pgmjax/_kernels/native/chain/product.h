// Rows times a matrix, and sums of outer products, with the running sums held in registers.
#pragma once

#include "../simd.h"

namespace pgmjax::chain {

struct SumProduct {
  template <class V>
  static PGMJAX_INLINE V times(V a, V b) {
    return a * b;
  }
  template <class V>
  static PGMJAX_INLINE V plus(V a, V b) {
    return a + b;
  }
};

struct MaxSum {
  template <class V>
  static PGMJAX_INLINE V times(V a, V b) {
    return a + b;
  }
  template <class V>
  static PGMJAX_INLINE V plus(V a, V b) {
    return larger(a, b);
  }
};

// Terms `First` to `First + Count` of a block of the product of a short row, in short chains.
template <class Ring, int Count, int First = 0, class V>
PGMJAX_INLINE V small_product(const V* row, const V* panel) {
  if constexpr (Count > 4 || (Count == 4 && kLanes<V> == 4 && sizeof(V) == 16)) {
    return Ring::plus(small_product<Ring, Count / 2, First>(row, panel),
                      small_product<Ring, Count / 2, First + Count / 2>(row, panel));
  } else {
    const V term = Ring::times(broadcast<First % kLanes<V>>(row[First / kLanes<V>]), panel[First]);
    if constexpr (Count == 1) {
      return term;
    } else {
      return Ring::plus(term, small_product<Ring, Count - 1, First + 1>(row, panel));
    }
  }
}

template <class V>
struct Product {
  const V* row;
  const V* matrix;
  V* result;
};

template <class Ring, int Rows, int Blocks, class V>
void product_tile(const Product<V>* rows, Index terms, Index panel, Index block) {
  const V* matrix = rows[0].matrix + block * panel;
  const Lane<V>* from[Rows];
  V sums[Rows][Blocks];
  PGMJAX_UNROLL
  for (int r = 0; r < Rows; ++r) {
    from[r] = lanes(rows[r].row);
    PGMJAX_UNROLL
    for (int b = 0; b < Blocks; ++b) {
      sums[r][b] = Ring::times(splat<V>(from[r][0]), matrix[b * panel]);
    }
  }
  for (Index i = 1; i < terms; ++i) {
    PGMJAX_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const V x = splat<V>(from[r][i]);
      PGMJAX_UNROLL
      for (int b = 0; b < Blocks; ++b) {
        sums[r][b] = Ring::plus(sums[r][b], Ring::times(x, matrix[b * panel + i]));
      }
    }
  }
  PGMJAX_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PGMJAX_UNROLL
    for (int b = 0; b < Blocks; ++b) rows[r].result[block + b] = sums[r][b];
  }
}

// A tile of any number of blocks up to `Blocks`.
template <class Ring, int Rows, int Blocks, class V>
PGMJAX_INLINE void product_tile(const Product<V>* rows, Index terms, Index panel, Index block,
                                Index count) {
  if constexpr (Blocks > 1) {
    if (count < Blocks) {
      return product_tile<Ring, Rows, Blocks - 1>(rows, terms, panel, block, count);
    }
  }
  product_tile<Ring, Rows, Blocks>(rows, terms, panel, block);
}

// The size of the next of the fewest tiles that cover `left`, as even as can be.
template <Index Most>
PGMJAX_INLINE Index next_tile(Index left) {
  return left <= Most ? left : left < 2 * Most ? (left + 1) / 2 : Most;
}

// Each sum runs in the same order in every tile, so a row's result does not depend on the others.
template <class Ring, class V>
void multiply(const Product<V>* rows, Index count, Index terms, Index blocks, Index panel) {
  constexpr int kRows = 4;
  constexpr int kBlocksTogether = sizeof(V) == 64 ? 4 : std::is_same_v<Ring, MaxSum> ? 2 : 3;
  constexpr int kBlocksAlone = 8;
  Index sharing = 0;
  while (sharing < count && rows[sharing].matrix == rows[0].matrix) ++sharing;
  const Index tiled = sharing / kRows * kRows;
  for (Index block = 0, size = 0; tiled > 0 && block < blocks; block += size) {
    size = next_tile<kBlocksTogether>(blocks - block);
    for (Index r = 0; r < tiled; r += kRows) {
      product_tile<Ring, kRows, kBlocksTogether>(rows + r, terms, panel, block, size);
    }
  }
  for (Index r = tiled; r < count; ++r) {
    for (Index block = 0, size = 0; block < blocks; block += size) {
      size = next_tile<kBlocksAlone>(blocks - block);
      product_tile<Ring, 1, kBlocksAlone>(rows + r, terms, panel, block, size);
    }
  }
}

template <int Rows, int Blocks, class V>
PGMJAX_INLINE void outer_tile(const Lane<V>* before, const V* after, Index steps, Index stride,
                              V* totals, Index blocks) {
  V sums[Rows][Blocks] = {};
  for (Index s = 0; s < steps; ++s, before += stride * kLanes<V>, after += stride) {
    PGMJAX_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const V x = splat<V>(before[r]);
      PGMJAX_UNROLL
      for (int b = 0; b < Blocks; ++b) sums[r][b] += x * after[b];
    }
  }
  PGMJAX_UNROLL
  for (int r = 0; r < Rows; ++r) {
    PGMJAX_UNROLL
    for (int b = 0; b < Blocks; ++b) totals[r * blocks + b] += sums[r][b];
  }
}

// totals[i, j] += the sum over steps of before[step, i] after[step, j], for a row of `totals` to
// each lane of a row of `before`.
template <class S, class V = typename S::V>
void add_outer_products(S shape, const V* before, const V* after, Index steps, Index stride,
                        V* totals) {
  constexpr int kRows = S::kWidth < 4 ? S::kWidth : 4;
  const Index blocks = shape.blocks();
  for (Index block = 0, size = 0; block < blocks; block += size) {
    size = next_tile<3>(blocks - block);
    for (Index i = 0; i < shape.states; i += kRows) {
      V* own = totals + i * blocks + block;
      if (size == 3) {
        outer_tile<kRows, 3>(lanes(before) + i, after + block, steps, stride, own, blocks);
      } else if (size == 2) {
        outer_tile<kRows, 2>(lanes(before) + i, after + block, steps, stride, own, blocks);
      } else {
        outer_tile<kRows, 1>(lanes(before) + i, after + block, steps, stride, own, blocks);
      }
    }
  }
}

}  // namespace pgmjax::chain
