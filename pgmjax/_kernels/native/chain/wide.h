// The arithmetic that is exact for every chain: each state has a power of two of its own.
//
// A product first finds each target's largest exponent, and then sums the terms relative to that.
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
        rows_((kStored + 1) * plane_, V{}),
        terms_(moves_->terms() + 1) {
    const Message start = leaving(-1);
    std::fill_n(start.mantissas, shape.blocks(), splat<V>(1));
    std::fill_n(start.exponents, shape.blocks(), splat<V>(-kInfinity<T>));
    lanes(start.exponents)[0] = 0;
    for (Index term = 0; term < moves_->terms(); ++term) terms_[term] = static_cast<int>(term);
  }

  [[nodiscard]] static bool gave_up() { return false; }

  [[nodiscard]] double log_z() const {
    return this->log_scale_ + lowered_ * kLog2 + std::log(double{total(leaving(-1))[0]});
  }

  void begin_chunk() {
    const S shape = shape_;
    const Index plane = plane_;
    this->read_scores(leaving(0).mantissas, shape.blocks(), [shape, plane](V* row) {
      for (Index b = 0; b < shape.blocks(); ++b) {
        const Split<V> weight = split_exp_of(row[b]);
        row[b] = weight.mantissa;
        row[plane + b] = weight.exponent;
      }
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
      if constexpr (S::kBlocks == 0) find_tops_together(sweeps, count, s);
      for (Index r = 0; r < count; ++r) {
        WideSweep& own = *sweeps[r];
        if (own.fresh_[s]) {
          own.arrive_level(s);
        } else if (own.moves_->banded()) {
          own.template arrive<true>(s);
        } else {
          own.template arrive<false>(s);
        }
        own.take_emission(s);
      }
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
  }

  static void write_counts(WideSweep& forward, WideSweep& backward) {
    T* out = forward.posterior_->moves;
    std::fill_n(out, forward.shape_.states * forward.shape_.states, 0);
    forward.unpack(forward.counts_.close(), out);
    backward.unpack(backward.counts_.close(), out);
  }

 private:
  // A source this many bits below every target's largest term adds nothing, even with thousands
  // like it. A tangent can make up for any smallness, so with tangents every source counts.
  static constexpr T kNegligible = std::numeric_limits<T>::digits + 12;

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

  static void find_tops_together(WideSweep* const* sweeps, Index count, Index s) {
    const S shape = sweeps[0]->shape_;
    std::array<Product<V>, kLargestGroup> products;
    Index dense = 0;
    Index panel = 0;
    for (Index r = 0; r < count; ++r) {
      const WideSweep& own = *sweeps[r];
      if (own.fresh_[s] || own.moves_->banded()) continue;
      panel = own.moves_->panel();
      products[dense++] = {own.leaving(s - 1).exponents, own.moves_->exponents(own.slot(s)),
                           own.arriving(s).exponents};
    }
    if (dense > 0) multiply<MaxSum>(products.data(), dense, shape.states, shape.blocks(), panel);
  }

  // Lists the terms that count at this step, and returns their number.
  template <bool Banded>
  PGMJAX_INLINE Index choose_terms(Index s) {
    if constexpr (Banded) return moves_->terms();
    if constexpr (Tangents || S::kBlocks == 1) return shape_.states;
    const V* tops = arriving(s).exponents;
    V least = splat<V>(kInfinity<T>);
    for (Index b = 0; b < shape_.blocks(); ++b) {
      least = smaller(tops[b] > -kInfinity<T> ? tops[b] : least, least);
    }
    const T floor = min_across(least)[0] - kNegligible;
    const T* exponents = lanes(leaving(s - 1).exponents);
    const auto states = static_cast<int>(shape_.states);
    int* chosen = terms_.data();
    Index count = 0;
    for (int source = 0; source < states; ++source) {
      chosen[count] = source;
      count += exponents[source] >= floor ? 1 : 0;
    }
    return count;
  }

  template <bool Banded>
  PGMJAX_INLINE void arrive(Index s) {
    const Index blocks = shape_.blocks();
    const Terms<Banded> own = terms<Banded>(s);
    const Message to = arriving(s);
    if constexpr (!Banded && S::kBlocks > 0) {
      for (Index b = 0; b < blocks; ++b) {
        to.exponents[b] = small_product<MaxSum, S>(own.from.exponents, own.exponents + b * own.panel);
      }
    }
    const Index count = choose_terms<Banded>(s);
    const int* chosen = terms_.data();
    for (Index b = 0; b < blocks; ++b) {
      V top = Banded ? own.exponent(b, 0) : to.exponents[b];
      for (Index term = 1; Banded && term < count; ++term) top = larger(own.exponent(b, term), top);
      V sum{};
      V moment{};
      for (Index i = 0; i < count; ++i) {
        const Index term = Banded ? i : chosen[i];
        const V weight = own.weight(b, term, top);
        sum += weight;
        if constexpr (Tangents) moment += weighted(weight, own.mean(b, term));
      }
      to.mantissas[b] = sum;
      to.exponents[b] = top;
      if constexpr (Tangents) to.means[b] = sum > 0 ? moment / sum : V{};
    }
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
    const Index count = choose_terms<Banded>(s);
    const int* chosen = terms_.data();
    for (Index b = 0; b < shape_.blocks(); ++b) {
      const V factor = to.mantissas[b];
      const V top = to.exponents[b];
      if (S::kBlocks == 0 && all(factor == 0)) continue;
      for (Index i = 0; i < count; ++i) {
        const Index term = Banded ? i : chosen[i];
        V pair = own.weight(b, term, top) * factor;
        if constexpr (Tangents) pair = weighted(pair, own.mean(b, term) + to.means[b]);
        counts[b * own.panel + term] += pair;
      }
    }
  }

  void unpack(const V* packed, T* out) const {
    const T* entries = lanes(packed);
    moves_->for_each([=](Index place, Index entry) { out[entry] += entries[place]; });
  }

  Index plane_;
  Buffer<V> rows_;
  Buffer<int> terms_;
  Totals<V> counts_;
  bool counting_ = false;
  // The power of two that the message has been divided by.
  double lowered_ = 0;
};

}  // namespace pgmjax::chain
