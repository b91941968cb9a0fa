// A chunk of rows with each column made contiguous, so that a vector holds several rows.
#pragma once

#include "../buffer.h"

namespace pgmjax::gaussian {

template <class T, Index Rows>
class Columns {
 public:
  using V = Vector<T>;
  static constexpr Index kVectors = Rows / kLanes<V>;

  explicit Columns(Index count) : count_(count), vectors_(count * kStride, V{}) {}

  V* operator[](Index column) const { return &vectors_[column * kStride]; }

  // Rows past the last are zero.
  void read(const T* rows, Index count) {
    const Index width = count_;
    for (Index c = 0; c < width; ++c) {
      T* column = lanes((*this)[c]);
      PGMJAX_UNROLL_FOUR
      for (Index r = 0; r < count; ++r) column[r] = rows[r * width + c];
      std::fill(column + count, column + Rows, 0);
    }
  }

  void write(T* rows, Index count) const {
    const Index width = count_;
    for (Index c = 0; c < width; ++c) {
      const T* column = lanes((*this)[c]);
      PGMJAX_UNROLL_FOUR
      for (Index r = 0; r < count; ++r) rows[r * width + c] = column[r];
    }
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
