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
    return {broadcast<First % kLanes<V>>(row[First / kLanes<V>]) + panel[First],
            splat<Mask<V>>(First)};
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

// Steps along one sequence. A row holds each state's best score so far, less the best of all.
//
// With few states each step's choices are made at once, and the *trail* keeps them in a byte
// apiece. With many it keeps the rows, and the one choice that matters is made on the way back.
template <class S>
class alignas(64) Search {
 public:
  using T = typename S::T;
  using V = typename S::V;
  static constexpr bool kChooses = S::kBlocks > 0;
  static constexpr Index kStepsInALane = kChooses ? sizeof(T) : 1;

  static Buffer<V> trail_for(S shape, const Sequence<T>& sequence) {
    return Buffer<V>(ceil_div(sequence.length, kStepsInALane) * shape.blocks());
  }

  Search(S shape, const Sequence<T>& sequence, MovesCache<S>& cache, V* trail)
      : shape_(shape),
        sequence_(&sequence),
        moves_(cache.of(sequence, 1)),
        trail_(trail),
        row_(2 * shape.blocks(), V{}) {}

  [[nodiscard]] V* row() const { return row_.data(); }
  [[nodiscard]] Index length() const { return sequence_->length; }
  [[nodiscard]] bool sound() const { return all(sound_) && sound_moves_; }

  // Takes the first step, if there is one.
  void open() {
    if (length() == 0) return;
    centre(shape_, sequence_->emissions, row(), sound_);
    add_initial(shape_, sequence_->initial, row(), sound_);
    if (!kChooses) std::copy_n(row(), shape_.blocks(), trail_);
    if (!sequence_->varying && length() > 1) sound_moves_ = !std::isnan(moves_->peak(0));
  }

  // Takes each search through the steps `from` to `to`, or to its end. The longest come first.
  static void advance(Search* searches, Index count, Index from, Index to) {
    if constexpr (kChooses) {
      for (Index r = 0; r < count; ++r)
        searches[r].choose(from, std::min(to, searches[r].length()));
    } else {
      const S shape = searches[0].shape_;
      const Index panel = searches[0].moves_->panel();
      for (Index t = from; t < std::min(to, searches[0].length()); ++t) {
        while (searches[count - 1].length() <= t) --count;
        std::array<Product<V>, kLargestGroup> products;
        for (Index r = 0; r < count; ++r) {
          Search& own = searches[r];
          if (own.sequence_->varying) own.read_matrix(t);
          products[r] = {own.row(), own.moves_->values(0), own.row() + shape.blocks()};
        }
        multiply<MaxSum>(products.data(), count, shape.states, shape.blocks(), panel);
        for (Index r = 0; r < count; ++r) searches[r].take_emission(t);
      }
    }
  }

  // Writes the path that ends in the best state of the row, and its score.
  void trace_back(const Call& call, bool sound, MovesCache<S>& transposed) const {
    const Sequence<T> sequence = *sequence_;
    auto* path = call.output<std::int32_t>(1, sequence.example);
    const auto into = kChooses ? nullptr : transposed.of(sequence, 1);
    double moved = 0;
    double emitted = 0;
    Index state = best_state(shape_, [this](Index b) { return row_[b]; });
    for (Index t = sequence.length - 1; t >= 0; --t) {
      path[t] = static_cast<std::int32_t>(state);
      emitted += sequence.emissions[t * sequence.states + state];
      if (t == 0) {
        moved += sequence.initial[state];
        break;
      }
      const Index later = std::exchange(state, before(t, state, into.get()));
      moved += sequence.transition[sequence.link(t - 1) + state * sequence.states + later];
    }
    const T score = sound && sequence.length_in_range ? static_cast<T>(moved + emitted) : kNaN<T>;
    *call.output<T>(0, sequence.example) = score;
    std::fill(path + (std::isfinite(score) ? sequence.length : 0), path + sequence.steps, -1);
  }

 private:
  void read_matrix(Index t) {
    moves_->set(0, sequence_->transition + sequence_->link(t - 1));
    sound_moves_ &= !std::isnan(moves_->peak(0));
  }

  // `from` is 1, or the first step of a lane.
  void choose(Index from, Index to) {
    constexpr Index kBlocks = S::kBlocks;
    constexpr int kRow = S::kBlocks * S::kWidth;
    const S shape = shape_;
    const T* emissions = sequence_->emissions;
    const bool varying = sequence_->varying;
    const V* matrix = moves_->values(0);
    V* trail = trail_;
    V row[kBlocks];
    std::copy_n(row_.data(), kBlocks, row);
    Mask<V> choices[kBlocks] = {};
    Mask<V> sound = sound_;
    for (auto t = static_cast<std::size_t>(from); static_cast<Index>(t) < to; ++t) {
      if (__builtin_expect(varying, 0)) read_matrix(t);
      V next[kBlocks];
      centre(shape, emissions + t * shape.states, next, sound);
      const int shift = 8 * (t % kStepsInALane);
      PGMJAX_UNROLL
      for (Index b = 0; b < kBlocks; ++b) {
        const Choice<V> best = best_source<0, kRow>(row, matrix + b * kRow);
        next[b] += best.score;
        choices[b] = shift == 0 ? best.state : choices[b] | best.state << shift;
        trail[t / kStepsInALane * kBlocks + b] = bit_cast<V>(choices[b]);
      }
      const V top = larger(max_across(larger(next[0], next[kBlocks - 1])), splat<V>(kLowest<T>));
      PGMJAX_UNROLL
      for (Index b = 0; b < kBlocks; ++b) row[b] = next[b] - top;
    }
    std::copy_n(row, kBlocks, row_.data());
    sound_ = sound;
  }

  PGMJAX_INLINE void take_emission(Index t) {
    const S shape = shape_;
    V* row = row_.data();
    V* kept = trail_ + t * shape.blocks();
    Mask<V> sound = sound_;
    centre(shape, sequence_->emissions + t * shape.states, row, sound);
    sound_ = sound;
    V top = splat<V>(kLowest<T>);
    for (Index b = 0; b < shape.blocks(); ++b) top = larger(row[b] += row[shape.blocks() + b], top);
    top = max_across(top);
    for (Index b = 0; b < shape.blocks(); ++b) kept[b] = row[b] -= top;
  }

  // The best state at the step before `t`, on the way to `state`.
  PGMJAX_INLINE Index before(std::size_t t, Index state, Moves<S>* into) const {
    if constexpr (kChooses) {
      static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
      const auto* row =
          reinterpret_cast<const std::uint8_t*>(trail_ + t / kStepsInALane * S::kBlocks);
      return (row + t % kStepsInALane)[state * kStepsInALane];
    } else {
      if (sequence_->varying) into->set(0, sequence_->transition + sequence_->link(t - 1));
      const V* row = trail_ + (t - 1) * shape_.blocks();
      const V* column = into->values(0) + state;
      const Index panel = into->panel();
      return best_state(shape_, [=](Index b) { return row[b] + column[b * panel]; });
    }
  }

  S shape_;
  const Sequence<T>* sequence_;
  std::shared_ptr<Moves<S>> moves_;
  V* trail_;
  Buffer<V> row_;
  Mask<V> sound_ = ~Mask<V>{};
  bool sound_moves_ = true;
};

template <class S>
using Caches = std::array<MovesCache<S>, 2>;

template <class S, class T = typename S::T>
void search_together(const Call& call, S shape, const Sequence<T>* sequences, Index count,
                     Caches<S> caches) {
  std::array<Buffer<typename S::V>, kLargestGroup> trails;
  std::vector<Search<S>> group;
  group.reserve(count);
  for (Index r = 0; r < count; ++r) {
    trails[r] = Search<S>::trail_for(shape, sequences[r]);
    group.emplace_back(shape, sequences[r], caches[0], trails[r].data()).open();
  }
  Search<S>::advance(group.data(), count, 1, sequences[0].length);
  for (const Search<S>& own : group) own.trace_back(call, own.sound(), caches[1]);
}

constexpr Index kStepsBetweenMarks = 64;
constexpr Index kLeastMarksInAPiece = 8;

// Each thread takes a piece of the sequence, from a level row. The true search then runs on into
// each piece until its row is the very one that was marked there, which in a chain that mixes is
// soon. From there on nothing would differ, so the result is always that of a single search.
template <class S, class T = typename S::T>
void search_in_pieces(const Call& call, S shape, const Sequence<T>& sequence, Index pieces,
                      Caches<S> caches) {
  using V = typename S::V;
  const Index blocks = shape.blocks();
  const Index count = ceil_div(sequence.length, kStepsBetweenMarks);
  const Buffer<V> trail = Search<S>::trail_for(shape, sequence);
  const Buffer<V> marks(count * blocks);
  std::vector<Search<S>> searches;
  searches.reserve(pieces);
  for (Index p = 0; p < pieces; ++p)
    searches.emplace_back(shape, sequence, caches[0], trail.data());
  const auto reach = [](Search<S>& search, Index mark) {
    const Index from = std::max<Index>(mark * kStepsBetweenMarks, 1);
    Search<S>::advance(&search, 1, from, (mark + 1) * kStepsBetweenMarks);
  };

  Search<S>& whole = searches[0];
  whole.open();
  call.workers.run(pieces, cost_of<T>({sequence}), [&](Index p) {
    for (Index mark = count * p / pieces; mark < count * (p + 1) / pieces; ++mark) {
      reach(searches[p], mark);
      std::copy_n(searches[p].row(), blocks, &marks[mark * blocks]);
    }
  });
  for (Index p = 1; p < pieces; ++p) {
    for (Index mark = count * p / pieces; mark < count * (p + 1) / pieces; ++mark) {
      reach(whole, mark);
      const T* row = lanes(whole.row());
      if (std::equal(row, row + shape.states, lanes(&marks[mark * blocks]))) {
        std::copy_n(searches[p].row(), blocks, whole.row());
        break;
      }
    }
  }
  const auto sound = [](const Search<S>& own) { return own.sound(); };
  whole.trace_back(call, std::all_of(searches.begin(), searches.end(), sound), caches[1]);
}

template <class S>
void search(const Call& call, S shape) {
  const auto sequences = sequences_of<typename S::T>(call);
  const auto count = static_cast<Index>(sequences.size());
  const Index threads = call.workers.threads();
  Caches<S> caches = {MovesCache<S>(shape, Form::kLogs, false),
                      MovesCache<S>(shape, Form::kLogs, true)};
  call.workers.run(Search<S>::kChooses ? 1 : 2, 20.0 * shape.states * shape.states,
                   [&](Index reverse) { caches[reverse].of(sequences[0], 1); });
  const Index room = sequences[0].length / (kStepsBetweenMarks * kLeastMarksInAPiece);
  if (count == 1 && std::min(threads, room) > 1) {
    return search_in_pieces(call, shape, sequences[0], std::min(threads, room), caches);
  }
  const Index size = group_size(shape.states, count / threads);
  call.workers.run(ceil_div(count, size), cost_of(sequences), [&](Index g) {
    search_together(call, shape, &sequences[g * size], std::min(size, count - g * size), caches);
  });
}

}  // namespace
}  // namespace chain

void chain_viterbi(const Call& call) {
  chain::with_shape(call.float64, chain::states_of(call),
                    [&](auto shape) { chain::search(call, shape); });
}

}  // namespace pgmjax
