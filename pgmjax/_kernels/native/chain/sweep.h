// What the two arithmetics share: a walk along one sequence, a chunk of steps at a time.
//
// A message *arrives* at a step, takes in its emission, and *leaves*. The two directions are alike
// but for the transposed matrix. Each walks half the sequence and leaves its messages in the
// output; then each walks the other half, where arriving times stored is the marginal. So one
// sequence keeps two threads busy, and needs no array of its own length.
#pragma once

#include <array>
#include <cmath>

#include "moves.h"

namespace pgmjax::chain {

// One sequence's results, and what else its two sweeps share.
template <class T>
struct Posterior {
  T* marginals = nullptr;
  // The counts, or with `pairs` a matrix for each move.
  T* moves = nullptr;
  bool pairs = false;
  // With these, the results are derivatives in their direction.
  const T* transition_tangent = nullptr;
  const T* emission_tangents = nullptr;
  // What a stored message holds beyond the one number for each state that fits in `marginals`.
  Buffer<T> stored;
};

template <class S>
class Sweep {
 public:
  using Shape = S;
  using T = typename S::T;
  using V = typename S::V;
  static constexpr Index kLongestChunk = 128;

  Sweep(S shape, const Sequence<T>& sequence, Posterior<T>& posterior, bool reverse,
        MovesCache<S>& cache)
      : shape_(shape),
        sequence_(&sequence),
        posterior_(&posterior),
        reverse_(reverse),
        chunk_(chunk_for(shape, sequence)),
        moves_(cache.of(sequence, chunk_, posterior.transition_tangent)) {}

  [[nodiscard]] bool sound() const { return all(sound_) && !std::isnan(log_scale_); }
  [[nodiscard]] Index count() const { return count_; }

  // Moves on to the next chunk, if any is left of the first `until` steps.
  bool next_chunk(Index until) {
    done_ += count_;
    // The first chunks are short, so that a sweep that must give up wastes little.
    count_ = std::min({chunk_, until - done_, 8 + 3 * done_});
    return count_ > 0;
  }

  // The steps that this direction walks before it meets the other.
  [[nodiscard]] Index half() const {
    return reverse_ ? sequence_->length - sequence_->length / 2 : sequence_->length / 2;
  }

 protected:
  [[nodiscard]] PGMJAX_INLINE Index step(Index s) const {
    return reverse_ ? sequence_->length - 1 - done_ - s : done_ + s;
  }

  // The earlier step of the move into place `s` of the chunk.
  [[nodiscard]] PGMJAX_INLINE Index move(Index s) const { return reverse_ ? step(s) : step(s) - 1; }
  [[nodiscard]] PGMJAX_INLINE Index slot(Index s) const { return sequence_->varying ? s : 0; }

  // Both directions cross the middle move, which only the forward one reports.
  [[nodiscard]] PGMJAX_INLINE bool reports(Index s) const {
    return done_ + s > (reverse_ ? half() : 0);
  }

  // Centres the chunk's scores in `rows`. The initial scores count as
  // part of an opening step's emission, and the message that arrives there is level.
  void read_scores(V* rows, Index stride) {
    const S shape = shape_;
    const Sequence<T> sequence = *sequence_;
    const Index count = count_;
    const Index direction = reverse_ ? -1 : 1;
    Mask<V> sound = sound_;
    double peaks = 0;
    for (Index s = 0, t = step(0); s < count; ++s, t += direction) {
      V* row = rows + s * stride;
      peaks += centre(shape, sequence.emissions + t * shape.states, row, sound);
      if (sequence.opens(t)) {
        Mask<V> first = sound;
        peaks += add_initial(shape, sequence.initial, row, first);
        sound = first;
      }
    }
    sound_ = sound;
    log_scale_ += peaks + read_moves();
  }

  S shape_;
  const Sequence<T>* sequence_;
  Posterior<T>* posterior_;
  bool reverse_;
  Index chunk_;
  std::shared_ptr<Moves<S>> moves_;
  Index done_ = 0;
  Index count_ = 0;
  // Whether no move leads to each step of the chunk.
  std::array<bool, kLongestChunk> fresh_{};
  // The logarithm of all that has been taken off the message.
  double log_scale_ = 0;
  Mask<V> sound_ = ~Mask<V>{};

 private:
  // Short rows stay in the nearest cache. Long ones need many steps to pay for a pass over counts.
  static Index chunk_for(S shape, const Sequence<T>& sequence) {
    const Index row = shape.blocks() * Index{sizeof(V)};
    const Index steps = sequence.varying ? 8192 / (row * shape.sources())
                                         : std::max({2048 / row, shape.states / 2, Index{32}});
    return std::clamp<Index>(std::min(steps, sequence.length), 1, kLongestChunk);
  }

  double read_moves() {
    const Sequence<T>& sequence = *sequence_;
    fresh_.fill(false);
    fresh_[0] = done_ == 0;
    if (sequence.starts == nullptr && !sequence.varying) {
      const Index moves = count_ - (done_ == 0 ? 1 : 0);
      return moves > 0 ? static_cast<double>(moves) * moves_->peak(0) : 0;
    }
    double peaks = 0;
    for (Index s = 0; s < count_; ++s) {
      fresh_[s] = done_ + s == 0 || sequence.opens(move(s) + 1);
      if (fresh_[s]) continue;
      if (sequence.varying) {
        const Index at = sequence.link(move(s));
        const T* tangent = posterior_->transition_tangent;
        moves_->set(s, sequence.transition + at, tangent != nullptr ? tangent + at : nullptr);
      }
      peaks += moves_->peak(slot(s));
    }
    return peaks;
  }
};

}  // namespace pgmjax::chain
