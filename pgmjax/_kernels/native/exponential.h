// Exponentials of vectors, and numbers split into a mantissa and a power of two.
#pragma once

#include "simd.h"

namespace pgmjax {

constexpr double kLog2 = 0.693147180559945309417;

template <class T>
struct Format {
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // From here to twice this, the numbers are the integers, and the low bits count them.
  static constexpr T kIntegers = static_cast<T>(std::uint64_t{1} << kFractionBits);
};

// A mantissa times two to a whole exponent. Zero has the exponent -inf, and any finite mantissa.
template <class V>
struct Split {
  V mantissa;
  V exponent;
};

// For whole exponents up to the largest. Zero for those that underflow, and for NaN.
template <class V>
PGMJAX_INLINE V power_of_two(V exponent) {
  using F = Format<Lane<V>>;
  const V biased = larger(exponent, splat<V>(-F::kBias)) + (F::kIntegers + F::kBias);
  return bit_cast<V>(bit_cast<Bits<V>>(biased) << F::kFractionBits);
}

// The mantissa of a positive number is in [1, 2).
template <class V>
PGMJAX_INLINE Split<V> split(V x) {
  using F = Format<Lane<V>>;
  const auto bits = bit_cast<Bits<V>>(x);
  const auto fraction = bits & ~bit_cast<Bits<V>>(splat<V>(-kInfinity<Lane<V>>));
  const auto biased = (bits >> F::kFractionBits) | bit_cast<Bits<V>>(splat<V>(F::kIntegers));
  return {bit_cast<V>(fraction | bit_cast<Bits<V>>(splat<V>(1))),
          bit_cast<V>(biased) - (F::kIntegers + F::kBias)};
}

// The power of two that brings a positive number into [1, 2).
template <class V>
PGMJAX_INLINE V rescaling(V x) {
  const auto exponent = bit_cast<Bits<V>>(x) & bit_cast<Bits<V>>(splat<V>(kInfinity<Lane<V>>));
  const auto one = bit_cast<Bits<V>>(splat<V>(1));
  return bit_cast<V>(one + one - exponent);
}

// x - n log 2, with the logarithm in two parts so that the first product is exact.
template <class V>
PGMJAX_INLINE V reduced(V x, V n) {
  if constexpr (sizeof(Lane<V>) == 4) {
    return (x - n * 0.693359375F) + n * 2.12194440e-4F;
  } else {
    return (x - n * 6.93147180369123816490e-1) - n * 1.90821492927058770002e-10;
  }
}

// Taylor's series, to within rounding for |x| <= log(2) / 2.
template <class V>
PGMJAX_INLINE V exp_near_zero(V x) {
  using T = Lane<V>;
  constexpr int kDegree = sizeof(T) == 4 ? 7 : 13;
  double coefficient = sizeof(T) == 4 ? 1.0 / 5040 : 1.0 / 6227020800;
  // Odd and even powers apart make two short chains of products in place of a long one.
  const V square = x * x;
  V odd = splat<V>(static_cast<T>(coefficient));
  V even = splat<V>(static_cast<T>(coefficient *= kDegree));
  PGMJAX_UNROLL
  for (int power = kDegree - 1; power > 2; power -= 2) {
    odd = odd * square + static_cast<T>(coefficient *= power);
    even = even * square + static_cast<T>(coefficient *= power - 1);
  }
  return ((odd * x + even) * square + x) + T{1};
}

// For x <= 0. Zero where it underflows, and for NaN.
template <class V>
PGMJAX_INLINE V exp_of(V x) {
  using T = Lane<V>;
  using F = Format<T>;
  constexpr T kShift = F::kIntegers + F::kIntegers / 2 + F::kBias;
  x = larger(x, splat<V>(static_cast<T>(-F::kBias * kLog2)));
  const V biased = x * static_cast<T>(1 / kLog2) + kShift;
  const V scale = bit_cast<V>(bit_cast<Bits<V>>(biased) << F::kFractionBits);
  return exp_near_zero(reduced(x, biased - kShift)) * scale;
}

// The exponential of x <= 0, which cannot underflow.
template <class V>
PGMJAX_INLINE Split<V> split_exp_of(V x) {
  using T = Lane<V>;
  constexpr T kShift = Format<T>::kIntegers;
  const V exponent = (x * static_cast<T>(1 / kLog2) - kShift) + kShift;
  // The remainder of a huge or infinite x means nothing, but must stay finite.
  const V rest = smaller(larger(reduced(x, exponent), splat<V>(-1)), splat<V>(1));
  return {exp_near_zero(rest), exponent};
}

}  // namespace pgmjax
