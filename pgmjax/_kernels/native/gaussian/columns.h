// A chunk of rows with each column made contiguous, so that a vector holds several rows.
#pragma once

#include "../buffer.h"

namespace pgmjax::gaussian {

// The rows of `from` become the columns of `to`, four by four where that fits.
template <class T>
void transpose(const T* from, Index from_stride, T* to, Index to_stride, Index rows,
               Index columns) {
  constexpr Index kSide = sizeof(T) == 4 ? 4 : 0;
  Index whole_rows = 0;
  Index whole_columns = 0;
  if constexpr (kSide > 0) {
    using V = Vector<T, 16>;
    whole_rows = rows / kSide * kSide;
    whole_columns = columns / kSide * kSide;
    for (Index r = 0; r < whole_rows; r += kSide) {
      for (Index c = 0; c < whole_columns; c += kSide) {
        const auto row = [&](Index i) { return load<V>(from + (r + i) * from_stride + c); };
        const V low[2] = {shuffled<0, 4, 1, 5>(row(0), row(1)),
                          shuffled<0, 4, 1, 5>(row(2), row(3))};
        const V high[2] = {shuffled<2, 6, 3, 7>(row(0), row(1)),
                           shuffled<2, 6, 3, 7>(row(2), row(3))};
        T* out = to + c * to_stride + r;
        store(out, shuffled<0, 1, 4, 5>(low[0], low[1]));
        store(out + to_stride, shuffled<2, 3, 6, 7>(low[0], low[1]));
        store(out + 2 * to_stride, shuffled<0, 1, 4, 5>(high[0], high[1]));
        store(out + 3 * to_stride, shuffled<2, 3, 6, 7>(high[0], high[1]));
      }
    }
  }
  for (Index c = 0; c < whole_columns; ++c) {
    for (Index r = whole_rows; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
  }
  for (Index c = whole_columns; c < columns; ++c) {
    PGMJAX_UNROLL_FOUR
    for (Index r = 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
  }
}

template <class T, Index Rows>
class Columns {
 public:
  using V = Vector<T>;
  static constexpr Index kVectors = Rows / kLanes<V>;

  explicit Columns(Index count) : count_(count), vectors_(count * kStride, V{}) {}

  V* operator[](Index column) const { return &vectors_[column * kStride]; }

  // Rows past the last are zero.
  void read(const T* rows, Index count) {
    transpose(rows, count_, lanes((*this)[0]), kStride * kLanes<V>, count, count_);
    for (Index c = 0; c < count_; ++c)
      std::fill(lanes((*this)[c]) + count, lanes((*this)[c]) + Rows, 0);
  }

  void write(T* rows, Index count) const {
    transpose(lanes((*this)[0]), kStride * kLanes<V>, rows, count_, count_, count);
  }

  [[nodiscard]] bool finite() const {
    Mask<V> sound = ~Mask<V>{};
    for (Index i = 0; i < vectors_.size(); ++i) sound &= vectors_[i] * T{0} == 0;
    return all(sound);
  }

 private:
  // Columns would otherwise start on the same set of the cache.
  static constexpr Index kStride = kVectors + 64 / sizeof(V);
  Index count_;
  Buffer<V> vectors_;
};

}  // namespace pgmjax::gaussian
