#include "ordering.h"

#include <limits>
#include <numeric>
#include <queue>
#include <random>
#include <tuple>

namespace pgmjax::plan {
namespace {

constexpr double kHopeless = std::numeric_limits<double>::infinity();
constexpr double kMostEntries = 0x1p64;
// Effort is counted in steps and not in time, so that a model always gets the same order.
constexpr double kMostEffort = 2e7;

Neighbours neighbours_of(std::size_t count, const std::vector<Words>& scopes) {
  Neighbours found(count);
  for (const Words& scope : scopes) {
    for (const Word v : scope) {
      for (const Word u : scope) {
        if (u != v) found[v].push_back(u);
      }
    }
  }
  for (Words& list : found) {
    std::sort(list.begin(), list.end());
    list.erase(std::unique(list.begin(), list.end()), list.end());
  }
  return found;
}

// Whether some variables each have a hopeless number of neighbours among themselves.
bool has_dense_core(const Neighbours& neighbours) {
  std::vector<std::size_t> degrees;
  Words loose;
  for (const Words& list : neighbours) {
    if (list.size() < kHopelessBits) loose.push_back(static_cast<Word>(degrees.size()));
    degrees.push_back(list.size());
  }
  for (std::size_t i = 0; i < loose.size(); ++i) {
    for (const Word u : neighbours[loose[i]]) {
      if (degrees[u]-- == kHopelessBits) loose.push_back(u);
    }
  }
  return loose.size() < neighbours.size();
}

// The cliques' entries in all, or kHopeless once they pass `limit`.
double total_entries(const Neighbours& neighbours, const Words& sizes, const Words& order,
                     double limit) {
  Words position(sizes.size());
  for (std::size_t i = 0; i < order.size(); ++i) position[order[i]] = static_cast<Word>(i);
  Neighbours inherited(order.size());
  double total = 0;
  for (const Word v : order) {
    Words later = std::move(inherited[position[v]]);
    for (const Word u : neighbours[v]) {
      if (position[u] > position[v]) later.push_back(position[u]);
    }
    std::sort(later.begin(), later.end());
    later.erase(std::unique(later.begin(), later.end()), later.end());
    double entries = sizes[v];
    for (const Word place : later) entries *= sizes[order[place]];
    total += entries;
    if (total > limit) return kHopeless;
    if (later.empty()) continue;
    inherited[later[0]].insert(inherited[later[0]].end(), later.begin() + 1, later.end());
  }
  return total;
}

// The part of a model that is left when no variable can go without joining its neighbours.
class Core {
 public:
  Core(Neighbours neighbours, Words sizes, std::vector<bool> last)
      : neighbours_(std::move(neighbours)), sizes_(std::move(sizes)), last_(std::move(last)) {}

  std::optional<Words> search(double patience) {
    const Graph plain(neighbours_, sizes_, false);
    try_greedy(plain, false, 0, 0);
    const auto worthwhile = [&] { return effort_ < std::min(patience * cheapest_, kMostEffort); };
    // On grids, a sweep from one side beats every greedy rule.
    if (worthwhile() || cheapest_ == kHopeless) {
      Words numbered(sizes_.size());
      std::iota(numbered.begin(), numbered.end(), 0);
      try_sweep(numbered);
      try_sweep(banded(numbered));
    }
    std::optional<Graph> weighted;
    for (int attempt = 1; worthwhile(); ++attempt) {
      if (!weighted) weighted.emplace(neighbours_, sizes_, true);
      constexpr double kNoises[] = {0.01, 0.3, 1.0, 3.0};
      const double noise = attempt < 3 ? 0 : kNoises[random_() % 4];
      // Every other attempt keeps the start of the best order, and looks for a better ending.
      const std::size_t kept = attempt > 8 && attempt % 2 == 0 ? random_() % (best_.size() + 1) : 0;
      try_greedy(attempt % 3 == 1 ? *weighted : plain, attempt % 3 == 2, noise, kept);
      if (cheapest_ == kHopeless && effort_ > kMostEffort / 10) break;
    }
    return cheapest_ < kHopeless ? std::optional(best_) : std::nullopt;
  }

 private:
  void offer(Words order, double entries) {
    if (entries < cheapest_) std::tie(best_, cheapest_) = std::pair(std::move(order), entries);
  }

  void try_sweep(Words order) {
    std::stable_partition(order.begin(), order.end(), [this](Word v) { return !last_[v]; });
    const double entries =
        total_entries(neighbours_, sizes_, order, std::min(cheapest_, kMostEntries));
    offer(std::move(order), entries);
  }

  // Cuthill and McKee's order, reversed: breadth first from a far corner of each component.
  [[nodiscard]] Words banded(Words starts) const {
    const auto fewer = [this](Word a, Word b) {
      return neighbours_[a].size() < neighbours_[b].size();
    };
    std::stable_sort(starts.begin(), starts.end(), fewer);
    Words order;
    Words seen(sizes_.size(), 0);
    for (Word start : starts) {
      if (seen[start] > 0) continue;
      const std::size_t first = order.size();
      for (Word round = 1; round <= 3; ++round, start = order.back()) {
        order.resize(first);
        order.push_back(start);
        seen[start] = round;
        for (std::size_t i = first; i < order.size(); ++i) {
          const auto fresh = static_cast<std::ptrdiff_t>(order.size());
          for (const Word u : neighbours_[order[i]]) {
            if (std::exchange(seen[u], round) < round) order.push_back(u);
          }
          std::stable_sort(order.begin() + fresh, order.end(), fewer);
        }
      }
    }
    return {order.rbegin(), order.rend()};
  }

  // Always takes the variable that adds the fewest edges, or that has the smallest table.
  void try_greedy(Graph graph, bool by_size, double noise, std::size_t kept) {
    using Priority = std::tuple<bool, double, float, Word, Word>;
    std::priority_queue<Priority, std::vector<Priority>, std::greater<>> queue;
    const auto count = static_cast<Word>(sizes_.size());
    Words versions(count, 0);
    const auto enqueue = [&](Word v) {
      const Graph::Node& node = graph[v];
      const double score = by_size && node.fill > 0
                               ? std::exp2(std::min(node.bits, 2.0 * kHopelessBits))
                               : node.fill;
      const double shaken = score * (1 + noise * static_cast<double>(random_()) * 0x1p-32);
      queue.emplace(last_[v], shaken, node.bits, v, versions[v]);
      effort_ += 1;
    };
    Words order(best_.begin(), best_.begin() + static_cast<std::ptrdiff_t>(kept));
    double total = 0;
    for (const Word v : order) {
      total += std::round(std::exp2(graph[v].bits));
      effort_ += graph.remove(v, [](Word /*moved*/) {});
    }
    for (Word v = 0; v < count; ++v) {
      if (!graph[v].gone) enqueue(v);
    }
    effort_ += 3.0 * count;
    Words moved;
    while (static_cast<Word>(order.size()) < count) {
      const Word v = std::get<3>(queue.top());
      const bool stale = std::get<4>(queue.top()) != versions[v] || graph[v].gone;
      queue.pop();
      if (stale) continue;
      total += std::round(std::exp2(graph[v].bits));
      if (total >= std::min(cheapest_, kMostEntries)) return;
      order.push_back(v);
      const auto now = static_cast<Word>(order.size());
      moved.clear();
      effort_ += graph.remove(v, [&](Word u) {
        if (u != v && std::exchange(versions[u], now) != now) moved.push_back(u);
      });
      for (const Word u : moved) enqueue(u);
    }
    offer(std::move(order), total);
  }

  Neighbours neighbours_;
  Words sizes_;
  std::vector<bool> last_;
  Words best_;
  double cheapest_ = kHopeless;
  double effort_ = 0;
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): plans must repeat.
};

}  // namespace

std::optional<Words> cheap_order(const Words& sizes, const std::vector<Words>& scopes,
                                 const std::vector<bool>& last, double patience) {
  Neighbours neighbours = neighbours_of(sizes.size(), scopes);
  if (has_dense_core(neighbours)) return std::nullopt;
  const auto count = static_cast<Word>(sizes.size());

  // A variable whose neighbours are all joined costs nothing extra, so every attempt shares these.
  Graph graph(std::move(neighbours), sizes, false);
  Words order;
  std::vector<bool> held = last;
  const auto settle = [&](Word v) {
    if (sizes[v] == 1 || held[v] || graph[v].fill > 0) return;
    held[v] = true;
    order.push_back(v);
  };
  for (Word v = 0; v < count; ++v) settle(v);
  for (std::size_t i = 0; i < order.size(); ++i) graph.remove(order[i], settle);

  Words left;
  Words number(count);
  for (Word v = 0; v < count; ++v) {
    number[v] = static_cast<Word>(left.size());
    if (sizes[v] > 1 && !graph[v].gone) left.push_back(v);
  }
  if (left.empty()) return order;
  Neighbours own_neighbours;
  Words own_sizes;
  std::vector<bool> own_last;
  for (const Word v : left) {
    for (Word& u : own_neighbours.emplace_back(graph.around(v))) u = number[u];
    own_sizes.push_back(sizes[v]);
    own_last.push_back(last[v]);
  }
  const auto rest = Core(std::move(own_neighbours), own_sizes, own_last).search(patience);
  if (!rest) return std::nullopt;
  for (const Word v : *rest) order.push_back(left[v]);
  return order;
}

bool is_hopeless(const Words& sizes, const std::vector<Words>& scopes, const Words& order) {
  return total_entries(neighbours_of(sizes.size(), scopes), sizes, order, kMostEntries) ==
         kHopeless;
}

}  // namespace pgmjax::plan
