// Vectors of the compiler's own kind, so that one source serves every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define PGMJAX_INLINE inline __attribute__((always_inline))
#define PGMJAX_INLINE_LAMBDA __attribute__((always_inline))
#define PGMJAX_UNROLL _Pragma("GCC unroll 32")
#define PGMJAX_UNROLL_FOUR _Pragma("GCC unroll 4")

namespace pgmjax {

using Index = std::int64_t;

constexpr int kVectorBytes = PGMJAX_VECTOR_BYTES;

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using)
};

template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);

// Signed integers as wide as the lanes: the result of a comparison.
template <class V>
using Mask = decltype(V{} < V{});

template <class V>
using Bits =
    Vector<std::conditional_t<sizeof(Lane<V>) == 4, std::uint32_t, std::uint64_t>, sizeof(V)>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class To, class From>
PGMJAX_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
PGMJAX_INLINE V splat(Lane<V> x) {
  return x - V{};
}

template <class V>
PGMJAX_INLINE Lane<V>* lanes(V* vectors) {
  return reinterpret_cast<Lane<V>*>(vectors);
}

template <class V>
PGMJAX_INLINE const Lane<V>* lanes(const V* vectors) {
  return reinterpret_cast<const Lane<V>*>(vectors);
}

// Both give `b` if either is NaN.
template <class V>
PGMJAX_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
PGMJAX_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

template <class V, std::size_t... I>
PGMJAX_INLINE Mask<V> lane_numbers(std::index_sequence<I...> /*unused*/) {
  return Mask<V>{I...};
}

template <class V>
PGMJAX_INLINE Mask<V> first_lanes(int count) {
  return lane_numbers<V>(std::make_index_sequence<kLanes<V>>{}) < splat<Mask<V>>(count);
}

template <std::size_t... From, class V>
PGMJAX_INLINE V shuffled(V x, V y) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, From...);
#else
  return __builtin_shuffle(x, y, Mask<V>{From...});
#endif
}

template <int Distance, class V, std::size_t... I>
PGMJAX_INLINE V swapped(V x, std::index_sequence<I...> /*unused*/) {
  return shuffled<(I ^ Distance)...>(x, x);
}

template <int Group, int From, class V, std::size_t... I>
PGMJAX_INLINE V spread(V x, std::index_sequence<I...> /*unused*/) {
  constexpr std::size_t kPiece = 16 / sizeof(Lane<V>);
  return shuffled<(Group < 0 ? I / kPiece * kPiece + From : Group * kPiece + I % kPiece)...>(x, x);
}

// One lane in all. Crossing 16-byte pieces is slow, so that step is shared by a piece's lanes.
template <int From, class V>
PGMJAX_INLINE V broadcast(V x) {
  constexpr int kPiece = 16 / sizeof(Lane<V>);
  constexpr auto kEach = std::make_index_sequence<kLanes<V>>{};
  return spread<-1, From % kPiece>(spread<From / kPiece, 0>(x, kEach), kEach);
}

// The combination of all lanes, in every lane.
template <int Distance = 1, class V, class Combine>
PGMJAX_INLINE V across(V x, Combine combine) {
  if constexpr (Distance == kLanes<V>) {
    return x;
  } else {
    const V other = swapped<Distance>(x, std::make_index_sequence<kLanes<V>>{});
    return across<2 * Distance>(combine(x, other), combine);
  }
}

template <class V>
PGMJAX_INLINE V sum_across(V x) {
  return across(x, [](V a, V b) { return a + b; });
}

template <class V>
PGMJAX_INLINE V max_across(V x) {
  return across(x, [](V a, V b) { return larger(a, b); });
}

template <class V>
PGMJAX_INLINE V min_across(V x) {
  return across(x, [](V a, V b) { return smaller(a, b); });
}

// A bit for each lane of a comparison that holds.
template <class M>
PGMJAX_INLINE unsigned bits_of(M mask) {
#ifdef __AVX2__
  if constexpr (sizeof(M) == 32 && kLanes<M> == 8)
    return _mm256_movemask_ps(bit_cast<__m256>(mask));
  if constexpr (sizeof(M) == 32 && kLanes<M> == 4)
    return _mm256_movemask_pd(bit_cast<__m256d>(mask));
#endif
  const M places = splat<M>(1) << lane_numbers<M>(std::make_index_sequence<kLanes<M>>{});
  return static_cast<unsigned>(across(mask & places, [](M a, M b) { return a | b; })[0]);
}

template <class M>
PGMJAX_INLINE bool all(M mask) {
  return bits_of(mask) == (1U << kLanes<M>)-1;
}

template <class V>
PGMJAX_INLINE V load(const Lane<V>* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
PGMJAX_INLINE void store(Lane<V>* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

// Calls `body(a vector of some width, its place)` over `count` numbers, a multiple of V's lanes.
template <class V, class Body>
PGMJAX_INLINE void in_widest_vectors(Index count, const Body& body) {
  using Widest = Vector<Lane<V>>;
  Index at = 0;
  for (; at + kLanes<Widest> <= count; at += kLanes<Widest>) body(Widest{}, at);
  if constexpr (sizeof(V) < sizeof(Widest)) {
    for (; at < count; at += kLanes<V>) body(V{}, at);
  }
}

// Reads `count` numbers, and nothing past them.
template <class V>
PGMJAX_INLINE V load_first(const Lane<V>* from, int count, Lane<V> fill) {
  [[maybe_unused]] const Mask<V> mask = first_lanes<V>(count);
  V x = splat<V>(fill);
#ifdef __AVX2__
  const auto* words = reinterpret_cast<const float*>(from);
  if constexpr (sizeof(V) == 16) {
    return mask ? bit_cast<V>(_mm_maskload_ps(words, bit_cast<__m128i>(mask))) : x;
  } else if constexpr (sizeof(V) == 32) {
    return mask ? bit_cast<V>(_mm256_maskload_ps(words, bit_cast<__m256i>(mask))) : x;
  }
#endif
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) {
    const auto used = static_cast<__mmask16>((1U << (count * sizeof(Lane<V>) / 4)) - 1);
    return bit_cast<V>(_mm512_mask_loadu_ps(bit_cast<__m512>(x), used, from));
  }
#endif
  PGMJAX_UNROLL
  for (int i = 0; i < kLanes<V>; ++i) {
    if (i < count) x[i] = from[i];
  }
  return x;
}

// Writes fewer numbers than a vector holds. Masked stores are slower than these few pieces.
template <class V>
PGMJAX_INLINE void store_first(Lane<V>* to, int count, V x) {
  const Lane<V>* from = lanes(&x);
  PGMJAX_UNROLL
  for (int piece = kLanes<V> / 2; piece > 0; piece /= 2) {
    if (count & piece) {
      std::memcpy(to, from, piece * sizeof *to);
      to += piece;
      from += piece;
    }
  }
}

}  // namespace pgmjax
