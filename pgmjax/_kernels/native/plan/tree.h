// An elimination order turned into a tree of products, two tables at a time.
#pragma once

#include "graph.h"

namespace pgmjax::plan {

// Tables are numbered: the leaves, the constant one, and then a table for each product. Variables
// are numbered in the order of their elimination, and scopes are sorted.
class Tree {
 public:
  struct Step {
    Word left;
    Word right;
    Words span;
  };

  // With `fuse`, one product may eliminate several variables.
  Tree(Words own_sizes, std::vector<Words> leaves, bool fuse);

  [[nodiscard]] double size(const Words& scope) const;

  Words sizes;
  Word one;
  std::vector<Words> scopes;
  std::vector<Step> steps;
  // For each variable, its clique and the number of the product that eliminates it.
  std::vector<Words> cliques;
  Words eliminated_by;

 private:
  std::vector<Words> buckets();
  Word multiply_all(Words tables);
  Word multiply(Word left, Word right);
};

}  // namespace pgmjax::plan
