// The kinds of number that a plan runs in: floats, vectors of them with a lane for each row, wide
// numbers that cannot underflow, and any of those with a derivative.
//
// Floats hold each table with its largest entry near 2^kUnitBits, which puts the exponents above
// one to use. They are exact if the processor reports no underflow.
#pragma once

#include <cfenv>
#include <cmath>

#include "../exponential.h"

namespace pgmjax::network {

inline void clear_range_flags() { std::feclearexcept(FE_UNDERFLOW | FE_OVERFLOW); }
inline bool left_the_range() { return std::fetestexcept(FE_UNDERFLOW | FE_OVERFLOW) != 0; }

// Zero has the exponent -inf. Otherwise the mantissa's size is in [1/2, 1).
template <class T>
struct Wide {
  T mantissa = 0;
  T exponent = -kInfinity<T>;

  static Wide of(T value, T exponent) {
    int own = 0;
    value = std::frexp(value, &own);
    return value == 0 || exponent == -kInfinity<T> ? Wide{} : Wide{value, exponent + own};
  }
  [[nodiscard]] T relative_to(T top) const {
    return std::ldexp(mantissa,
                      static_cast<int>(smaller(larger(exponent - top, T{-2000}), T{2000})));
  }

  friend Wide operator*(Wide a, Wide b) {
    return of(a.mantissa * b.mantissa, a.exponent + b.exponent);
  }
  friend Wide operator+(Wide a, Wide b) {
    const T top = larger(a.exponent, b.exponent);
    return of(a.relative_to(top) + b.relative_to(top), top);
  }
  friend Wide operator-(Wide a) { return {-a.mantissa, a.exponent}; }
  // For numbers that are not negative.
  friend bool operator>(Wide a, Wide b) {
    return a.exponent != b.exponent ? a.exponent > b.exponent : a.mantissa > b.mantissa;
  }
};

template <class E>
struct Dual {
  E value{};
  E tangent{};

  friend Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.value * b.tangent + a.tangent * b.value};
  }
  friend Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
  friend bool operator>(Dual a, Dual b) { return a.value > b.value; }
};

// A leaf's entry, on its way to becoming a number.
struct Entry {
  double mantissa;
  double exponent;
  double tangent;
};

// Floats, and vectors of them.
template <class E, class = void>
struct Lanes {
  using Real = E;
  using Packed = Vector<E, 16>;
  static constexpr int kRows = 1;
  static E get(E x, int /*row*/) { return x; }
  static void put(E& x, int /*row*/, Real value) { x = value; }
  static Packed pack(E x) { return splat<Packed>(x); }
  static E unpack(Packed x) { return x[0]; }
};

template <class V>
struct Lanes<V, std::void_t<Lane<V>>> {
  using Real = Lane<V>;
  static constexpr int kRows = kLanes<V>;
  static Real get(const V& x, int row) { return lanes(&x)[row]; }
  static void put(V& x, int row, Real value) { lanes(&x)[row] = value; }
  static V pack(V x) { return x; }
  static V unpack(V x) { return x; }
};

template <class E>
struct Number : Lanes<E> {
  using L = Lanes<E>;
  using Real = typename L::Real;
  // What a table's rescaling is measured in, and multiplied by.
  using Scale = E;
  static constexpr bool kBounded = true;
  static constexpr bool kDual = false;
  // Leaves room for a sum of 2^31 products.
  static constexpr int kUnitBits = sizeof(Real) == 4 ? 46 : 480;
  static constexpr Real kUnit = sizeof(Real) == 4 ? Real(0x1p46) : Real(0x1p480);

  // Returns whether the entry is in range.
  static PGMJAX_INLINE bool set(E& x, int row, const Entry& entry) {
    const double exponent = entry.exponent + kUnitBits;
    const double scale = power_of_two(splat<Vector<double, 16>>(exponent))[0];
    L::put(x, row, static_cast<Real>(entry.mantissa * scale));
    return exponent > 2 - Format<Real>::kBias || exponent == -kInfinity<double>;
  }
  // Of a number that is held times the unit.
  static double log(const E& x, int row) { return std::log(double{L::get(x, row)} / kUnit); }
  static double report(const E& x, int row) { return L::get(x, row); }
  static E inverse(E x) { return Real{1} / x; }
  static E magnitude(E x) { return x; }
  static E scaled(E x, E scale) { return x * scale; }
};

template <class T>
struct Number<Wide<T>> {
  using E = Wide<T>;
  static constexpr int kRows = 1;
  static constexpr bool kBounded = false;
  static constexpr bool kDual = false;

  static bool set(E& x, int /*row*/, const Entry& entry) {
    x = E::of(static_cast<T>(entry.mantissa), static_cast<T>(entry.exponent));
    return true;
  }
  static double log(E x, int /*row*/) { return std::log(double{x.mantissa}) + x.exponent * kLog2; }
  static double report(E x, int /*row*/) { return x.relative_to(0); }
  static E inverse(E x) { return E::of(1 / x.mantissa, -x.exponent); }
};

template <class Plain>
struct Number<Dual<Plain>> : Number<Plain> {
  using N = Number<Plain>;
  using E = Dual<Plain>;
  static constexpr bool kDual = true;

  // The tangent of a logarithm at zero may be infinite or NaN.
  static bool set(E& x, int row, const Entry& entry) {
    const double slope = entry.exponent == -kInfinity<double> ? 0 : entry.mantissa * entry.tangent;
    N::set(x.tangent, row, {slope, entry.exponent, 0});
    return N::set(x.value, row, entry);
  }
  static double log(const E& x, int row) { return N::log(x.value, row); }
  static double report(const E& x, int row) { return N::report(x.tangent, row); }
  static E inverse(E x) {
    const Plain value = N::inverse(x.value);
    return {value, -(x.tangent * value * value)};
  }
  static Plain magnitude(E x) { return x.value; }
  static E scaled(E x, Plain scale) { return {x.value * scale, x.tangent * scale}; }
};

}  // namespace pgmjax::network
