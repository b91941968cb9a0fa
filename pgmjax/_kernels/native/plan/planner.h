// From a question about a model to its plan.
#pragma once

#include <optional>

#include "graph.h"

namespace pgmjax::plan {

enum class Goal : std::uint8_t { kMarginals, kJoint, kMaximum, kSample };

// As `Question` in pgmjax/inference/_question.py, which writes these as words.
struct Question {
  explicit Question(const Word* words);

  bool directed;
  Goal goal;
  // Whether every leaf's marginal is wanted, and not only a query's.
  bool everything;
  Words sizes;
  Words scope_starts;
  Words scope_variables;
  std::optional<Words> query;
  Words fixed;
  std::optional<Words> informed;
  std::optional<Words> order;
};

struct Planned {
  // Empty if the buffer is too large to address.
  Words words;
  Words order;
  double width = 0;
  double largest_table = 1;
  double total_entries = 0;
  double buffer = 0;
  double leaf_entries = 0;
};

// None if every order tried is hopeless.
std::optional<Planned> plan_for(const Question& question);

}  // namespace pgmjax::plan
