// The search for a cheap elimination order.
#pragma once

#include <optional>

#include "graph.h"

namespace pgmjax::plan {

// No machine holds a table this large, so the search gives up on an order that needs one.
constexpr int kHopelessBits = 64;

// An order of the variables with more than one state that ends with those marked `last`, or none
// if all are hopeless. The search spends `patience` steps for each entry of its best plan.
std::optional<Words> cheap_order(const Words& sizes, const std::vector<Words>& scopes,
                                 const std::vector<bool>& last, double patience);

bool is_hopeless(const Words& sizes, const std::vector<Words>& scopes, const Words& order);

}  // namespace pgmjax::plan
