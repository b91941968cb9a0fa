#include "tree.h"

#include <iterator>
#include <limits>
#include <set>

namespace pgmjax::plan {
namespace {

// How many tables a small one looks through for the partner that it enlarges least.
constexpr int kMostPartners = 32;

Words joined(const Words& a, const Words& b) {
  Words both;
  both.reserve(a.size() + b.size());
  std::set_union(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(both));
  return both;
}

}  // namespace

Tree::Tree(Words own_sizes, std::vector<Words> leaves, bool fuse)
    : sizes(std::move(own_sizes)),
      one(static_cast<Word>(leaves.size())),
      scopes(std::move(leaves)) {
  std::vector<Words> waiting = buckets();
  scopes.emplace_back();
  for (const Words& clique : cliques) {
    Words& bucket = waiting[clique[0]];
    if (bucket.size() == 1 && !(fuse && bucket[0] > one)) bucket.push_back(one);
    const Word table = multiply_all(std::move(bucket));
    scopes[table].assign(clique.begin() + 1, clique.end());
    eliminated_by.push_back(table - one - 1);
    waiting[clique.size() > 1 ? clique[1] : sizes.size()].push_back(table);
  }
  Words& scalars = waiting.back();
  while (scalars.size() < 2) scalars.push_back(one);
  multiply_all(std::move(scalars));
}

double Tree::size(const Words& scope) const {
  double entries = 1;
  for (const Word v : scope) entries *= sizes[v];
  return entries;
}

// Finds the cliques. Returns the leaves that each variable multiplies, and then the scalar ones.
std::vector<Words> Tree::buckets() {
  const auto count = static_cast<Word>(sizes.size());
  std::vector<Words> found(count + 1);
  // A table over one variable joins the smallest that has it, and not its own large clique.
  std::vector<std::pair<double, Word>> homes;
  for (Word v = 0; v < count; ++v) {
    cliques.push_back({v});
    homes.emplace_back(std::numeric_limits<double>::infinity(), v);
  }
  const auto place = [&](const Words& scope) {
    cliques[scope[0]] = joined(cliques[scope[0]], scope);
    const std::pair home(size(scope), scope[0]);
    for (const Word v : scope) homes[v] = std::min(homes[v], home);
  };
  for (Word leaf = 0; leaf < one; ++leaf) {
    if (scopes[leaf].size() < 2) continue;
    found[scopes[leaf][0]].push_back(leaf);
    place(scopes[leaf]);
  }
  for (const Words& clique : cliques) {
    if (clique.size() > 1) place({clique.begin() + 1, clique.end()});
  }
  for (Word leaf = 0; leaf < one; ++leaf) {
    const Words& scope = scopes[leaf];
    if (scope.size() < 2) found[scope.empty() ? count : homes[scope[0]].second].push_back(leaf);
  }
  return found;
}

Word Tree::multiply_all(Words tables) {
  if (tables.size() <= 2) return tables.size() == 2 ? multiply(tables[0], tables[1]) : tables[0];
  std::stable_sort(tables.begin(), tables.end(),
                   [this](Word a, Word b) { return scopes[a] < scopes[b]; });
  std::set<std::pair<double, Word>> smallest_first;
  for (std::size_t i = 0; i < tables.size();) {
    Word alike = tables[i];
    for (++i; i < tables.size() && scopes[tables[i]] == scopes[alike]; ++i) {
      alike = multiply(alike, tables[i]);
    }
    smallest_first.emplace(size(scopes[alike]), alike);
  }
  while (smallest_first.size() > 1) {
    const Word smallest = smallest_first.extract(smallest_first.begin()).value().second;
    auto partner = smallest_first.begin();
    double least = std::numeric_limits<double>::infinity();
    auto other = partner;
    for (int i = 0; i < kMostPartners && other != smallest_first.end(); ++i, ++other) {
      const double entries = size(joined(scopes[smallest], scopes[other->second]));
      if (entries < least) std::tie(least, partner) = std::pair(entries, other);
    }
    const Word product = multiply(smallest, partner->second);
    smallest_first.erase(partner);
    smallest_first.emplace(least, product);
  }
  return smallest_first.begin()->second;
}

Word Tree::multiply(Word left, Word right) {
  steps.push_back({left, right, joined(scopes[left], scopes[right])});
  scopes.push_back(steps.back().span);
  return static_cast<Word>(scopes.size() - 1);
}

}  // namespace pgmjax::plan
