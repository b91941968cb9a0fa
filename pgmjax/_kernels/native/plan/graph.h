// A graph that loses variables one by one, and keeps the scores of the others up to date.
#pragma once

#include <algorithm>
#include <cmath>
#include <unordered_set>
#include <utility>
#include <vector>

#include "format.h"

namespace pgmjax::plan {

using Words = std::vector<Word>;
using Neighbours = std::vector<Words>;

// Which pairs are joined: a matrix of bits if that is small.
class Edges {
 public:
  explicit Edges(std::size_t count)
      : count_(count), matrix_(count <= kMostInAMatrix ? count * count : 0) {}

  [[nodiscard]] bool has(Word a, Word b) const {
    return count_ <= kMostInAMatrix ? matrix_[key(a, b)] : pairs_.count(key(a, b)) > 0;
  }

  // Returns whether the edge is new.
  bool add(Word a, Word b) {
    if (count_ > kMostInAMatrix) return pairs_.insert(key(a, b)).second;
    return !has(a, b) && (matrix_[key(a, b)] = true);
  }

 private:
  static constexpr std::size_t kMostInAMatrix = 4096;
  [[nodiscard]] std::size_t key(Word a, Word b) const {
    return std::min(a, b) * count_ + std::max(a, b);
  }

  std::size_t count_;
  std::vector<bool> matrix_;
  std::unordered_set<std::size_t> pairs_;
};

class Graph {
 public:
  struct Node {
    Word weight;
    double own_bits;
    // The pairs of neighbours that are not joined, each counted by the product of its weights.
    double fill = 0;
    // The neighbours' weights, and the logarithm to base 2 of the size of the variable's table.
    double mass = 0;
    double bits = 0;
    bool gone = false;
  };

  // With `weighted`, a variable weighs its number of states, and otherwise one.
  Graph(Neighbours neighbours, const Words& sizes, bool weighted)
      : neighbours_(std::move(neighbours)), edges_(sizes.size()) {
    for (const Word size : sizes) nodes_.push_back({weighted ? size : 1, std::log2(size)});
    const auto count = static_cast<Word>(sizes.size());
    for (Word v = 0; v < count; ++v) {
      Node& node = nodes_[v];
      node.bits = node.own_bits;
      for (const Word u : neighbours_[v]) {
        if (u < v) edges_.add(u, v);
        node.fill += node.mass * nodes_[u].weight;
        node.mass += nodes_[u].weight;
        node.bits += nodes_[u].own_bits;
      }
    }
    for (Word a = 0; a < count; ++a) {
      for (const Word b : neighbours_[a]) {
        if (b < a) for_shared(a, b, [&](Word u) { nodes_[u].fill -= pair(a, b); });
      }
    }
  }

  const Node& operator[](Word v) const { return nodes_[v]; }

  // Lists keep variables that are gone until they are next read whole.
  Words& around(Word v) {
    Words& list = neighbours_[v];
    const auto gone = [this](Word u) { return nodes_[u].gone; };
    list.erase(std::remove_if(list.begin(), list.end(), gone), list.end());
    return list;
  }

  // Joins the neighbours of `v` and takes it out. Calls `moved` on those whose scores may have.
  // Returns a measure of the effort.
  template <class Moved>
  double remove(Word v, const Moved& moved) {
    const Words list = around(v);
    Node& node = nodes_[v];
    double effort = 1;
    for (std::size_t i = 0; i < list.size() && node.fill > 0; ++i) {
      for (std::size_t j = 0; j < i; ++j) {
        if (!edges_.has(list[i], list[j])) effort += join(list[i], list[j], moved);
      }
    }
    node.gone = true;
    for (const Word u : list) {
      Node& other = nodes_[u];
      other.fill -= node.weight * (other.mass - node.weight - node.mass + other.weight);
      other.mass -= node.weight;
      other.bits -= node.own_bits;
      moved(u);
    }
    return effort;
  }

 private:
  [[nodiscard]] double pair(Word a, Word b) const {
    return static_cast<double>(nodes_[a].weight) * nodes_[b].weight;
  }

  template <class Visit>
  void for_shared(Word a, Word b, const Visit& visit) {
    if (neighbours_[a].size() > neighbours_[b].size()) std::swap(a, b);
    for (const Word u : around(a)) {
      if (edges_.has(u, b)) visit(u);
    }
  }

  template <class Moved>
  double join(Word a, Word b, const Moved& moved) {
    double shared = 0;
    double effort = 2;
    for_shared(a, b, [&](Word u) {
      shared += nodes_[u].weight;
      nodes_[u].fill -= pair(a, b);
      effort += 0.125;
      moved(u);
    });
    edges_.add(a, b);
    for (int end = 0; end < 2; ++end, std::swap(a, b)) {
      nodes_[a].fill += nodes_[b].weight * (nodes_[a].mass - shared);
      nodes_[a].mass += nodes_[b].weight;
      nodes_[a].bits += nodes_[b].own_bits;
      neighbours_[a].push_back(b);
    }
    return effort;
  }

  Neighbours neighbours_;
  Edges edges_;
  std::vector<Node> nodes_;
};

}  // namespace pgmjax::plan
