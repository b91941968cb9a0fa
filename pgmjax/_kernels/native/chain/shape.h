// How a row of states is held in vectors.
#pragma once

#include "../simd.h"

namespace pgmjax::chain {

// `Blocks` vectors to a row, or as many as the states need if that is zero. With a fixed number,
// loops unroll and rows stay in registers.
template <class Real, int Bytes, int Blocks>
struct Shape {
  using T = Real;
  using V = Vector<T, Bytes>;
  static constexpr int kWidth = kLanes<V>;
  static constexpr int kBlocks = Blocks;

  Index states;

  [[nodiscard]] PGMJAX_INLINE Index blocks() const {
    return Blocks > 0 ? Blocks : ceil_div(states, kWidth);
  }

  // The rows of a matrix, with any padding.
  [[nodiscard]] PGMJAX_INLINE Index sources() const {
    return Blocks > 0 ? Index{Blocks} * kWidth : states;
  }

  [[nodiscard]] PGMJAX_INLINE V read(const T* row, Index block, T fill) const {
    const Index left = states - block * kWidth;
    row += block * kWidth;
    return is_full(block) ? load<V>(row) : load_first<V>(row, static_cast<int>(left), fill);
  }

  PGMJAX_INLINE void write(T* row, Index block, V x) const {
    if (is_full(block)) {
      store(row + block * kWidth, x);
    } else {
      store_first(row + block * kWidth, static_cast<int>(states - block * kWidth), x);
    }
  }

 private:
  [[nodiscard]] PGMJAX_INLINE bool is_full(Index block) const {
    return block + 1 < Blocks || (block + 1) * kWidth <= states;
  }
};

// Calls `body` with the narrowest shape that holds the states, among those up to `MostBlocks`.
template <class T, int MostBlocks, int Bytes = 16, class Body>
void with_shape_of(Index states, const Body& body) {
  const Index bytes = states * Index{sizeof(T)};
  if (bytes <= Bytes) return body(Shape<T, Bytes, 1>{states});
  if constexpr (Bytes < kVectorBytes) {
    return with_shape_of<T, MostBlocks, 2 * Bytes>(states, body);
  } else {
    if constexpr (MostBlocks >= 2) {
      if (bytes <= Index{2} * Bytes) return body(Shape<T, Bytes, 2>{states});
    }
    return body(Shape<T, Bytes, 0>{states});
  }
}

template <int MostBlocks = 2, class Body>
void with_shape(bool float64, Index states, const Body& body) {
  if (float64) return with_shape_of<double, MostBlocks>(states, body);
  return with_shape_of<float, MostBlocks>(states, body);
}

}  // namespace pgmjax::chain
