// The Hessian of log Z times a vector.
#include "passes.h"
#include "shape.h"
#include "wide.h"

namespace pgmjax {

void chain_curvature(const Call& call) {
  using namespace chain;
  with_shape<1>(call.float64, states_of(call), [&](auto shape) {
    using S = decltype(shape);
    run_pass<WideSweep<S, true>>(call, Goal::kCurvature, shape, sequences_of<typename S::T>(call));
  });
}

}  // namespace pgmjax
