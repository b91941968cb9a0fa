// Log Z, filtering and smoothing: scaled where that is exact, and wide for the other sequences.
#include "passes.h"
#include "scaled.h"
#include "shape.h"
#include "wide.h"

namespace pgmjax {
namespace chain {
namespace {

void run(const Call& call, Goal goal) {
  with_shape(call.float64, states_of(call), [&](auto shape) {
    using S = decltype(shape);
    const auto sequences = sequences_of<typename S::T>(call);
    const auto inexact = run_pass<ScaledSweep<S>>(call, goal, shape, sequences);
    run_pass<WideSweep<S, false>>(call, goal, shape, inexact);
  });
}

}  // namespace
}  // namespace chain

void chain_log_z(const Call& call) { chain::run(call, chain::Goal::kLogZ); }
void chain_filtering(const Call& call) { chain::run(call, chain::Goal::kFiltering); }
void chain_smoothing(const Call& call) { chain::run(call, chain::Goal::kSmoothing); }

}  // namespace pgmjax
