// Transition matrices, laid out for products in one direction of time.
#pragma once

#include <memory>
#include <vector>

#include "../buffer.h"
#include "../exponential.h"
#include "sequence.h"

namespace pgmjax::chain {

enum class Form : std::uint8_t { kLogs, kWeights, kSplit, kSplitWithTangents };

struct Span {
  Index first;
  Index last;
};

// One matrix, or a slot for each step of a chunk. A matrix is a *panel* for each block of target
// states, with a vector for each *term* of their sums. A term is a source state, or in a banded
// matrix a diagonal, which skips the zeros. All scores are less the matrix's peak.
template <class S>
class Moves {
 public:
  using T = typename S::T;
  using V = typename S::V;

  Moves(S shape, Form form, bool reverse, Index slots, const T* fixed = nullptr)
      : shape_(shape), form_(form), reverse_(reverse), peaks_(slots) {
    if (fixed != nullptr && form >= Form::kSplit) find_diagonals(fixed);
    terms_ = banded() ? static_cast<Index>(diagonals_.size()) : shape.sources();
    // Long panels would otherwise start on the same set of the cache.
    panel_ = terms_ + (S::kBlocks == 0 ? 2 : 0);
    values_ = Buffer<V>(slots * size());
    if (form >= Form::kSplit) exponents_ = Buffer<V>(slots * size());
    if (form >= Form::kSplit) spans_.resize(shape.blocks(), {0, terms_});
    if (form == Form::kSplitWithTangents) tangents_ = Buffer<V>(slots * size());
  }

  [[nodiscard]] bool banded() const { return !diagonals_.empty(); }
  // For each term, the source less the target.
  [[nodiscard]] const Index* diagonals() const { return diagonals_.data(); }
  [[nodiscard]] Index terms() const { return terms_; }
  [[nodiscard]] Index panel() const { return panel_; }
  [[nodiscard]] Index size() const { return shape_.blocks() * panel_; }
  [[nodiscard]] const V* values(Index slot) const { return values_.data() + slot * size(); }
  [[nodiscard]] const V* exponents(Index slot) const { return exponents_.data() + slot * size(); }
  [[nodiscard]] const V* tangents(Index slot) const { return tangents_.data() + slot * size(); }
  // The terms of a block outside which all are zero.
  [[nodiscard]] Span span(Index block) const { return spans_[block]; }
  // A split matrix as plain weights, if it is fixed and large enough for them to save work.
  [[nodiscard]] const V* weights() const { return weights_.data(); }
  // NaN if the matrix holds NaN or +inf.
  [[nodiscard]] T peak(Index slot) const { return peaks_[slot]; }

  void set(Index slot, const T* matrix, const T* tangent = nullptr) {
    V* values = values_.data() + slot * size();
    pack(matrix, -kInfinity<T>, values);
    if (form_ == Form::kSplitWithTangents) pack(tangent, 0, tangents_.data() + slot * size());
    Mask<V> sound = ~Mask<V>{};
    V peak = splat<V>(kLowest<T>);
    for (Index i = 0; i < size(); ++i) {
      sound &= values[i] < kInfinity<T>;
      peak = larger(values[i], peak);
    }
    peak = max_across(peak);
    peaks_[slot] = all(sound) ? peak[0] : kNaN<T>;
    for (Index i = 0; i < size(); ++i) {
      values[i] -= peak;
      if (form_ == Form::kWeights) {
        values[i] = exp_of(values[i]);
      } else if (form_ != Form::kLogs) {
        const Split<V> weight = split_exp_of(values[i]);
        values[i] = weight.mantissa;
        exponents_[slot * size() + i] = weight.exponent;
      }
    }
    if (form_ == Form::kWeights) pad_with_ones(values);
  }

  // Worth doing for a matrix that serves many steps.
  void study() {
    if (form_ < Form::kSplit || banded() || S::kBlocks == 1) return;
    for (Index b = 0; b < shape_.blocks(); ++b) {
      const auto zero = [&](Index term) {
        return all(exponents_[b * panel_ + term] == -kInfinity<T>);
      };
      Span& span = spans_[b];
      while (span.first < span.last && zero(span.last - 1)) --span.last;
      while (span.first < span.last && zero(span.first)) ++span.first;
    }
    if (form_ != Form::kSplit) return;
    weights_ = Buffer<V>(size());
    for (Index i = 0; i < size(); ++i) weights_[i] = values_[i] * power_of_two(exponents_[i]);
    pad_with_ones(weights_.data());
  }

  // Calls `visit(place in the layout, place in the user's matrix)` for each entry.
  template <class Visit>
  PGMJAX_INLINE void for_each(const Visit& visit) const {
    const Index states = shape_.states;
    const Index by_source = reverse_ ? 1 : states;
    const Index by_target = reverse_ ? states : 1;
    for (Index target = 0; target < states; ++target) {
      const Index place = target / S::kWidth * panel_ * S::kWidth + target % S::kWidth;
      if (!banded()) {
        for (Index source = 0; source < states; ++source) {
          visit(place + source * S::kWidth, source * by_source + target * by_target);
        }
        continue;
      }
      for (Index term = 0; term < terms_; ++term) {
        const Index source = target + diagonals_[term];
        if (source < 0 || source >= states) continue;
        visit(place + term * S::kWidth, source * by_source + target * by_target);
      }
    }
  }

 private:
  void find_diagonals(const T* matrix) {
    const Index states = shape_.states;
    std::vector<bool> used(2 * states);
    for (Index i = 0; i < states; ++i) {
      for (Index j = 0; j < states; ++j) {
        if (matrix[i * states + j] != -kInfinity<T>) used[states + i - j] = true;
      }
    }
    // A term that is a source costs less, since most sources prove negligible.
    if (3 * std::count(used.begin(), used.end(), true) > states + 5) return;
    for (Index d = 1 - states; d < states; ++d) {
      if (used[states + d]) diagonals_.push_back(reverse_ ? -d : d);
    }
  }

  void pack(const T* matrix, T fill, V* packed) const {
    std::fill_n(packed, size(), splat<V>(fill));
    if (!reverse_ && !banded()) {
      for (Index source = 0; source < shape_.states; ++source) {
        for (Index b = 0; b < shape_.blocks(); ++b) {
          packed[b * panel_ + source] = shape_.read(matrix + source * shape_.states, b, fill);
        }
      }
      return;
    }
    T* entries = lanes(packed);
    for_each([=](Index place, Index entry) { entries[place] = matrix[entry]; });
  }

  // Targets past the last state then never look like an underflow.
  void pad_with_ones(V* values) const {
    const Index last = shape_.blocks() - 1;
    const auto real = first_lanes<V>(static_cast<int>(shape_.states - last * S::kWidth));
    V* panel = values + last * panel_;
    for (Index term = 0; term < terms_; ++term) panel[term] = real ? panel[term] : splat<V>(1);
  }

  S shape_;
  Form form_;
  bool reverse_;
  std::vector<Index> diagonals_;
  Index terms_;
  Index panel_;
  Buffer<T> peaks_;
  Buffer<V> values_;
  Buffer<V> exponents_;
  Buffer<V> tangents_;
  Buffer<V> weights_;
  std::vector<Span> spans_;
};

// Lays a fixed matrix out once for all the sequences in a row that share it.
template <class S>
class MovesCache {
 public:
  using T = typename S::T;

  MovesCache(S shape, Form form, bool reverse) : shape_(shape), form_(form), reverse_(reverse) {}

  // For a transition that varies, `slots` empty ones of the sequence's own.
  std::shared_ptr<Moves<S>> of(const Sequence<T>& sequence, Index slots,
                               const T* tangent = nullptr) {
    if (sequence.varying) return std::make_shared<Moves<S>>(shape_, form_, reverse_, slots);
    if (!last_ || sequence.transition != matrix_ || tangent != tangent_) {
      matrix_ = sequence.transition;
      tangent_ = tangent;
      last_ = std::make_shared<Moves<S>>(shape_, form_, reverse_, 1, matrix_);
      last_->set(0, matrix_, tangent_);
      last_->study();
    }
    return last_;
  }

 private:
  S shape_;
  Form form_;
  bool reverse_;
  const T* matrix_ = nullptr;
  const T* tangent_ = nullptr;
  std::shared_ptr<Moves<S>> last_;
};

}  // namespace pgmjax::chain
