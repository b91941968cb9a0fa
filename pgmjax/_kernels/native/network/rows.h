// Runs rows in the quickest kind of number that is exact for them.
#pragma once

#include <optional>

#include "../call.h"
#include "machine.h"

namespace pgmjax::network {

// A vector of rows pays while its tables stay in cache.
constexpr Index kLargestBufferInLanes = Index{1} << 18;
// Below this, double precision costs a single row nothing, and it seldom leaves its range.
constexpr Index kLargestProductInDoubles = 4096;

// The plan is the last input of every kernel.
inline Plan plan_of(const Call& call) {
  return Plan(call.input<Word>(static_cast<int>(call.inputs.size()) - 1, 0));
}

inline double cost_of(Plan plan, Index rows) {
  return static_cast<double>(rows) * (10.0 * plan->work + 200.0 * plan->products);
}

// `finish(machine, rows, count)` reads the results of the first `count` rows from a machine.
template <class T, bool Tangents>
class Runner {
 public:
  static constexpr int kRows = kLanes<Vector<T>>;

  Runner(Plan plan, const Workers& workers, bool maximize)
      : plan_(plan), workers_(workers), maximize_(maximize) {}

  // Takes up to kRows rows whose states are in range, in an array with room for that many.
  template <class Finish>
  void run(Row<T>* rows, int count, const Finish& finish) {
    if constexpr (!Tangents) {
      if (2 * count > kRows && plan_->buffer <= kLargestBufferInLanes) {
        std::fill(rows + count, rows + kRows, rows[0]);
        if (attempt(lanes_, rows, count, finish)) return;
      }
    }
    for (int r = 0; r < count; ++r) {
      if constexpr (!Tangents && sizeof(T) == 4) {
        if (plan_->largest > kLargestProductInDoubles) {
          if (attempt(floats_, rows + r, 1, finish)) continue;
          floats_.reset();
        }
      }
      if (attempt(doubles_, rows + r, 1, finish)) continue;
      doubles_.reset();
      std::optional<Machine<T, Widest>> widest;
      attempt(widest, rows + r, 1, finish);
    }
  }

 private:
  using Widest = std::conditional_t<Tangents, Dual<Wide<double>>, Wide<T>>;

  template <class E, class Finish>
  bool attempt(std::optional<Machine<T, E>>& machine, const Row<T>* rows, int count,
               const Finish& finish) {
    if (!machine) machine.emplace(plan_, workers_);
    if (!machine->run(rows, maximize_)) return false;
    finish(*machine, rows, count);
    return true;
  }

  Plan plan_;
  const Workers& workers_;
  bool maximize_;
  std::optional<Machine<T, Vector<T>>> lanes_;
  std::optional<Machine<T, T>> floats_;
  std::optional<Machine<T, std::conditional_t<Tangents, Dual<double>, double>>> doubles_;
};

// Runs rows `first` to `last`, as `row_of` gives them. Those out of range go to `refuse`.
template <bool Tangents, class T, class RowOf, class Finish, class Refuse>
void run_rows(Plan plan, const Workers& workers, bool maximize, Index first, Index last,
              const RowOf& row_of, const Finish& finish, const Refuse& refuse) {
  using Own = Runner<T, Tangents>;
  Own runner(plan, workers, maximize);
  std::array<Row<T>, Own::kRows> rows;
  while (first < last) {
    int count = 0;
    for (; first < last && count < Own::kRows; ++first) {
      rows[count] = row_of(first);
      if (in_range(plan, rows[count].states)) {
        ++count;
      } else {
        refuse(rows[count]);
      }
    }
    runner.run(rows.data(), count, finish);
  }
}

// Calls `body(part, first row, last row, workers)` for `parts_for` parts of the rows. Threads take
// a part each, unless the plan is so large that they should share its products and its memory.
constexpr Index kMostParts = 16;

inline Index parts_for(Plan plan, Index rows) {
  if (plan->buffer > 16 * kLargestBufferInLanes) return 1;
  const Index least = plan->buffer > kLargestBufferInLanes ? 1 : 32;
  return std::clamp<Index>(rows / least, 1, kMostParts);
}

template <class Body>
void in_parts(Plan plan, Index rows, const Workers& workers, const Body& body) {
  const Index parts = parts_for(plan, rows);
  if (parts == 1) return body(0, 0, rows, workers);
  workers.run(parts, cost_of(plan, rows),
              [&](Index p) { body(p, rows * p / parts, rows * (p + 1) / parts, Workers()); });
}

// The inputs that all kernels start with: log entries, a row of states, and log likelihoods.
template <class T>
Row<T> evidence_of(const Call& call, Index example) {
  Row<T> row;
  row.logs[plan::kFactors] = call.input<T>(0, example);
  row.states = call.input<Word>(1, example);
  row.logs[plan::kEvidence] = call.input<T>(2, example);
  return row;
}

}  // namespace pgmjax::network
