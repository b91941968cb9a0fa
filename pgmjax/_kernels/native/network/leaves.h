// From a model's log entries and a row of evidence to the leaves of a plan.
#pragma once

#include "../buffer.h"
#include "../plan/format.h"
#include "numbers.h"

namespace pgmjax::network {

using plan::Plan;
using plan::Word;

constexpr Word kUnobserved = -1;

// One example. The arrays go by part, and those that a kernel lacks are null.
template <class T>
struct Row {
  const Word* states = nullptr;
  const T* logs[plan::kParts] = {};
  const T* tangents[plan::kParts] = {};
  T* log_z = nullptr;
  T* marginals[plan::kParts] = {};
  const T* noise = nullptr;
  Word* assignments = nullptr;
};

// Whether each variable has one of its states or none, and each that is cut out has one.
inline bool in_range(Plan plan, const Word* states) {
  bool sound = true;
  for (Word v = 0; v < plan->variables; ++v) {
    sound &= states[v] >= kUnobserved && states[v] < plan.sizes()[v];
  }
  if (plan->cuts_any == 0) return sound;
  for (Word i = plan->first_leaf[plan::kEvidence]; i < plan->first_leaf[plan::kQuery]; ++i) {
    sound &= plan.leaf(i).cuts == 0 || states[plan.leaf(i).variable] != kUnobserved;
  }
  return sound;
}

template <class Visit>
void for_each_entry(const plan::LeafAxis* axes, Word count, Index& place, Index source,
                    const Visit& visit) {
  const plan::LeafAxis own = axes[0];
  const plan::LeafAxis inner = axes[1];
  for (Index i = 0; i < own.size; ++i, source += own.stride) {
    if (count > 2) {
      for_each_entry(axes + 1, count - 1, place, source, visit);
      continue;
    }
    for (Index j = 0, at = place; j < inner.size; ++j) visit(at + j, source + j * inner.stride);
    place += inner.size;
  }
}

// Calls `visit(place in the leaf, place in its part's array)`. The states must be in range.
template <class Visit>
PGMJAX_INLINE void for_each_entry(const plan::Leaf& leaf, const Word* states, const Visit& visit) {
  const auto* axes = plan::after<plan::LeafAxis>(&leaf);
  const auto* cuts = plan::after<plan::Cut>(axes, leaf.axes);
  Index source = leaf.source;
  for (Word i = 0; i < leaf.cuts; ++i) source += Index{states[cuts[i].variable]} * cuts[i].stride;
  Index place = 0;
  if (leaf.axes > 1) return for_each_entry(axes, leaf.axes, place, source, visit);
  const Index stride = leaf.axes == 1 ? axes->stride : 0;
  for (; place < leaf.place.size; ++place) visit(place, source + place * stride);
}

// One part of one row, with each leaf's peak taken off, as mantissas and exponents.
template <class T>
class LeafValues {
 public:
  explicit LeafValues(Plan plan)
      : plan_(plan), mantissas_(largest_part(plan) + kLanes<V>), exponents_(mantissas_.size()) {}

  // Returns the sum of the peaks: NaN if the part holds NaN or +inf.
  double read(const Row<T>& row, int part) {
    const Word start = plan_.start(part);
    const T* logs = row.logs[part];
    double peaks = 0;
    bool sound = true;
    for (Word i = plan_->first_leaf[part]; i < plan_->first_leaf[part + 1]; ++i) {
      const plan::Leaf& leaf = plan_.leaf(i);
      T* own = &mantissas_[leaf.place.start - start];
      for_each_entry(leaf, row.states,
                     [=](Index place, Index at) { own[place] = logs != nullptr ? logs[at] : 0; });
      const bool observed = part == plan::kEvidence && leaf.axes == 1;
      const Word seen = observed ? row.states[leaf.variable] : kUnobserved;
      T peak = -kInfinity<T>;
      Word j = 0;
      if (seen == kUnobserved && leaf.place.size >= kLanes<V>) {
        V peaks_so_far = splat<V>(peak);
        Mask<V> finite = ~Mask<V>{};
        for (; j + kLanes<V> <= leaf.place.size; j += kLanes<V>) {
          finite &= load<V>(own + j) < kInfinity<T>;
          peaks_so_far = larger(load<V>(own + j), peaks_so_far);
        }
        sound &= all(finite);
        peak = max_across(peaks_so_far)[0];
      }
      for (; j < leaf.place.size; ++j) {
        sound &= own[j] < kInfinity<T>;
        if (seen != kUnobserved && seen != j) own[j] = -kInfinity<T>;
        peak = larger(own[j], peak);
      }
      if (peak == 0 || !std::isfinite(peak)) continue;
      for (j = 0; j + kLanes<V> <= leaf.place.size; j += kLanes<V>)
        store(own + j, load<V>(own + j) - peak);
      for (; j < leaf.place.size; ++j) own[j] -= peak;
      peaks += peak;
    }
    const Index count = plan_.start(part + 1) - start;
    std::fill_n(&mantissas_[sound ? count : 0], (sound ? 0 : count) + kLanes<V>, 0);
    for (Index i = 0; i < count; i += kLanes<V>) {
      const Split<V> weight = split_exp_of(load<V>(&mantissas_[i]));
      store(&mantissas_[i], weight.mantissa);
      store(&exponents_[i], weight.exponent);
    }
    return sound ? peaks : kNaN<double>;
  }

  // Writes as many entries as fill vectors, as floats held times the unit, and returns how many.
  template <class E>
  Index write(E* leaves, Index count, bool& in_range) const {
    using Out = Vector<E>;
    using In = Vector<T, kLanes<Out> * sizeof(T)>;
    Mask<Out> sound = ~Mask<Out>{};
    Index i = 0;
    for (; i + kLanes<Out> <= count; i += kLanes<Out>) {
      const Out mantissa = __builtin_convertvector(load<In>(&mantissas_[i]), Out);
      const Out exponent =
          __builtin_convertvector(load<In>(&exponents_[i]), Out) + E{Number<E>::kUnitBits};
      sound &= (exponent > E{2 - Format<E>::kBias}) | (exponent == -kInfinity<E>);
      store(leaves + i, mantissa * power_of_two(exponent));
    }
    in_range &= all(sound);
    return i;
  }

  [[nodiscard]] PGMJAX_INLINE Entry entry(Index place, double tangent = 0) const {
    return {mantissas_[place], exponents_[place], tangent};
  }

 private:
  using V = Vector<T>;

  static Index largest_part(Plan plan) {
    Index largest = 0;
    for (int part = 0; part < plan::kParts; ++part) {
      largest = std::max<Index>(largest, plan.start(part + 1) - plan.start(part));
    }
    return largest;
  }

  Plan plan_;
  Buffer<T> mantissas_;
  Buffer<T> exponents_;
};

}  // namespace pgmjax::network
