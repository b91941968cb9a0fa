// A large product of floats, with vectors along a *block*: the variables that change fastest.
//
// An operand that has only some of the block's variables is first spread out to all of them. A
// result that has only some is summed for the whole block, and then folded.
#pragma once

#include <atomic>

#include "../workers.h"
#include "multiply.h"
#include "numbers.h"

namespace pgmjax::network {

constexpr Index kLongestBlock = 1024;

// Steps through the settings of some loops, the last one fastest.
class Odometer {
 public:
  Odometer(const std::vector<Loop>& loops, Index setting) : loops_(loops) {
    for (std::size_t i = loops.size(); i-- > 0; setting /= loops[i].size) {
      move(loops[i], digits_[i] = setting % loops[i].size);
    }
  }

  PGMJAX_INLINE void next() {
    for (std::size_t i = loops_.size(); i-- > 0; digits_[i] = 0) {
      if (++digits_[i] < loops_[i].size) return move(loops_[i], 1);
      move(loops_[i], 1 - loops_[i].size);
    }
  }

  Index a = 0;
  Index b = 0;
  Index out = 0;

 private:
  PGMJAX_INLINE void move(const Loop& loop, Index steps) {
    a += steps * loop.a;
    b += steps * loop.b;
    out += steps * loop.out;
  }

  const std::vector<Loop>& loops_;
  std::array<Index, kMostLoops> digits_;
};

template <bool Max, class T>
class BlockProduct {
 public:
  BlockProduct(const Loops& loops, const T* a, const T* b, T* out) : out_(out) {
    const Loop* first = loops.end() - 1;
    block_ = first->size;
    const Index enough = block_ >= 24 ? 0 : 64;
    while (block_ < enough && first > loops.begin()) block_ *= (--first)->size;
    outer_.assign(loops.begin(), first);
    a_ = operand(a, first, loops.end(), &Loop::a);
    b_ = operand(b, first, loops.end(), &Loop::b);
    width_ = block_;
    for (Index before = 1; first != loops.end();
         before *= first->out != 0 ? first->size : 1, ++first) {
      if (first->out != 0) continue;
      width_ /= first->size;
      if (!folds_.empty() && folds_.back().before == before) {
        folds_.back() = {before, folds_.back().size * first->size, width_ / before};
      } else {
        folds_.push_back({before, first->size, width_ / before});
      }
    }
    for (const Loop& loop : outer_) {
      (loop.out != 0 ? kept_ : reduced_).push_back(loop);
      (loop.out != 0 ? results_ : terms_) *= loop.size;
    }
  }

  // Returns whether all stayed in range.
  [[nodiscard]] bool run(const Workers& workers) const {
    const double cost = 6.0 * static_cast<double>(results_ * terms_ * block_);
    const Index tasks = std::min(results_, 4 * workers.threads());
    std::atomic<bool> exact{!left_the_range()};
    workers.run(tasks, cost, [&](Index task) {
      clear_range_flags();
      fill(results_ * task / tasks, results_ * (task + 1) / tasks);
      if (left_the_range()) exact = false;
    });
    return exact;
  }

 private:
  using V = Vector<T>;
  using Pattern = std::vector<std::int32_t>;
  static constexpr Index kMostSpread = Index{1} << 17;

  struct Operand {
    const T* entries;
    // Empty if a block is contiguous.
    Pattern pattern;
    // Whether a block is one entry, repeated.
    bool level = false;
    Buffer<T> spread;
  };

  // The sum over the middle axis of a block.
  struct Fold {
    Index before;
    Index size;
    Index after;
  };

  // A block of an operand, gathered again only when it moves.
  class Reader {
   public:
    Reader(const Operand& operand, Index block)
        : operand_(operand), gathered_(operand.pattern.empty() ? 0 : block) {}

    PGMJAX_INLINE const T* at(Index start) {
      if (operand_.pattern.empty()) return operand_.entries + start;
      if (std::exchange(start_, start) != start) {
        gather(operand_.entries + start, operand_.pattern, gathered_.data());
      }
      return gathered_.data();
    }

   private:
    const Operand& operand_;
    Buffer<T> gathered_;
    Index start_ = -1;
  };

  static PGMJAX_INLINE void gather(const T* from, const Pattern& pattern, T* to) {
    const std::int32_t* places = pattern.data();
    const auto count = static_cast<Index>(pattern.size());
    PGMJAX_UNROLL_FOUR
    for (Index i = 0; i < count; ++i) to[i] = from[places[i]];
  }

  // Where each entry of a block lies in a table, or nothing if they lie in order.
  [[nodiscard]] Pattern pattern(const Loop* first, const Loop* last, Index Loop::* stride) const {
    if (std::all_of(first, last, [=](const Loop& loop) { return loop.*stride != 0; })) return {};
    Pattern places(block_);
    Index filled = 1;
    while (last-- != first) {
      for (Index i = filled; i < filled * last->size; ++i) {
        places[i] = static_cast<std::int32_t>(places[i - filled] + last->*stride);
      }
      filled *= last->size;
    }
    return places;
  }

  Operand operand(const T* entries, const Loop* first, const Loop* last, Index Loop::* stride) {
    Operand found = {entries, pattern(first, last, stride), false, {}};
    if (found.pattern.empty()) return found;
    const Index width = found.pattern.back() + 1;
    found.level = width == 1;
    Index own = 1;
    Index all = 1;
    for (const Loop& loop : outer_) {
      own *= loop.*stride != 0 ? loop.size : 1;
      all *= loop.size;
    }
    if (found.level || own == all || own * block_ > kMostSpread) return found;
    found.spread = Buffer<T>(own * block_);
    for (Index i = 0; i < own; ++i) {
      gather(entries + i * width, found.pattern, &found.spread[i * block_]);
    }
    for (Loop& loop : outer_) loop.*stride = loop.*stride / width * block_;
    found.entries = found.spread.data();
    found.pattern.clear();
    return found;
  }

  template <bool First, bool Level>
  PGMJAX_INLINE void add(T* sums, const T* a, const T* b) const {
    const Index block = block_;
    const T level = *b;
    Index i = 0;
    for (; i + kLanes<V> <= block; i += kLanes<V>) {
      const V term = load<V>(a + i) * (Level ? splat<V>(level) : load<V>(b + i));
      store(sums + i, First ? term : combine<Max>(term, load<V>(sums + i)));
    }
    for (; i < block; ++i) {
      const T term = a[i] * (Level ? level : b[i]);
      sums[i] = First ? term : combine<Max>(term, sums[i]);
    }
  }

  template <bool First>
  PGMJAX_INLINE void add(T* sums, Reader& a, Reader& b, Index at_a, Index at_b) const {
    if (b_.level) return add<First, true>(sums, a.at(at_a), b_.entries + at_b);
    if (a_.level) return add<First, true>(sums, b.at(at_b), a_.entries + at_a);
    add<First, false>(sums, a.at(at_a), b.at(at_b));
  }

  void fill(Index first, Index last) const {
    const bool staged = terms_ > kMostTerms;
    const bool direct = folds_.empty() && !staged;
    const Buffer<T> sums(direct ? 0 : block_);
    const Buffer<double> totals(staged ? width_ : 0);
    Reader a(a_, block_);
    Reader b(b_, block_);
    Odometer result(kept_, first);
    Odometer term(reduced_, 0);
    for (Index r = first; r < last; ++r, result.next()) {
      T* out = out_ + result.out;
      T* own = direct ? out : sums.data();
      std::fill_n(totals.data(), totals.size(), 0);
      for (Index t = 0; t < terms_;) {
        add<true>(own, a, b, result.a + term.a, result.b + term.b);
        const Index stop = std::min(t + kMostTerms, terms_);
        for (term.next(), ++t; t < stop; term.next(), ++t) {
          add<false>(own, a, b, result.a + term.a, result.b + term.b);
        }
        for (const Fold& each : folds_)
          fold(each, own, !staged && &each == &folds_.back() ? out : own);
        for (Index i = 0; i < totals.size(); ++i)
          totals[i] = combine<Max, double>(own[i], totals[i]);
      }
      std::copy_n(totals.data(), totals.size(), out);
    }
  }

  // `to` may be `from`.
  static void fold(Fold own, const T* from, T* to) {
    for (Index p = 0; p < own.before; ++p, from += own.size * own.after, to += own.after) {
      Index i = 0;
      if (own.size <= kMostTerms) {
        i = fold_in<V>(own, from, to, i);
        if constexpr (sizeof(V) > 16) i = fold_in<Vector<T, 16>>(own, from, to, i);
      }
      for (; i < own.after; ++i) {
        to[i] = own.size < 16 ? short_total(own, from + i) : long_total(own, from + i);
      }
    }
  }

  template <class W>
  static PGMJAX_INLINE Index fold_in(Fold own, const T* from, T* to, Index i) {
    for (; i + kLanes<W> <= own.after; i += kLanes<W>) {
      W total = load<W>(from + i);
      for (Index k = 1; k < own.size; ++k)
        total = combine<Max>(load<W>(from + k * own.after + i), total);
      store(to + i, total);
    }
    return i;
  }

  static PGMJAX_INLINE T short_total(Fold own, const T* from) {
    T total = combine<Max>(from[0], from[own.after]);
    for (Index k = 2; k < own.size; ++k) total = combine<Max>(from[k * own.after], total);
    return total;
  }

  static T long_total(Fold own, const T* from) {
    Index k = 0;
    V vector{};
    for (; own.after == 1 && k + kLanes<V> <= std::min(own.size, kLongestBlock); k += kLanes<V>) {
      vector = combine<Max>(load<V>(from + k), vector);
    }
    double total = across(vector, [](V x, V y) { return combine<Max>(x, y); })[0];
    for (; k < own.size; ++k) total = combine<Max, double>(from[k * own.after], total);
    return static_cast<T>(total);
  }

  Operand a_;
  Operand b_;
  T* out_;
  std::vector<Fold> folds_;
  Index block_;
  // The entries of the result that a block gives.
  Index width_;
  std::vector<Loop> outer_;
  std::vector<Loop> kept_;
  std::vector<Loop> reduced_;
  Index results_ = 1;
  Index terms_ = 1;
};

}  // namespace pgmjax::network
