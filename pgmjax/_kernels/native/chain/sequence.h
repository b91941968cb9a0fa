// The sequences of a call: initial, transition, emissions, length and starts, in that order.
#pragma once

#include <algorithm>
#include <vector>

#include "../call.h"

namespace pgmjax::chain {

inline Index states_of(const Call& call) { return call.size(0, 0); }

template <class T>
struct Sequence {
  Index example;
  Index states;
  Index steps;
  // The steps that are not padding: within range, whatever was given.
  Index length;
  bool length_in_range;
  bool varying;
  const T* initial;
  const T* transition;
  const T* emissions;
  // Null unless several sequences lie end to end.
  const std::uint8_t* starts;

  Sequence(const Call& call, Index example)
      : example(example),
        states(states_of(call)),
        steps(call.size(2, 0)),
        length(std::clamp<Index>(*call.input<std::int32_t>(3, example), 0, steps)),
        length_in_range(length == *call.input<std::int32_t>(3, example)),
        varying(call.rank(1) == 3),
        initial(call.input<T>(0, example)),
        transition(call.input<T>(1, example)),
        emissions(call.input<T>(2, example)),
        starts(call.size(4, 0) > 0 ? call.input<std::uint8_t>(4, example) : nullptr) {}

  [[nodiscard]] bool opens(Index step) const {
    return step == 0 || (starts != nullptr && starts[step] != 0);
  }

  // Where the matrix from `step` to the next lies.
  [[nodiscard]] Index link(Index step) const { return varying ? step * states * states : 0; }

  // The first step that meets NaN or +inf, or else the length.
  [[nodiscard]] Index first_unsound() const {
    const auto sound = [](const T* scores, Index count) {
      return std::all_of(scores, scores + count, [](T x) { return x < kInfinity<T>; });
    };
    for (Index t = 0; t < length; ++t) {
      const bool entered =
          opens(t) ? sound(initial, states) : sound(transition + link(t - 1), states * states);
      if (!entered || !sound(emissions + t * states, states)) return t;
    }
    return length;
  }
};

// Longest first, so that neighbours end together and the last tasks are short.
template <class T>
std::vector<Sequence<T>> sequences_of(const Call& call) {
  std::vector<Sequence<T>> found;
  found.reserve(call.examples());
  for (Index i = 0; i < call.examples(); ++i) found.emplace_back(call, i);
  std::sort(found.begin(), found.end(), [](const Sequence<T>& a, const Sequence<T>& b) {
    if (a.length != b.length) return a.length > b.length;
    return a.example < b.example;
  });
  return found;
}

template <class T>
double cost_of(const std::vector<Sequence<T>>& sequences) {
  double cost = 0;
  for (const Sequence<T>& one : sequences) {
    const auto states = static_cast<double>(one.states);
    const double step = 100 + states * (20 + states * (one.varying ? 20 : 1));
    cost += static_cast<double>(one.length + 8) * step;
  }
  return cost;
}

// Sequences that step together share the reading of a large matrix, and hide each other's latency.
constexpr Index kLargestGroup = 8;

inline Index group_size(Index states, Index sequences) {
  if (states >= 128 && sequences >= 2 * kLargestGroup) return kLargestGroup;
  return sequences >= 4 ? 4 : 1;
}

// Writes a step's scores less their peak, so that scores near -1e5 keep their differences.
// `sound` loses the lanes that meet NaN or +inf.
template <class S, class V = typename S::V, class T = typename S::T>
PGMJAX_INLINE T centre(S shape, const T* scores, V* row, Mask<V>& sound) {
  V peak = splat<V>(kLowest<T>);
  for (Index b = 0; b < shape.blocks(); ++b) {
    const V own = shape.read(scores, b, -kInfinity<T>);
    sound &= own < kInfinity<T>;
    peak = larger(own, peak);
    row[b] = own;
  }
  peak = max_across(peak);
  for (Index b = 0; b < shape.blocks(); ++b) row[b] -= peak;
  return peak[0];
}

// Adds the initial scores to a centred row, and centres it again. Returns what was taken off.
template <class S, class V = typename S::V, class T = typename S::T>
double add_initial(S shape, const T* initial, V* row, Mask<V>& sound) {
  const T first = std::max(*std::max_element(initial, initial + shape.states), kLowest<T>);
  for (Index b = 0; b < shape.blocks(); ++b) {
    row[b] += shape.read(initial, b, -kInfinity<T>) - first;
  }
  return double{first} + centre(shape, lanes(row), row, sound);
}

}  // namespace pgmjax::chain
