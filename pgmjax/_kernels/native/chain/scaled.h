// The fast arithmetic: probabilities, with one power of two for each step.
//
// A product that underflows is below `tiny`. It is next divided by a step's largest weight and
// then compared with a message, so while both stay above sqrt(tiny / eps), what was lost is below
// rounding. A sweep that sees a smaller message gives up.
#pragma once

#include "product.h"
#include "sweep.h"

namespace pgmjax::chain {

template <class S>
class ScaledSweep : public Sweep<S> {
  using Base = Sweep<S>;
  using Base::chunk_, Base::count_, Base::fresh_, Base::moves_, Base::posterior_, Base::reverse_,
      Base::sequence_, Base::shape_;

 public:
  using T = typename S::T;
  using V = typename S::V;
  static constexpr Form kForm = Form::kWeights;
  static constexpr Index kStored = 0;

  ScaledSweep(S shape, const Sequence<T>& sequence, Posterior<T>& posterior, bool reverse,
              MovesCache<S>& cache)
      : Base(shape, sequence, posterior, reverse, cache), rows_((2 * chunk_ + 1) * stride()) {
    // The gaps between rows pass through the exponential.
    std::fill_n(leaving(-1), stride() > shape.blocks() ? rows_.size() : stride(), V{});
    lanes(leaving(-1))[0] = 1;
  }

  [[nodiscard]] bool gave_up() const {
    using Limits = std::numeric_limits<T>;
    const T floor = static_cast<T>(shape_.states) * std::sqrt(Limits::min() / Limits::epsilon());
    return !all(lowest_ > floor) || !this->sound() || !(total(leaving(-1))[0] > 0);
  }

  [[nodiscard]] double log_z() const {
    const double rest = std::log(double{total(leaving(-1))[0]});
    return this->log_scale_ - static_cast<double>(raised_) * kLog2 + rest;
  }

  void begin_chunk() {
    this->read_scores(leaving(0), stride());
    T* scores = lanes(leaving(0));
    in_widest_vectors<V>(count_ * stride() * S::kWidth, [scores](auto like, Index at) {
      pgmjax::store(scores + at, exp_of(load<decltype(like)>(scores + at)));
    });
  }

  void end_chunk() { std::copy_n(leaving(count_ - 1), stride(), leaving(-1)); }

  // Takes `count` sweeps through places `from` to `to` of their chunks.
  static void advance(ScaledSweep* const* sweeps, Index count, Index from, Index to) {
    if constexpr (S::kBlocks == 0) {
      advance_in_memory(sweeps, count, from, to);
    } else {
      Index r = 0;
      for (; r + 2 <= count; r += 2) advance_in_registers<2>(sweeps + r, from, to);
      if (r < count) advance_in_registers<1>(sweeps + r, from, to);
    }
  }

  void store() { write_messages<false>(); }
  void filter() { write_messages<true>(); }

  // Writes the marginals, and puts in place of each arriving message the factor that turns the
  // message before it, times the matrix, into the pair marginals.
  void combine() {
    const S shape = shape_;
    const Index count = count_;
    const Index next = reverse_ ? -shape.states : shape.states;
    const Index stride = this->stride();
    T* out = posterior_->marginals + this->step(0) * shape.states;
    V* row = arriving(0);
    // Reading a short row would wait for the write beside it, so those writes come afterwards.
    std::array<V, S::kBlocks == 1 ? Base::kLongestChunk : 1> held;
    for (Index s = 0; s < count; ++s, row += stride) {
      T* own = out + s * next;
      V sum = row[0] * shape.read(own, 0, 0);
      for (Index b = 1; b < shape.blocks(); ++b) sum += row[b] * shape.read(own, b, 0);
      const V share = T{1} / sum_across(sum);
      for (Index b = shape.blocks() - 1; b >= 0; --b) {
        const V gain = shape.read(own, b, 0) * share;
        if constexpr (S::kBlocks == 1) {
          held[s] = row[b] * gain;
        } else {
          shape.write(own, b, row[b] * gain);
        }
        row[b] = gain;
      }
    }
    for (Index s = 0; S::kBlocks == 1 && s < count; ++s) shape.write(out + s * next, 0, held[s]);
    for (Index s = 0; s < (sequence_->starts != nullptr ? count : 1); ++s) {
      if (fresh_[s] || !this->reports(s)) std::fill_n(arriving(s), stride, V{});
    }
    if (posterior_->pairs) return write_pairs();
    if (!counting_) counts_ = Totals<V>(shape.blocks() * shape.blocks() * S::kWidth);
    counting_ = true;
    const V* before = reverse_ ? arriving(0) : leaving(-1);
    const V* after = reverse_ ? leaving(-1) : arriving(0);
    add_outer_products(shape, before, after, count, stride, counts_.open(1));
  }

  static void write_counts(ScaledSweep& forward, ScaledSweep& backward) {
    const S shape = forward.shape_;
    const V* later = forward.counts_.close();
    const V* earlier = backward.counts_.close();
    const V* matrix = forward.moves_->values(0);
    const Index panel = forward.moves_->panel();
    T* out = forward.posterior_->moves;
    for (Index i = 0; i < shape.states; ++i) {
      for (Index b = 0; b < shape.blocks(); ++b) {
        const Index at = i * shape.blocks() + b;
        shape.write(out + i * shape.states, b, (later[at] + earlier[at]) * matrix[b * panel + i]);
      }
    }
  }

 private:
  // Long rows would otherwise start on the same set of the cache.
  [[nodiscard]] PGMJAX_INLINE Index stride() const {
    return shape_.blocks() + (shape_.blocks() >= 16 ? 2 : 0);
  }
  // Until the sweep reaches it, a leaving message's place holds the step's emission.
  [[nodiscard]] PGMJAX_INLINE V* leaving(Index s) const { return &rows_[(s + 1) * stride()]; }
  [[nodiscard]] PGMJAX_INLINE V* arriving(Index s) const { return leaving(chunk_ + s); }

  [[nodiscard]] PGMJAX_INLINE V total(const V* row) const {
    V sum = row[0];
    for (Index b = 1; b < shape_.blocks(); ++b) sum += row[b];
    return sum_across(sum);
  }

  // A message is rescaled after its product, so that the next step need not wait for its peak.
  template <int Rows>
  static void advance_in_registers(ScaledSweep* const* sweeps, Index from, Index to) {
    constexpr Index kBlocks = S::kBlocks;
    constexpr Index kPanel = kBlocks * S::kWidth;
    const Index slot_size = sweeps[0]->sequence_->varying ? kBlocks * kPanel : 0;
    V message[Rows][kBlocks];
    V scale[Rows];
    V lowest[Rows];
    Bits<V> raised[Rows] = {};
    V* leaving[Rows];
    V* arriving[Rows];
    const V* matrices[Rows];
    PGMJAX_UNROLL
    for (int r = 0; r < Rows; ++r) {
      std::copy_n(sweeps[r]->leaving(from - 1), kBlocks, message[r]);
      scale[r] = splat<V>(1);
      lowest[r] = sweeps[r]->lowest_;
      leaving[r] = sweeps[r]->leaving(0);
      arriving[r] = sweeps[r]->arriving(0);
      matrices[r] = sweeps[r]->moves_->values(0);
    }
    for (Index s = from; s < to; ++s) {
      PGMJAX_UNROLL
      for (int r = 0; r < Rows; ++r) {
        V sent[kBlocks];
        if (__builtin_expect(sweeps[r]->fresh_[s], 0)) {
          const V sum = kBlocks == 1 ? message[r][0] : message[r][0] + message[r][kBlocks - 1];
          std::fill_n(sent, kBlocks, sum_across(sum));
        } else {
          PGMJAX_UNROLL
          for (Index b = 0; b < kBlocks; ++b) {
            const V* panel = matrices[r] + s * slot_size + b * kPanel;
            sent[b] = small_product<SumProduct, kPanel>(message[r], panel);
          }
        }
        PGMJAX_UNROLL
        for (Index b = 0; b < kBlocks; ++b) {
          const V arrived = sent[b] * scale[r];
          arriving[r][s * kBlocks + b] = arrived;
          lowest[r] = smaller(arrived, lowest[r]);
          message[r][b] = arrived * leaving[r][s * kBlocks + b];
        }
        scale[r] = rescaling(max_across(larger(message[r][0], message[r][kBlocks - 1])));
        raised[r] += bit_cast<Bits<V>>(scale[r]) >> Format<T>::kFractionBits;
        PGMJAX_UNROLL
        for (Index b = 0; b < kBlocks; ++b) leaving[r][s * kBlocks + b] = message[r][b] * scale[r];
      }
    }
    for (int r = 0; r < Rows; ++r) {
      sweeps[r]->lowest_ = lowest[r];
      sweeps[r]->raised_ += static_cast<Index>(raised[r][0]) - (to - from) * Format<T>::kBias;
    }
  }

  static void advance_in_memory(ScaledSweep* const* sweeps, Index count, Index from, Index to) {
    const S shape = sweeps[0]->shape_;
    const Index panel = sweeps[0]->moves_->panel();
    for (Index s = from; s < to; ++s) {
      std::array<Product<V>, kLargestGroup> products;
      Index linked = 0;
      for (Index r = 0; r < count; ++r) {
        const ScaledSweep& own = *sweeps[r];
        if (own.fresh_[s]) {
          std::fill_n(own.arriving(s), shape.blocks(), own.total(own.leaving(s - 1)));
        } else {
          products[linked++] = {own.leaving(s - 1), own.moves_->values(own.slot(s)),
                                own.arriving(s)};
        }
      }
      if (linked > 0) {
        multiply<SumProduct>(products.data(), linked, shape.states, shape.blocks(), panel);
      }
      for (Index r = 0; r < count; ++r) sweeps[r]->take_emission(s);
    }
  }

  PGMJAX_INLINE void take_emission(Index s) {
    const Index blocks = shape_.blocks();
    const V* arrived = arriving(s);
    V* message = leaving(s);
    V lowest = lowest_;
    V peak{};
    for (Index b = 0; b < blocks; ++b) {
      lowest = smaller(arrived[b], lowest);
      peak = larger(message[b] *= arrived[b], peak);
    }
    const V scale = rescaling(max_across(peak));
    for (Index b = 0; b < blocks; ++b) message[b] *= scale;
    lowest_ = lowest;
    const auto biased = bit_cast<Bits<V>>(scale)[0] >> Format<T>::kFractionBits;
    raised_ += static_cast<Index>(biased) - Format<T>::kBias;
  }

  template <bool Normalised>
  void write_messages() {
    const S shape = shape_;
    const Index count = count_;
    const Index next = reverse_ ? -shape.states : shape.states;
    const Index stride = this->stride();
    T* out = posterior_->marginals + this->step(0) * shape.states;
    const V* row = leaving(0);
    for (Index s = 0; s < count; ++s, row += stride) {
      const V share = Normalised ? T{1} / total(row) : splat<V>(1);
      for (Index b = 0; b < shape.blocks(); ++b) shape.write(out + s * next, b, row[b] * share);
    }
  }

  void write_pairs() {
    const S shape = shape_;
    const Index entries = shape.states * shape.states;
    const Index panel = moves_->panel();
    if (pairs_.size() == 0) pairs_ = Buffer<V>(moves_->size());
    for (Index s = 0; s < count_; ++s) {
      if (!this->reports(s)) continue;
      T* out = posterior_->moves + this->move(s) * entries;
      if (fresh_[s]) {
        std::fill_n(out, entries, 0);
        continue;
      }
      const V* matrix = moves_->values(this->slot(s));
      const T* before = lanes(leaving(s - 1));
      for (Index b = 0; b < shape.blocks(); ++b) {
        const V gain = arriving(s)[b];
        for (Index i = 0; i < shape.states; ++i) {
          pairs_[b * panel + i] = matrix[b * panel + i] * gain * before[i];
        }
      }
      const T* pairs = lanes(pairs_.data());
      moves_->for_each([=](Index place, Index entry) { out[entry] = pairs[place]; });
    }
  }

  Buffer<V> rows_;
  Buffer<V> pairs_;
  Totals<V> counts_;
  bool counting_ = false;
  V lowest_ = splat<V>(1);
  // The power of two that the message has been multiplied by.
  Index raised_ = 0;
};

}  // namespace pgmjax::chain
