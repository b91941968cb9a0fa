// The product of two tables, summed or maximized down to the variables of a third.
#pragma once

#include <array>

#include "../buffer.h"

namespace pgmjax::network {

// One or more variables, with their strides in the operands and the result.
struct Loop {
  Index size;
  Index a;
  Index b;
  Index out;
};

// Each operand has under 2^31 entries, so two of them have at most this many variables.
constexpr int kMostLoops = 64;

class Loops {
 public:
  // Merges with the loop before, if the two walk as one and stay within `limit`.
  PGMJAX_INLINE void add(const Loop& loop, Index limit) {
    if (count_ > 0) {
      Loop& last = loops_[count_ - 1];
      if (last.a == loop.a * loop.size && last.b == loop.b * loop.size &&
          last.out == loop.out * loop.size && last.size * loop.size <= limit) {
        last = {last.size * loop.size, loop.a, loop.b, loop.out};
        return;
      }
    }
    loops_[count_++] = loop;
  }

  [[nodiscard]] const Loop* begin() const { return loops_.data(); }
  [[nodiscard]] const Loop* end() const { return loops_.data() + count_; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] Index size() const {
    Index entries = 1;
    for (const Loop& loop : *this) entries *= loop.size;
    return entries;
  }

 private:
  std::array<Loop, kMostLoops> loops_;
  int count_ = 0;
};

// Longer sums go in stages, so that float32 does not drop their small terms.
constexpr Index kMostTerms = 256;

template <bool Max, class E>
PGMJAX_INLINE E combine(E a, E b) {
  if constexpr (Max) {
    return larger(a, b);
  } else {
    return a + b;
  }
}

template <bool Max, class E>
PGMJAX_INLINE E reduce_one(Loop loop, const E* a, const E* b) {
  E total = *a * *b;
  for (Index i = 1; i < loop.size; ++i) total = combine<Max>(a[i * loop.a] * b[i * loop.b], total);
  return total;
}

template <bool Max, class E>
E reduce(const Loop* loops, int count, const E* a, const E* b) {
  E total{};
  for (Index i = 0; i < loops->size; ++i, a += loops->a, b += loops->b) {
    const E part =
        count == 2 ? reduce_one<Max>(loops[1], a, b) : reduce<Max>(loops + 1, count - 1, a, b);
    total = combine<Max>(part, total);
  }
  return total;
}

// Entry by entry, for any kind of number. There is at least one `kept` loop.
template <bool Max, class E>
void multiply(const Loop* kept, int count, const Loops& reduced, const E* a, const E* b, E* out) {
  const Loop own = *kept;
  if (count > 1) {
    for (Index i = 0; i < own.size; ++i) {
      multiply<Max>(kept + 1, count - 1, reduced, a + i * own.a, b + i * own.b, out + i * own.out);
    }
  } else if (reduced.count() == 0) {
    for (Index i = 0; i < own.size; ++i) out[i * own.out] = a[i * own.a] * b[i * own.b];
  } else if (reduced.count() == 1) {
    const Loop inner = *reduced.begin();
    for (Index i = 0; i < own.size; ++i) {
      out[i * own.out] = reduce_one<Max>(inner, a + i * own.a, b + i * own.b);
    }
  } else {
    for (Index i = 0; i < own.size; ++i) {
      out[i * own.out] =
          reduce<Max>(reduced.begin(), reduced.count(), a + i * own.a, b + i * own.b);
    }
  }
}

}  // namespace pgmjax::network
