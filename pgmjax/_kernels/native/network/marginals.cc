// Log Z with marginals, their derivatives, and their weighted sum over rows.
#include "rows.h"

namespace pgmjax {
namespace network {
namespace {

template <class M>
struct NumberOf;
template <class T, class E>
struct NumberOf<Machine<T, E>> : Number<E> {};

// `outputs` gives each part's number among the outputs, or kNone.
template <class T, bool Tangents>
void marginals(const Call& call, const std::array<int, plan::kParts>& outputs) {
  const Plan plan = plan_of(call);
  const auto fill = [&](const Row<T>& row, T value) {
    for (int part = 0; part < plan::kParts; ++part) {
      if (outputs[part] == plan::kNone) continue;
      std::fill_n(row.marginals[part], call.outputs[outputs[part]].shape.back(), value);
    }
  };
  const auto row_of = [&](Index example) {
    Row<T> row = evidence_of<T>(call, example);
    if (!Tangents) row.log_z = call.output<T>(0, example);
    for (int part = 0; part < plan::kParts; ++part) {
      if (outputs[part] != plan::kNone)
        row.marginals[part] = call.output<T>(outputs[part], example);
      if (Tangents) row.tangents[part] = call.input<T>(3 + part, example);
    }
    return row;
  };
  const auto conclude = [&](const Row<T>& row, double log_z) {
    if (!Tangents) *row.log_z = static_cast<T>(log_z);
    if (std::isfinite(log_z)) return;
    fill(row, std::isnan(log_z) || call.flag("undefined") ? kNaN<T> : 0);
  };
  const bool leaves_gaps =
      plan->cuts_any != 0 ||
      plan->first_leaf[plan::kQuery] - plan->first_leaf[plan::kEvidence] < plan->variables;
  const auto finish = [&](auto& machine, const Row<T>* rows, int count) {
    using N = NumberOf<std::decay_t<decltype(machine)>>;
    for (int r = 0; r < count && leaves_gaps; ++r) fill(rows[r], 0);
    for (int part = 0; part < plan::kParts; ++part) {
      if (outputs[part] == plan::kNone) continue;
      machine.for_each_marginal(part, [&](const plan::Leaf& leaf, const auto* found) {
        if (leaf.cuts == 0) {
          return for_each_entry(leaf, nullptr, [=](Index place, Index at) {
            for (int r = 0; r < (N::kRows == 1 ? 1 : count); ++r) {
              rows[r].marginals[part][at] = static_cast<T>(N::report(found[place], r));
            }
          });
        }
        for (int r = 0; r < count; ++r) {
          for_each_entry(leaf, rows[r].states, [=](Index place, Index at) {
            rows[r].marginals[part][at] = static_cast<T>(N::report(found[place], r));
          });
        }
      });
    }
    for (int r = 0; r < count; ++r) conclude(rows[r], machine.log_z(r));
  };
  const auto refuse = [&](const Row<T>& row) { conclude(row, kNaN<double>); };
  in_parts(plan, call.examples(), call.workers,
           [&](Index /*part*/, Index first, Index last, const Workers& workers) {
             run_rows<Tangents, T>(plan, workers, false, first, last, row_of, finish, refuse);
           });
}

// The inputs are log entries, rows, log likelihoods and weights. The plan cuts out no variable.
template <class T>
void counts(const Call& call, Index example) {
  const Plan plan = plan_of(call);
  const Index rows = call.size(1, 0);
  const Index entries = call.size(0, 0);
  const Row<T> shared = evidence_of<T>(call, example);
  T* log_zs = call.output<T>(0, example);
  const T* weights = call.input<T>(3, example);
  const auto row_of = [&](Index r) {
    Row<T> row = shared;
    row.states += r * plan->variables;
    row.log_z = log_zs + r;
    return row;
  };
  const Buffer<double> totals(parts_for(plan, rows) * entries, 0);
  in_parts(
      plan, rows, call.workers, [&](Index part, Index first, Index last, const Workers& workers) {
        double* own = totals.data() + part * entries;
        const auto finish = [&](auto& machine, const Row<T>* group, int count) {
          using N = NumberOf<std::decay_t<decltype(machine)>>;
          Vector<T> weight{};
          for (int r = 0; r < count; ++r) {
            *group[r].log_z = static_cast<T>(machine.log_z(r));
            if (machine.log_z(r) > -kInfinity<double>) weight[r] = weights[group[r].log_z - log_zs];
          }
          machine.for_each_marginal(plan::kFactors, [&](const plan::Leaf& leaf, const auto* found) {
            for_each_entry(leaf, nullptr, [=](Index place, Index at) {
              if constexpr (N::kRows > 1) {
                own[at] += sum_across(weight != 0 ? weight * found[place] : weight)[0];
              } else if (weight[0] != 0) {
                own[at] += weight[0] * N::report(found[place], 0);
              }
            });
          });
        };
        const auto refuse = [](const Row<T>& row) { *row.log_z = kNaN<T>; };
        run_rows<false, T>(plan, workers, false, first, last, row_of, finish, refuse);
      });
  const bool sound = std::none_of(log_zs, log_zs + rows, [](T x) { return std::isnan(x); });
  T* out = call.output<T>(1, example);
  for (Index i = 0; i < entries; ++i) {
    double total = 0;
    for (Index at = i; at < totals.size(); at += entries) total += totals[at];
    out[i] = sound ? static_cast<T>(total) : kNaN<T>;
  }
}

}  // namespace
}  // namespace network

// The outputs are log Z, with "everything" the factors' and variables' marginals, and any joint.
void network_marginals(const Call& call) {
  const auto count = static_cast<int>(call.outputs.size());
  const std::array<int, plan::kParts> outputs = {count > 2 ? 1 : plan::kNone,
                                                 count > 2 ? 2 : plan::kNone,
                                                 count % 2 == 0 ? count - 1 : plan::kNone};
  if (call.float64) return network::marginals<double, false>(call, outputs);
  network::marginals<float, false>(call, outputs);
}

void network_curvature(const Call& call) {
  if (call.float64) return network::marginals<double, true>(call, {0, 1, 2});
  network::marginals<float, true>(call, {0, 1, 2});
}

void network_counts(const Call& call) {
  for (Index example = 0; example < call.examples(); ++example) {
    call.float64 ? network::counts<double>(call, example) : network::counts<float>(call, example);
  }
}

}  // namespace pgmjax
