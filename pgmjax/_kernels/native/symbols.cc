// Rows of a table picked by symbols, and the reverse. A symbol out of range picks nothing.
#include "buffer.h"
#include "call.h"

namespace pgmjax {
namespace {

constexpr Index kRowsInATask = 8192;
constexpr Index kMostParts = 16;

// Calls `body` with the number of states, as a constant if that is small.
template <class Body>
void with_states(Index states, const Body& body) {
  if (states == 2) return body(std::integral_constant<Index, 2>{});
  if (states == 3) return body(std::integral_constant<Index, 3>{});
  if (states == 4) return body(std::integral_constant<Index, 4>{});
  return body(states);
}

template <class To, class From, class Count>
PGMJAX_INLINE void add_row(To* __restrict to, const From* __restrict from, Count states) {
  Index k = 0;
  if constexpr (std::is_same_v<Count, Index>) {
    using Sums = Vector<To>;
    using Terms = Vector<From, kLanes<Sums> * sizeof(From)>;
    for (; k + kLanes<Sums> <= states; k += kLanes<Sums>) {
      store(to + k, load<Sums>(to + k) + __builtin_convertvector(load<Terms>(from + k), Sums));
    }
  }
  for (; k < states; ++k) to[k] += from[k];
}

template <class T>
void look_up(const Call& call) {
  const Index size = call.size(0, 0);
  const Index rows = call.size(1, 0);
  const Index channels = call.size(1, 1);
  const Index parts = ceil_div(rows, kRowsInATask);
  const Index cost = call.examples() * rows * channels * (call.size(0, 1) + 8);
  call.workers.run(call.examples() * parts, static_cast<double>(cost), [&](Index task) {
    const T* table = call.input<T>(0, task / parts);
    const auto* symbols = call.input<std::int32_t>(1, task / parts);
    T* out = call.output<T>(0, task / parts);
    const Index first = task % parts * kRowsInATask;
    const Index last = std::min(first + kRowsInATask, rows);
    with_states(call.size(0, 1), [=](auto states) {
      std::fill(out + first * states, out + last * states, 0);
      for (Index d = 0; d < channels; ++d) {
        for (Index r = first; r < last; ++r) {
          const Index symbol = symbols[r * channels + d];
          if (symbol < 0 || symbol >= size) continue;
          add_row(out + r * states, table + symbol * states, states);
        }
      }
    });
  });
}

template <class T>
void tally(const Call& call) {
  const Index size = call.outputs[0].shape[call.batch_rank];
  const Index rows = call.size(1, 0);
  const Index channels = call.size(1, 1);
  const Index entries = size * call.size(0, 1);
  const Index parts = std::clamp<Index>(rows / std::max(kRowsInATask, 4 * size), 1, kMostParts);
  const Index cost = rows * channels * (call.size(0, 1) + 8);
  for (Index example = 0; example < call.examples(); ++example) {
    const T* weights = call.input<T>(0, example);
    const auto* symbols = call.input<std::int32_t>(1, example);
    const Buffer<double> sums(parts * entries, 0);
    call.workers.run(parts, static_cast<double>(cost), [&](Index part) {
      with_states(call.size(0, 1), [=, own = sums.data() + part * entries](auto states) {
        for (Index r = rows * part / parts, last = rows * (part + 1) / parts; r < last; ++r) {
          for (Index d = 0; d < channels; ++d) {
            const Index symbol = symbols[r * channels + d];
            if (symbol < 0 || symbol >= size) continue;
            add_row(own + symbol * states, weights + r * states, states);
          }
        }
      });
    });
    for (Index part = 1; part < parts; ++part) {
      add_row(sums.data(), sums.data() + part * entries, entries);
    }
    std::copy_n(sums.data(), entries, call.output<T>(0, example));
  }
}

}  // namespace

void symbol_look_up(const Call& call) {
  call.float64 ? look_up<double>(call) : look_up<float>(call);
}
void symbol_tally(const Call& call) { call.float64 ? tally<double>(call) : tally<float>(call); }

}  // namespace pgmjax
