// The best assignment, or with noise as a fourth input, draws from the posterior.
#include "rows.h"

namespace pgmjax {
namespace network {
namespace {

template <class T>
void assign(const Call& call, bool maximize) {
  const Plan plan = plan_of(call);
  const Index draws = maximize ? 1 : call.outputs[1].shape[call.batch_rank];
  const auto row_of = [&](Index example) {
    Row<T> row = evidence_of<T>(call, example);
    row.log_z = call.output<T>(0, example);
    row.assignments = call.output<Word>(1, example);
    if (!maximize) row.noise = call.input<T>(3, example);
    return row;
  };
  const auto refuse = [&](const Row<T>& row) {
    *row.log_z = kNaN<T>;
    std::fill_n(row.assignments, draws * plan->variables, kUnobserved);
  };
  in_parts(
      plan, call.examples(), call.workers,
      [&](Index /*part*/, Index first, Index last, const Workers& workers) {
        const auto finish = [&](auto& machine, const Row<T>* rows, int count) {
          for (int r = 0; r < count; ++r) {
            const Row<T>& row = rows[r];
            refuse(row);
            *row.log_z = static_cast<T>(machine.log_z(r));
            if (!std::isfinite(*row.log_z)) continue;
            const Index tasks = std::min(draws, workers.threads());
            workers.run(tasks, 50.0 * plan->noise * static_cast<double>(draws), [&](Index task) {
              for (Index draw = draws * task / tasks; draw < draws * (task + 1) / tasks; ++draw) {
                Word* states = row.assignments + draw * plan->variables;
                for (Word v = 0; v < plan->variables; ++v) {
                  if (plan.reported()[v] != 0 || row.states[v] != kUnobserved) {
                    states[v] = std::max(row.states[v], 0);
                  }
                }
                machine.trace_back(r, maximize ? nullptr : row.noise + draw * plan->noise, states);
              }
            });
          }
        };
        run_rows<false, T>(plan, workers, maximize, first, last, row_of, finish, refuse);
      });
}

}  // namespace
}  // namespace network

void network_maximum(const Call& call) {
  call.float64 ? network::assign<double>(call, true) : network::assign<float>(call, true);
}

void network_sample(const Call& call) {
  call.float64 ? network::assign<double>(call, false) : network::assign<float>(call, false);
}

}  // namespace pgmjax
