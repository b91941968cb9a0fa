// The best path. Among equals it has the lowest last state, and so on backwards.
#include <array>
#include <cmath>

#include "moves.h"
#include "product.h"
#include "shape.h"

namespace pgmjax {
namespace chain {
namespace {

template <class V>
struct Choice {
  V score;
  Mask<V> state;
};

template <class V>
PGMJAX_INLINE Choice<V> better(Choice<V> first, Choice<V> second) {
  return {larger(second.score, first.score),
          second.score > first.score ? second.state : first.state};
}

// For a block of targets, the best of `Count` sources from `First` on.
template <int First, int Count, class V>
PGMJAX_INLINE Choice<V> best_source(const V* row, const V* panel) {
  if constexpr (Count == 1) {
    return {broadcast<First % kLanes<V>>(row[First / kLanes<V>]) + panel[First], splat<Mask<V>>(First)};
  } else {
    return better(best_source<First, Count / 2>(row, panel),
                  best_source<First + Count / 2, Count / 2>(row, panel));
  }
}

// The first state of the highest score, given a block at a time.
template <class S, class Scores, class V = typename S::V>
PGMJAX_INLINE std::int32_t best_state(S shape, const Scores& scores) {
  Mask<V> states = lane_numbers<V>(std::make_index_sequence<S::kWidth>{});
  Choice<V> best = {scores(0), states};
  for (Index b = 1; b < shape.blocks(); ++b) best = better(best, {scores(b), states += S::kWidth});
  const auto last = splat<Mask<V>>(static_cast<int>(shape.states - 1));
  const auto tied = best.score == max_across(best.score) ? smaller(best.state, last) : last;
  return static_cast<std::int32_t>(min_across(tied)[0]);
}

template <class S>
class Search {
 public:
  using T = typename S::T;
  using V = typename S::V;

  Search(const Call& call, S shape, const Sequence<T>& sequence, MovesCache<S>& cache)
      : shape_(shape),
        sequence_(sequence),
        moves_(cache.of(sequence, 1)),
        score_(call.output<T>(0, sequence.example)),
        path_(call.output<std::int32_t>(1, sequence.example)) {}

  // With few states, each step's choices are made at once and kept in a byte apiece.
  void with_pointers() {
    constexpr Index kBlocks = S::kBlocks;
    constexpr int kRow = S::kBlocks * S::kWidth;
    using Pointers = Vector<std::int8_t, S::kWidth>;
    const S shape = shape_;
    const Sequence<T> sequence = sequence_;
    if (sequence.length == 0) return finish();
    const Buffer<Pointers> pointers(sequence.length * kBlocks);
    V opening[kBlocks];
    open(opening);
    V row[kBlocks] = {opening[0]};
    row[kBlocks - 1] = opening[kBlocks - 1];
    Mask<V> sound = sound_;
    const V* matrix = moves_->values(0);
    for (Index t = 1; t < sequence.length; ++t) {
      if (sequence.varying) read_matrix(t);
      V emission[kBlocks];
      centre(shape, sequence.emissions + t * shape.states, emission, sound);
      const V top = max_across(larger(larger(row[0], row[kBlocks - 1]), splat<V>(kLowest<T>)));
      Choice<V> best[kBlocks];
      PGMJAX_UNROLL
      for (Index b = 0; b < kBlocks; ++b) best[b] = best_source<0, kRow>(row, matrix + b * kRow);
      PGMJAX_UNROLL
      for (Index b = 0; b < kBlocks; ++b) {
        row[b] = (best[b].score - top) + emission[b];
        pointers[t * kBlocks + b] = __builtin_convertvector(best[b].state, Pointers);
      }
    }
    sound_ = sound;
    const V ending[2] = {row[0], row[kBlocks - 1]};
    Index state = best_state(shape, [&](Index b) { return ending[b]; });
    const auto* before = reinterpret_cast<const std::uint8_t*>(pointers.data());
    for (Index t = sequence.length - 1; t > 0; --t) {
      path_[t] = static_cast<std::int32_t>(state);
      state = before[t * kRow + state];
    }
    path_[0] = static_cast<std::int32_t>(state);
    finish();
  }

  // With many, only the scores are kept, and the one choice that matters is made on the way back.
  static void with_scores(std::vector<Search>& group, MovesCache<S>& transposed) {
    const S shape = group[0].shape_;
    const Index blocks = shape.blocks();
    const Buffer<V> arriving(static_cast<Index>(group.size()) * blocks);
    for (Search& own : group) {
      own.rows_ = Buffer<V>(own.sequence_.length * blocks);
      if (own.sequence_.length > 0) own.open(own.rows_.data());
    }
    for (Index t = 1; t < group[0].sequence_.length; ++t) {
      std::array<Product<V>, kLargestGroup> products;
      Index count = 0;
      for (Search& own : group) {
        if (t >= own.sequence_.length) break;
        if (own.sequence_.varying) own.read_matrix(t);
        products[count] = {&own.rows_[(t - 1) * blocks], own.moves_->values(0),
                           &arriving[count * blocks]};
        ++count;
      }
      multiply<MaxSum>(products.data(), count, shape.states, blocks, group[0].moves_->panel());
      for (Index r = 0; r < count; ++r) group[r].take_emission(t, products[r].result);
    }
    for (Search& own : group) own.trace_back(*transposed.of(own.sequence_, 1));
  }

 private:
  void open(V* row) {
    centre(shape_, sequence_.emissions, row, sound_);
    add_initial(shape_, sequence_.initial, row, sound_);
    if (!sequence_.varying && sequence_.length > 1) check_matrix();
  }

  void read_matrix(Index t) {
    moves_->set(0, sequence_.transition + sequence_.link(t - 1));
    check_matrix();
  }

  void check_matrix() { sound_moves_ &= !std::isnan(moves_->peak(0)); }

  PGMJAX_INLINE void take_emission(Index t, const V* arriving) {
    const S shape = shape_;
    V* row = &rows_[t * shape.blocks()];
    Mask<V> sound = sound_;
    centre(shape, sequence_.emissions + t * shape.states, row, sound);
    sound_ = sound;
    V top = splat<V>(kLowest<T>);
    for (Index b = 0; b < shape.blocks(); ++b) top = larger(row[b] += arriving[b], top);
    top = max_across(top);
    for (Index b = 0; b < shape.blocks(); ++b) row[b] -= top;
  }

  void trace_back(Moves<S>& into) {
    for (Index t = sequence_.length - 1; t >= 0; --t) {
      const V* row = &rows_[t * shape_.blocks()];
      if (t == sequence_.length - 1) {
        path_[t] = best_state(shape_, [row](Index b) { return row[b]; });
        continue;
      }
      if (sequence_.varying) into.set(0, sequence_.transition + sequence_.link(t));
      const V* column = into.values(0) + path_[t + 1];
      const Index panel = into.panel();
      path_[t] = best_state(shape_, [=](Index b) { return row[b] + column[b * panel]; });
    }
    finish();
  }

  void finish() {
    const Sequence<T> sequence = sequence_;
    const bool sound = all(sound_) && sound_moves_ && sequence.length_in_range;
    double moved = sequence.length > 0 && sound ? sequence.initial[path_[0]] : 0;
    double emitted = 0;
    for (Index t = 0; sound && t < sequence.length; ++t) {
      emitted += sequence.emissions[t * sequence.states + path_[t]];
      if (t == 0) continue;
      moved += sequence.transition[sequence.link(t - 1) + path_[t - 1] * sequence.states + path_[t]];
    }
    *score_ = sound ? static_cast<T>(moved + emitted) : kNaN<T>;
    std::fill(path_ + (std::isfinite(*score_) ? sequence.length : 0), path_ + sequence.steps, -1);
  }

  S shape_;
  Sequence<T> sequence_;
  std::shared_ptr<Moves<S>> moves_;
  T* score_;
  std::int32_t* path_;
  Buffer<V> rows_;
  Mask<V> sound_ = ~Mask<V>{};
  bool sound_moves_ = true;
};

template <class S>
void search(const Call& call, S shape) {
  const auto sequences = sequences_of<typename S::T>(call);
  const auto count = static_cast<Index>(sequences.size());
  const Index size = group_size(shape.states, count / call.workers.threads());
  std::array<MovesCache<S>, 2> shared = {MovesCache<S>(shape, Form::kLogs, false),
                                         MovesCache<S>(shape, Form::kLogs, true)};
  call.workers.run(S::kBlocks == 0 ? 2 : 1, 20.0 * shape.states * shape.states,
                   [&](Index reverse) { shared[reverse].of(sequences[0], 1); });
  call.workers.run(ceil_div(count, size), cost_of(sequences), [&](Index g) {
    auto caches = shared;
    std::vector<Search<S>> group;
    group.reserve(size);
    for (Index i = g * size; i < std::min(count, (g + 1) * size); ++i) {
      group.emplace_back(call, shape, sequences[i], caches[0]);
    }
    if constexpr (S::kBlocks == 0) {
      Search<S>::with_scores(group, caches[1]);
    } else {
      for (Search<S>& own : group) own.with_pointers();
    }
  });
}

}  // namespace
}  // namespace chain

void chain_viterbi(const Call& call) {
  chain::with_shape(call.float64, chain::states_of(call),
                    [&](auto shape) { chain::search(call, shape); });
}

}  // namespace pgmjax
