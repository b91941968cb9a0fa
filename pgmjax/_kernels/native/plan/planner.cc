#include "planner.h"

#include <cstring>
#include <limits>

#include "ordering.h"
#include "tree.h"

namespace pgmjax::plan {
namespace {

constexpr double kLargestWord = std::numeric_limits<Word>::max();
// A step of the search takes about as long as a query spends on twenty entries. A plan for given
// evidence may serve once, and a general one many times.
constexpr double kPatienceForOneUse = 0.05;
constexpr double kPatienceForMany = 0.5;

// A leaf as the model stores it, with the last variable changing fastest.
struct Source {
  Words scope;
  Word start;
  Word variable;
};

class Planner {
 public:
  explicit Planner(const Question& question) : question_(question), sizes_(question.sizes) {
    const std::vector<bool> used = variables_in_use();
    for (std::size_t v = 0; v < sizes_.size(); ++v) sizes_[v] = used[v] ? sizes_[v] : 1;
    for (const Word v : question.fixed) sizes_[v] = 1;
    list_leaves(used);
  }

  std::optional<Planned> plan() {
    std::vector<Words> scopes;
    for (const Source& source : sources_) {
      Words& scope = scopes.emplace_back();
      std::copy_if(source.scope.begin(), source.scope.end(), std::back_inserter(scope),
                   [this](Word v) { return sizes_[v] > 1; });
    }
    std::optional<Words> order = order_for(scopes);
    if (!order) return std::nullopt;
    planned_.order = std::move(*order);
    Words position(sizes_.size());
    Words sizes;
    for (const Word v : planned_.order) {
      position[v] = static_cast<Word>(sizes.size());
      sizes.push_back(sizes_[v]);
    }
    for (Words& scope : scopes) {
      for (Word& v : scope) v = position[v];
      std::sort(scope.begin(), scope.end());
    }
    const Tree tree(std::move(sizes), std::move(scopes), question_.goal <= Goal::kJoint);
    for (const Words& clique : tree.cliques) {
      planned_.width = std::max(planned_.width, static_cast<double>(clique.size() - 1));
      planned_.largest_table = std::max(planned_.largest_table, tree.size(clique));
      planned_.total_entries += tree.size(clique);
    }
    const std::vector<Place> places = lay_out(tree);
    if (planned_.buffer < kLargestWord) write(tree, places);
    return std::move(planned_);
  }

 private:
  [[nodiscard]] Words scope_of(std::size_t factor) const {
    const auto first = question_.scope_variables.begin();
    return {first + question_.scope_starts[factor], first + question_.scope_starts[factor + 1]};
  }

  [[nodiscard]] const Words& query() const {
    static const Words none;
    return question_.query ? *question_.query : none;
  }

  // In a Bayesian network, all but the ancestors of the query and the evidence sum to one.
  [[nodiscard]] std::vector<bool> variables_in_use() const {
    const bool prunes = question_.directed && question_.informed;
    std::vector<bool> used(sizes_.size(), !prunes);
    if (!prunes) return used;
    Words pending = *question_.informed;
    pending.insert(pending.end(), query().begin(), query().end());
    while (!pending.empty()) {
      const Word v = pending.back();
      pending.pop_back();
      if (used[v]) continue;
      used[v] = true;
      for (const Word parent : scope_of(v)) pending.push_back(parent);
    }
    return used;
  }

  void list_leaves(const std::vector<bool>& used) {
    Word start = 0;
    for (std::size_t f = 0; f + 1 < question_.scope_starts.size(); ++f) {
      Source source = {scope_of(f), start, kNone};
      Word entries = 1;
      for (const Word v : source.scope) entries *= question_.sizes[v];
      start += entries;
      if (!question_.directed || used[f]) sources_.push_back(std::move(source));
    }
    header_.first_leaf[kEvidence] = static_cast<Word>(sources_.size());
    start = 0;
    for (Word v = 0; v < static_cast<Word>(sizes_.size()); start += question_.sizes[v++]) {
      if (used[v]) sources_.push_back({{v}, start, v});
    }
    header_.first_leaf[kQuery] = static_cast<Word>(sources_.size());
    if (question_.goal == Goal::kJoint && !query().empty()) sources_.push_back({query(), 0, kNone});
    header_.first_leaf[kParts] = static_cast<Word>(sources_.size());
  }

  [[nodiscard]] std::optional<Words> order_for(const std::vector<Words>& scopes) const {
    if (!question_.order) {
      std::vector<bool> last(sizes_.size());
      for (const Word v : query()) last[v] = true;
      const bool once = !question_.fixed.empty() || question_.informed;
      return cheap_order(sizes_, scopes, last, once ? kPatienceForOneUse : kPatienceForMany);
    }
    Words order = *question_.order;
    order.insert(order.end(), query().begin(), query().end());
    const auto unused = [this](Word v) { return sizes_[v] == 1; };
    order.erase(std::remove_if(order.begin(), order.end(), unused), order.end());
    return is_hopeless(sizes_, scopes, order) ? std::nullopt : std::optional(order);
  }

  // Every table, and then the complements of those on the way to a leaf that is wanted.
  std::vector<Place> lay_out(const Tree& tree) {
    std::vector<Place> places;
    const auto reserve = [this](double entries) {
      const double start = std::exchange(planned_.buffer, planned_.buffer + entries);
      return static_cast<Word>(std::min(start, kLargestWord));
    };
    for (const Words& scope : tree.scopes) {
      if (static_cast<Word>(places.size()) == tree.one) planned_.leaf_entries = planned_.buffer;
      const double entries = tree.size(scope);
      places.push_back(
          {reserve(entries), static_cast<Word>(std::min(entries, kLargestWord)), kNone});
    }
    const Word first = header_.first_leaf[question_.everything ? kFactors : kQuery];
    for (Word table = 0; table + 1 < static_cast<Word>(places.size()); ++table) {
      bool wanted = first <= table && table < tree.one;
      if (table > tree.one) {
        const Tree::Step& step = tree.steps[table - tree.one - 1];
        wanted = places[step.left].complement != kNone || places[step.right].complement != kNone;
      }
      if (wanted) places[table].complement = reserve(tree.size(tree.scopes[table]));
    }
    places.back().complement = places[tree.one].start;
    return places;
  }

  template <class Record>
  void append(const Record& record) {
    const auto* words = reinterpret_cast<const Word*>(&record);
    planned_.words.insert(planned_.words.end(), words, words + kWords<Record>);
  }

  void write(const Tree& tree, const std::vector<Place>& places) {
    Words& words = planned_.words;
    words.resize(kWords<Header>);
    words.insert(words.end(), question_.sizes.begin(), question_.sizes.end());
    const std::size_t reported = words.size();
    words.resize(reported + sizes_.size(), question_.query ? 0 : 1);
    for (const Word v : query()) words[reported + v] = 1;
    std::size_t index = words.size();
    words.resize(index + sources_.size() + tree.steps.size());

    for (std::size_t leaf = 0; leaf < sources_.size(); ++leaf) {
      words[index++] = static_cast<Word>(words.size());
      write_leaf(sources_[leaf], tree.scopes[leaf], places[leaf]);
    }
    const Words choices = choices_of(tree);
    double work = 0;
    double largest = 0;
    for (std::size_t p = 0; p < tree.steps.size(); ++p) {
      words[index++] = static_cast<Word>(words.size());
      write_product(tree, places, p, choices[p]);
      work += tree.size(tree.steps[p].span);
      largest = std::max(largest, tree.size(tree.steps[p].span));
    }
    header_.variables = static_cast<Word>(sizes_.size());
    header_.products = static_cast<Word>(tree.steps.size());
    header_.one = places[tree.one].start;
    header_.buffer = static_cast<Word>(planned_.buffer);
    header_.work = static_cast<Word>(std::min(work, kLargestWord));
    header_.largest = static_cast<Word>(std::min(largest, kLargestWord));
    std::memcpy(words.data(), &header_, sizeof header_);
  }

  // For each product, where the noise of the variable that a traceback chooses there starts.
  Words choices_of(const Tree& tree) {
    const std::size_t count = tree.sizes.size();
    std::size_t chosen = question_.goal <= Goal::kJoint ? 0 : count;
    if (question_.goal == Goal::kMaximum && question_.query) {
      chosen = std::count_if(query().begin(), query().end(), [&](Word v) { return sizes_[v] > 1; });
    }
    const bool maximizes = question_.goal == Goal::kMaximum && chosen > 0;
    header_.first_maximized =
        maximizes ? tree.eliminated_by[count - chosen] : static_cast<Word>(tree.steps.size());
    Words choices(tree.steps.size(), kNone);
    for (std::size_t v = 0; v < count; header_.noise += tree.sizes[v++]) {
      if (v >= count - chosen) choices[tree.eliminated_by[v]] = header_.noise;
    }
    return choices;
  }

  void write_leaf(const Source& source, const Words& scope, const Place& place) {
    const auto stride = [&](Word v) {
      Word entries = 1;
      for (auto u = source.scope.rbegin(); *u != v; ++u) entries *= question_.sizes[*u];
      return entries;
    };
    const auto is_cut = [this](Word v) { return sizes_[v] < question_.sizes[v]; };
    const auto cuts = std::count_if(source.scope.begin(), source.scope.end(), is_cut);
    header_.cuts_any |= cuts > 0 ? 1 : 0;
    append(Leaf{place, source.start, source.variable, static_cast<Word>(scope.size()),
                static_cast<Word>(cuts)});
    for (const Word position : scope) {
      const Word v = planned_.order[position];
      append(LeafAxis{sizes_[v], stride(v)});
    }
    for (const Word v : source.scope) {
      if (is_cut(v)) append(Cut{v, stride(v)});
    }
  }

  void write_product(const Tree& tree, const std::vector<Place>& places, std::size_t number,
                     Word choice) {
    const Tree::Step& step = tree.steps[number];
    const std::size_t out = tree.one + 1 + number;
    append(Product{places[step.left], places[step.right], places[out], choice,
                   static_cast<Word>(step.span.size())});
    for (const Word v : step.span) {
      const auto stride = [&](std::size_t table) {
        Word entries = 1;
        for (auto u = tree.scopes[table].rbegin(); u != tree.scopes[table].rend(); ++u) {
          if (*u == v) return entries;
          entries *= tree.sizes[*u];
        }
        return 0;
      };
      append(Axis{planned_.order[v], tree.sizes[v], stride(step.left), stride(step.right),
                  stride(out)});
    }
  }

  const Question& question_;
  // One for a variable that is observed or not in use.
  Words sizes_;
  std::vector<Source> sources_;
  Header header_{};
  Planned planned_;
};

}  // namespace

Question::Question(const Word* words)
    : directed(words[0] != 0), goal(static_cast<Goal>(words[1])), everything(words[2] != 0) {
  words += 3;
  const auto list = [&words]() -> std::optional<Words> {
    const Word count = *words++;
    if (count == kNone) return std::nullopt;
    words += count;
    return Words(words - count, words);
  };
  sizes = list().value_or(Words{});
  scope_starts = list().value_or(Words{});
  scope_variables = list().value_or(Words{});
  query = list();
  fixed = list().value_or(Words{});
  informed = list();
  order = list();
}

std::optional<Planned> plan_for(const Question& question) { return Planner(question).plan(); }

}  // namespace pgmjax::plan
