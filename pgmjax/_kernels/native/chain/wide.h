// The arithmetic that is exact for every chain: each state has a power of two of its own.
//
// An *exact* product first finds each target's largest exponent, and then sums the terms relative
// to that. With many states a plain product is tried first, and only the blocks of targets that it
// leaves near underflow are redone.
//
// With `Tangents`, a message also holds, for each state, the mean of the tangents along the paths
// to it. The derivative of a probability is itself times how far that lies above the overall mean.
#pragma once

#include "product.h"
#include "sweep.h"

namespace pgmjax::chain {

template <class S, bool Tangents>
class WideSweep : public Sweep<S> {
  using Base = Sweep<S>;
  using Base::chunk_, Base::count_, Base::fresh_, Base::moves_, Base::posterior_, Base::sequence_,
      Base::shape_;

 public:
  using T = typename S::T;
  using V = typename S::V;
  static constexpr Form kForm = Tangents ? Form::kSplitWithTangents : Form::kSplit;
  static constexpr Index kStored = Tangents ? 2 : 1;

  // A diagonal reads up to a row past either end of a message, where all must be finite or -inf.
  WideSweep(S shape, const Sequence<T>& sequence, Posterior<T>& posterior, bool reverse,
            MovesCache<S>& cache)
      : Base(shape, sequence, posterior, reverse, cache),
        plane_((2 * chunk_ + 2) * shape.blocks()),
        plain_(moves_->weights() != nullptr && !posterior.pairs),
        rows_((kStored + (plain_ ? 2 : 1)) * plane_, V{}),
        exact_(chunk_ * shape.blocks(), true) {
    const Message start = leaving(-1);
    std::fill_n(start.mantissas, shape.blocks(), splat<V>(1));
    std::fill_n(start.exponents, shape.blocks(), splat<V>(-kInfinity<T>));
    lanes(start.exponents)[0] = 0;
  }

  [[nodiscard]] static bool gave_up() { return false; }

  [[nodiscard]] double log_z() const {
    return this->log_scale_ + lowered_ * kLog2 + std::log(double{total(leaving(-1))[0]});
  }

  void begin_chunk() {
    this->read_scores(leaving(0).mantissas, shape_.blocks());
    T* mantissas = lanes(leaving(0).mantissas);
    T* exponents = lanes(leaving(0).exponents);
    in_widest_vectors<V>(count_ * shape_.blocks() * S::kWidth, [=](auto like, Index at) {
      const auto weight = split_exp_of(load<decltype(like)>(mantissas + at));
      pgmjax::store(mantissas + at, weight.mantissa);
      pgmjax::store(exponents + at, weight.exponent);
    });
  }

  void end_chunk() {
    for (Index part = 0; part <= kStored; ++part) {
      const V* last = leaving(count_ - 1).mantissas + part * plane_;
      std::copy_n(last, shape_.blocks(), leaving(-1).mantissas + part * plane_);
    }
  }

  static void advance(WideSweep* const* sweeps, Index count, Index from, Index to) {
    for (Index s = from; s < to; ++s) {
      if constexpr (kMayBePlain) multiply_plainly(sweeps, count, s);
      for (Index r = 0; r < count; ++r) {
        WideSweep& own = *sweeps[r];
        if (own.fresh_[s]) {
          own.arrive_level(s);
        } else if (own.moves_->banded()) {
          own.template arrive<true>(s);
        } else {
          own.template arrive<false>(s);
        }
      }
      for (Index r = 0; r < count; ++r) sweeps[r]->take_emission(s);
    }
  }

  void store() {
    const S shape = shape_;
    for (Index s = 0; s < count_; ++s) {
      const Message message = leaving(s);
      const Stored kept = stored(s);
      for (Index b = 0; b < shape.blocks(); ++b) {
        shape.write(kept.mantissas, b, message.mantissas[b]);
        shape.write(kept.exponents, b, message.exponents[b]);
        if constexpr (Tangents) shape.write(kept.means, b, message.means[b]);
      }
    }
  }

  // An impossible step gives zero over zero.
  void filter() {
    const S shape = shape_;
    for (Index s = 0; s < count_; ++s) {
      const Message message = leaving(s);
      const V share = T{1} / total(message);
      T* out = posterior_->marginals + this->step(s) * shape.states;
      for (Index b = 0; b < shape.blocks(); ++b) shape.write(out, b, message.weights(b) * share);
    }
  }

  void combine() {
    for (Index s = 0; s < count_; ++s) write_marginals(s);
    if (!counting_) counts_ = Totals<V>(moves_->size());
    if (!counting_ && plain_) outer_ = Totals<V>(shape_.blocks() * shape_.blocks() * S::kWidth);
    counting_ = true;
    const bool pairs = posterior_->pairs;
    V* counts = counts_.open(pairs ? 0 : count_);
    const Index entries = shape_.states * shape_.states;
    for (Index s = 0; s < count_; ++s) {
      if (!this->reports(s)) continue;
      if (!fresh_[s]) moves_->banded() ? add_pairs<true>(s, counts) : add_pairs<false>(s, counts);
      if (pairs) {
        T* out = posterior_->moves + this->move(s) * entries;
        std::fill_n(out, entries, 0);
        unpack(counts, out);
        std::fill_n(counts, moves_->size(), V{});
      }
    }
    if constexpr (kMayBePlain) {
      if (plain_) add_plain_pairs();
    }
  }

  static void write_counts(WideSweep& forward, WideSweep& backward) {
    T* out = forward.posterior_->moves;
    std::fill_n(out, forward.shape_.states * forward.shape_.states, 0);
    forward.unpack(forward.all_counts(), out);
    backward.unpack(backward.all_counts(), out);
  }

 private:
  // A source this many bits below the largest term of each target in a block adds nothing, even
  // with thousands like it. A tangent can make up for any smallness, so with tangents every source
  // counts.
  static constexpr T kNegligible = std::numeric_limits<T>::digits + 12;
  static constexpr bool kMayBePlain = !Tangents && S::kBlocks != 1;
  // A plain sum above this has lost nothing to underflow, and sums of its inverse cannot overflow.
  static constexpr T kSafe =
      std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon() * 1e7F;

  struct Message {
    V* mantissas;
    V* exponents;
    V* means;

    [[nodiscard]] PGMJAX_INLINE V weights(Index b) const {
      return mantissas[b] * power_of_two(exponents[b]);
    }
  };

  struct Stored {
    T* mantissas;
    T* exponents;
    T* means;
  };

  // The terms of one step's product.
  template <bool Banded>
  struct Terms {
    Message from;
    const Index* diagonals;
    Index panel;
    const V* mantissas;
    const V* exponents;
    const V* tangents;

    [[nodiscard]] PGMJAX_INLINE V source(const V* row, Index b, Index term) const {
      if constexpr (Banded) return load<V>(lanes(row + b) + diagonals[term]);
      return splat<V>(lanes(row)[term]);
    }
    [[nodiscard]] PGMJAX_INLINE V exponent(Index b, Index term) const {
      return source(from.exponents, b, term) + exponents[b * panel + term];
    }
    [[nodiscard]] PGMJAX_INLINE V weight(Index b, Index term, V top) const {
      const V mantissa = source(from.mantissas, b, term) * mantissas[b * panel + term];
      return mantissa * power_of_two(exponent(b, term) - top);
    }
    [[nodiscard]] PGMJAX_INLINE V mean(Index b, Index term) const {
      return source(from.means, b, term) + tangents[b * panel + term];
    }
  };

  // The tangent of an impossible score may be NaN.
  static PGMJAX_INLINE V weighted(V weight, V value) { return weight > 0 ? weight * value : V{}; }

  // Until the sweep reaches it, a leaving message's place holds the step's emission.
  [[nodiscard]] PGMJAX_INLINE Message leaving(Index s) const {
    V* row = &rows_[(s + 2) * shape_.blocks()];
    return {row, row + plane_, Tangents ? row + 2 * plane_ : nullptr};
  }
  [[nodiscard]] PGMJAX_INLINE Message arriving(Index s) const { return leaving(chunk_ + s); }

  [[nodiscard]] PGMJAX_INLINE Stored stored(Index s) const {
    const Index at = this->step(s) * shape_.states;
    T* more = &posterior_->stored[kStored * at];
    return {posterior_->marginals + at, more, more + shape_.states};
  }

  template <bool Banded>
  [[nodiscard]] PGMJAX_INLINE Terms<Banded> terms(Index s) const {
    const Moves<S>& moves = *moves_;
    const Index slot = this->slot(s);
    const V* tangents = Tangents ? moves.tangents(slot) : nullptr;
    return {leaving(s - 1),     moves.diagonals(),     moves.panel(),
            moves.values(slot), moves.exponents(slot), tangents};
  }

  [[nodiscard]] PGMJAX_INLINE V total(Message message) const {
    V sum{};
    for (Index b = 0; b < shape_.blocks(); ++b) sum += message.weights(b);
    return sum_across(sum);
  }

  [[nodiscard]] PGMJAX_INLINE V* plain(Index s) const { return leaving(s).mantissas + 2 * plane_; }

  [[nodiscard]] PGMJAX_INLINE bool is_exact(Index s, Index b) const {
    return !kMayBePlain || exact_[s * shape_.blocks() + b];
  }

  static PGMJAX_INLINE void multiply_plainly(WideSweep* const* sweeps, Index count, Index s) {
    const S shape = sweeps[0]->shape_;
    std::array<Product<V>, kLargestGroup> products;
    Index found = 0;
    Index panel = 0;
    for (Index r = 0; r < count; ++r) {
      const WideSweep& own = *sweeps[r];
      if (own.fresh_[s] || !own.plain_) continue;
      const Message from = own.leaving(s - 1);
      V* row = own.plain(s - 1);
      for (Index b = 0; b < shape.blocks(); ++b) row[b] = from.weights(b);
      panel = own.moves_->panel();
      const Product<V> product = {row, own.moves_->weights(), own.arriving(s).mantissas};
      if constexpr (S::kBlocks > 0) {
        constexpr int kTerms = S::kBlocks * S::kWidth;
        const V first = small_product<SumProduct, kTerms>(row, product.matrix);
        product.result[1] = small_product<SumProduct, kTerms>(row, product.matrix + kTerms);
        product.result[0] = first;
      } else {
        products[found++] = product;
      }
    }
    if (found > 0)
      multiply<SumProduct>(products.data(), found, shape.states, shape.blocks(), panel);
  }

  // Calls `visit(block, each)` for the exact blocks, where `each(f)` calls `f` on the terms that
  // count. The arriving message must hold those blocks' largest exponents.
  template <bool Banded, class Visit>
  PGMJAX_INLINE void for_exact_terms(Index s, const Visit& visit) {
    const Index blocks = shape_.blocks();
    if constexpr (!Banded && S::kBlocks == 1) {
      visit(0, [](const auto& f) {
        PGMJAX_UNROLL
        for (Index term = 0; term < S::kWidth; ++term) f(term);
      });
    } else if constexpr (Banded || Tangents) {
      for (Index b = 0; b < blocks; ++b) {
        visit(b, [span = moves_->span(b)](const auto& f) {
          for (Index term = span.first; term < span.last; ++term) f(term);
        });
      }
    } else {
      const V* exponents = leaving(s - 1).exponents;
      for (Index b = 0; b < blocks; ++b) {
        if (!is_exact(s, b)) continue;
        const V top = arriving(s).exponents[b];
        const V floor = min_across(top > -kInfinity<T> ? top : -top) - kNegligible;
        visit(b, [=, span = moves_->span(b)](const auto& f) PGMJAX_INLINE_LAMBDA {
          for (Index from = span.first / S::kWidth; from * S::kWidth < span.last; ++from) {
            for (unsigned left = bits_of(exponents[from] >= floor); left != 0; left &= left - 1) {
              f(from * S::kWidth + __builtin_ctz(left));
            }
          }
        });
      }
    }
  }

  template <bool Banded>
  PGMJAX_INLINE V largest_exponent(const Terms<Banded>& own, Index b) const {
    if constexpr (!Banded && S::kBlocks > 0) {
      constexpr int kTerms = S::kBlocks * S::kWidth;
      return small_product<MaxSum, kTerms>(own.from.exponents, own.exponents + b * kTerms);
    } else {
      const Span span = moves_->span(b);
      V odd = splat<V>(-kInfinity<T>);
      V even = odd;
      for (Index term = span.first; term < span.last; term += 2) {
        even = larger(own.exponent(b, term), even);
        odd = larger(own.exponent(b, std::min(term + 1, span.last - 1)), odd);
      }
      return larger(odd, even);
    }
  }

  template <bool Banded>
  PGMJAX_INLINE void arrive(Index s) {
    const Index blocks = shape_.blocks();
    const Terms<Banded> own = terms<Banded>(s);
    const Message to = arriving(s);
    bool any = false;
    for (Index b = 0; b < blocks; ++b) {
      const bool exact = !kMayBePlain || Banded || !plain_ || !all(to.mantissas[b] > kSafe);
      if constexpr (kMayBePlain && !Banded) exact_[s * blocks + b] = exact;
      to.exponents[b] = exact ? largest_exponent(own, b) : V{};
      if (exact) to.mantissas[b] = V{};
      any |= exact;
    }
    if (!any) return;
    for_exact_terms<Banded>(s, [&](Index b, const auto& each) PGMJAX_INLINE_LAMBDA {
      const V top = to.exponents[b];
      V sum{};
      V moment{};
      each([&](Index term) PGMJAX_INLINE_LAMBDA {
        const V weight = own.weight(b, term, top);
        sum += weight;
        if constexpr (Tangents) moment += weighted(weight, own.mean(b, term));
      });
      to.mantissas[b] = sum;
      if constexpr (Tangents) to.means[b] = sum > 0 ? moment / sum : V{};
    });
  }

  void arrive_level(Index s) {
    const V sum = total(leaving(s - 1));
    const Message to = arriving(s);
    std::fill_n(to.mantissas, shape_.blocks(), sum);
    std::fill_n(to.exponents, shape_.blocks(), splat<V>(sum[0] > 0 ? 0 : -kInfinity<T>));
    if constexpr (Tangents) std::fill_n(to.means, shape_.blocks(), V{});
  }

  PGMJAX_INLINE void take_emission(Index s) {
    const S shape = shape_;
    const Message from = arriving(s);
    const Message to = leaving(s);
    V top = splat<V>(kLowest<T>);
    for (Index b = 0; b < shape.blocks(); ++b) {
      const Split<V> product = split(from.mantissas[b] * to.mantissas[b]);
      to.mantissas[b] = product.mantissa;
      top = larger(to.exponents[b] = from.exponents[b] + to.exponents[b] + product.exponent, top);
    }
    top = max_across(top);
    for (Index b = 0; b < shape.blocks(); ++b) to.exponents[b] -= top;
    lowered_ += top[0];
    if constexpr (Tangents) {
      // Taking the overall mean off keeps the means small.
      const T* tangents = posterior_->emission_tangents + this->step(s) * shape.states;
      V moment{};
      for (Index b = 0; b < shape.blocks(); ++b) {
        to.means[b] = from.means[b] + shape.read(tangents, b, 0);
        moment += weighted(to.weights(b), to.means[b]);
      }
      const V mean = sum_across(moment) / total(to);
      for (Index b = 0; b < shape.blocks(); ++b) to.means[b] -= mean;
    }
  }

  // Leaves in the arriving message the factor that turns its terms into the pair marginals, and
  // what the rest of the sequence adds to their means.
  PGMJAX_INLINE void write_marginals(Index s) {
    const S shape = shape_;
    const Message own = arriving(s);
    const Stored other = stored(s);
    const auto exponent = [&](Index b) {
      return own.exponents[b] + shape.read(other.exponents, b, -kInfinity<T>);
    };
    V top = splat<V>(kLowest<T>);
    for (Index b = 0; b < shape.blocks(); ++b) top = larger(exponent(b), top);
    top = max_across(top);
    const auto gain = [&](Index b) {
      return shape.read(other.mantissas, b, 0) * power_of_two(exponent(b) - top);
    };
    V sum{};
    V moment{};
    for (Index b = 0; b < shape.blocks(); ++b) {
      const V weight = own.mantissas[b] * gain(b);
      sum += weight;
      if constexpr (Tangents) {
        moment += weighted(weight, own.means[b] + shape.read(other.means, b, 0));
      }
    }
    const V share = T{1} / sum_across(sum);
    const V mean = Tangents ? sum_across(moment) * share : V{};
    for (Index b = 0; b < shape.blocks(); ++b) {
      const V factor = gain(b) * share;
      V marginal = own.mantissas[b] * factor;
      own.mantissas[b] = factor;
      if constexpr (Tangents) {
        const V rest = shape.read(other.means, b, 0) - mean;
        marginal = weighted(marginal, own.means[b] + rest);
        own.means[b] = rest;
      }
      shape.write(other.mantissas, b, marginal);
    }
  }

  template <bool Banded>
  PGMJAX_INLINE void add_pairs(Index s, V* counts) {
    const Terms<Banded> own = terms<Banded>(s);
    const Message to = arriving(s);
    bool any = !kMayBePlain;
    for (Index b = 0; b < shape_.blocks() && !any; ++b) {
      any = is_exact(s, b) && !all(to.mantissas[b] == 0);
    }
    if (!any) return;
    for_exact_terms<Banded>(s, [&](Index b, const auto& each) PGMJAX_INLINE_LAMBDA {
      const V factor = to.mantissas[b];
      const V top = to.exponents[b];
      if (S::kBlocks == 0 && all(factor == 0)) return;
      each([&](Index term) PGMJAX_INLINE_LAMBDA {
        V pair = own.weight(b, term, top) * factor;
        if constexpr (Tangents) pair = weighted(pair, own.mean(b, term) + to.means[b]);
        counts[b * own.panel + term] += pair;
      });
    });
  }

  void add_plain_pairs() {
    for (Index s = 0; s < count_; ++s) {
      const bool counts = !fresh_[s] && this->reports(s);
      for (Index b = 0; b < shape_.blocks(); ++b) {
        if (!counts || is_exact(s, b)) arriving(s).mantissas[b] = V{};
      }
    }
    const V* factors = arriving(0).mantissas;
    add_outer_products(shape_, plain(-1), factors, count_, shape_.blocks(), outer_.open(1));
  }

  const V* all_counts() {
    V* counts = counts_.close();
    if (!plain_) return counts;
    const V* outer = outer_.close();
    for (Index b = 0; b < shape_.blocks(); ++b) {
      for (Index i = 0, at = b * moves_->panel(); i < shape_.states; ++i, ++at) {
        counts[at] += outer[i * shape_.blocks() + b] * moves_->weights()[at];
      }
    }
    return counts;
  }

  void unpack(const V* packed, T* out) const {
    const T* entries = lanes(packed);
    moves_->for_each([=](Index place, Index entry) { out[entry] += entries[place]; });
  }

  Index plane_;
  bool plain_;
  Buffer<V> rows_;
  // For each step of the chunk, which blocks took the exact product.
  Buffer<bool> exact_;
  Totals<V> outer_;
  Totals<V> counts_;
  bool counting_ = false;
  // The power of two that the message has been divided by.
  double lowered_ = 0;
};

}  // namespace pgmjax::chain
