// Whole passes over a call's sequences in one arithmetic, shared between threads.
#pragma once

#include <memory>

#include "sweep.h"

namespace pgmjax::chain {

enum class Goal : std::uint8_t { kLogZ, kFiltering, kSmoothing, kCurvature };

// The sequences that step together, with a sweep of each in each direction that the goal needs.
template <class Arithmetic>
class Group {
 public:
  using S = typename Arithmetic::Shape;
  using T = typename S::T;
  using Caches = std::array<MovesCache<S>, 2>;

  Group(const Call& call, Goal goal, S shape, const Sequence<T>* sequences, Index count,
        Caches caches)
      : call_(call), goal_(goal), sequences_(sequences), count_(count) {
    for (int reverse = 0; reverse < directions(goal); ++reverse) sweeps_[reverse].reserve(count);
    for (Index r = 0; r < count; ++r) {
      posteriors_[r] = posterior_of(call, goal, sequences[r]);
      if (directions(goal) == 2 && Arithmetic::kStored > 0) {
        posteriors_[r].stored = Buffer<T>(Arithmetic::kStored * sequences[r].length * shape.states);
      }
      for (int reverse = 0; reverse < directions(goal); ++reverse) {
        sweeps_[reverse].emplace_back(shape, sequences[r], posteriors_[r], reverse,
                                      caches[reverse]);
      }
    }
  }

  static int directions(Goal goal) { return goal >= Goal::kSmoothing ? 2 : 1; }

  static Posterior<T> posterior_of(const Call& call, Goal goal, const Sequence<T>& sequence) {
    Posterior<T> found;
    const int first = goal == Goal::kCurvature ? 0 : 1;
    if (goal >= Goal::kFiltering) found.marginals = call.output<T>(first, sequence.example);
    if (goal >= Goal::kSmoothing) found.moves = call.output<T>(first + 1, sequence.example);
    found.pairs = sequence.varying || call.flag("pairs");
    if (goal == Goal::kCurvature) {
      found.emission_tangents = call.input<T>(5, sequence.example);
      found.transition_tangent = call.input<T>(6, sequence.example);
    }
    return found;
  }

  // The first half of one direction, or all of it if there is no other.
  void begin(int reverse) {
    if (goal_ == Goal::kLogZ) return walk(reverse, false, nullptr);
    if (goal_ == Goal::kFiltering) return walk(reverse, false, &Arithmetic::filter);
    walk(reverse, true, &Arithmetic::store);
  }

  void meet() {
    for (Index r = 0; r < count_; ++r) dropped_[r] = gave_up(r);
  }

  void end(int reverse) { walk(reverse, false, &Arithmetic::combine); }

  // Completes the results, and marks the sequences for which this arithmetic was not exact.
  void finish(std::uint8_t* inexact) {
    for (Index r = 0; r < count_; ++r) {
      inexact[r] = gave_up(r) ? 1 : 0;
      if (inexact[r] == 0) complete(r);
    }
  }

 private:
  [[nodiscard]] bool gave_up(Index r) const {
    return sweeps_[0][r].gave_up() || (!sweeps_[1].empty() && sweeps_[1][r].gave_up());
  }

  void walk(int reverse, bool half, void (Arithmetic::*report)()) {
    while (true) {
      std::array<Arithmetic*, kLargestGroup> going;
      Index count = 0;
      for (Index r = 0; r < count_; ++r) {
        Arithmetic& own = sweeps_[reverse][r];
        if (dropped_[r] || own.gave_up()) continue;
        if (own.next_chunk(half ? own.half() : sequences_[r].length)) going[count++] = &own;
      }
      if (count == 0) return;
      for (Index r = 0; r < count; ++r) going[r]->begin_chunk();
      advance(going, count);
      for (Index r = 0; r < count; ++r) {
        if (report != nullptr) (going[r]->*report)();
        going[r]->end_chunk();
      }
    }
  }

  // Together for as long as all have steps left in their chunks, and then without those that end.
  static void advance(std::array<Arithmetic*, kLargestGroup> going, Index count) {
    for (Index from = 0; count > 0;) {
      Index to = going[0]->count();
      for (Index r = 1; r < count; ++r) to = std::min(to, going[r]->count());
      Arithmetic::advance(going.data(), count, from, to);
      const auto ended = [to](const Arithmetic* own) { return own->count() == to; };
      count = std::remove_if(going.begin(), going.begin() + count, ended) - going.begin();
      from = to;
    }
  }

  void complete(Index r) {
    const Sequence<T>& sequence = sequences_[r];
    const Posterior<T>& posterior = posteriors_[r];
    const Index states = sequence.states;
    const bool sound = sweeps_[0][r].sound();
    const T log_z = sound && sequence.length_in_range ? sweeps_[0][r].log_z() : kNaN<T>;
    if (goal_ != Goal::kCurvature) *call_.output<T>(0, sequence.example) = log_z;
    if (goal_ == Goal::kLogZ) return;

    const auto fill_marginals = [&](Index from, Index to, T value) {
      std::fill(posterior.marginals + from * states, posterior.marginals + to * states, value);
    };
    fill_marginals(sequence.length, sequence.steps, 0);
    if (goal_ == Goal::kFiltering) {
      if (!sound) fill_marginals(sequence.first_unsound(), sequence.length, kNaN<T>);
      return;
    }
    const auto fill_moves = [&](Index from, T value) {
      const Index to = posterior.pairs ? sequence.steps - 1 : 1;
      const Index size = states * states;
      std::fill(posterior.moves + from * size, posterior.moves + to * size, value);
    };
    if (!std::isfinite(log_z)) {
      const bool undefined = call_.flag("undefined") || (!sound && sequence.length_in_range);
      fill_marginals(0, sequence.steps, undefined ? kNaN<T> : 0);
      fill_moves(0, undefined ? kNaN<T> : 0);
    } else if (posterior.pairs || sequence.length < 2) {
      fill_moves(std::max<Index>(sequence.length - 1, 0), 0);
    } else {
      Arithmetic::write_counts(sweeps_[0][r], sweeps_[1][r]);
    }
  }

  const Call& call_;
  Goal goal_;
  const Sequence<T>* sequences_;
  Index count_;
  std::array<Posterior<T>, kLargestGroup> posteriors_;
  std::array<bool, kLargestGroup> dropped_{};
  std::array<std::vector<Arithmetic>, 2> sweeps_;
};

// Returns the sequences for which the arithmetic was not exact, and whose results are still due.
// A sequence's results do not depend on the others, nor on how the work is shared out.
template <class Arithmetic, class S, class T = typename S::T>
std::vector<Sequence<T>> run_pass(const Call& call, Goal goal, S shape,
                                  const std::vector<Sequence<T>>& sequences) {
  using Own = Group<Arithmetic>;
  const auto count = static_cast<Index>(sequences.size());
  if (count == 0) return {};
  const int directions = Own::directions(goal);
  const double cost = cost_of(sequences) * directions;
  const Index size = group_size(shape.states, count * directions / call.workers.threads());
  const Index groups = ceil_div(count, size);

  typename Own::Caches caches = {MovesCache<S>(shape, Arithmetic::kForm, false),
                                 MovesCache<S>(shape, Arithmetic::kForm, true)};
  if (!sequences[0].varying) {
    const T* tangent = Own::posterior_of(call, goal, sequences[0]).transition_tangent;
    call.workers.run(directions, 40.0 * shape.states * shape.states,
                     [&](Index reverse) { caches[reverse].of(sequences[0], 1, tangent); });
  }
  std::vector<std::uint8_t> inexact(count);
  const auto open = [&](Index g) {
    return std::make_unique<Own>(call, goal, shape, &sequences[g * size],
                                 std::min(size, count - g * size), caches);
  };

  // The longest sequences would keep one thread busy while the others idle, so their two
  // directions are tasks apart.
  Index split = 0;
  if (directions == 2 && call.workers.threads() > 1) {
    Index steps = 0;
    for (const Sequence<T>& one : sequences) steps += one.length;
    const auto is_long = [&](Index g) {
      return sequences[g * size].length * size * call.workers.threads() * 2 > steps;
    };
    while (split < groups && is_long(split)) ++split;
  }
  std::vector<std::unique_ptr<Own>> halved(split);
  for (Index g = 0; g < split; ++g) halved[g] = open(g);
  call.workers.run(2 * split, cost / 2, [&](Index i) { halved[i / 2]->begin(i % 2); });
  for (Index g = 0; g < split; ++g) halved[g]->meet();

  call.workers.run(split + groups, cost, [&](Index i) {
    if (i < 2 * split) return halved[i / 2]->end(i % 2);
    const auto group = open(i - split);
    for (int reverse = 0; reverse < directions; ++reverse) {
      group->begin(reverse);
      group->meet();
    }
    for (int reverse = 0; directions == 2 && reverse < 2; ++reverse) group->end(reverse);
    group->finish(&inexact[(i - split) * size]);
  });
  call.workers.run(split, 10.0 * count * shape.states * shape.states,
                   [&](Index g) { halved[g]->finish(&inexact[g * size]); });

  std::vector<Sequence<T>> left;
  for (Index i = 0; i < count; ++i) {
    if (inexact[i] != 0) left.push_back(sequences[i]);
  }
  return left;
}

}  // namespace pgmjax::chain
