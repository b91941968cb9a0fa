// Working memory.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "simd.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace pgmjax {

// Touching fresh memory in small pages can cost more than the arithmetic that fills it.
inline void prefer_large_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#ifdef __linux__
  constexpr std::size_t kLargePage = std::size_t{1} << 21;
  if (bytes >= 2 * kLargePage && std::align(kLargePage, kLargePage, start, bytes) != nullptr) {
    madvise(start, bytes / kLargePage * kLargePage, MADV_HUGEPAGE);
  }
#endif
}

// An array that shares no cache line with another, and whose entries start undefined.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  // The allocator's own alignment is several times slower, which short sequences feel.
  explicit Buffer(Index size) : bytes_(new std::byte[size * sizeof(T) + 2 * kLine]), size_(size) {
    void* start = bytes_.get();
    std::size_t room = size * sizeof(T) + kLine;
    data_ = static_cast<T*>(std::align(kLine, size * sizeof(T), start, room));
    prefer_large_pages(data_, size * sizeof(T));
  }
  Buffer(Index size, T value) : Buffer(size) { std::fill_n(data_, size, value); }

  [[nodiscard]] T* data() const { return data_; }
  [[nodiscard]] Index size() const { return size_; }
  T& operator[](Index i) const { return data_[i]; }

 private:
  static constexpr std::size_t kLine = 64;
  std::unique_ptr<std::byte[]> bytes_;
  T* data_ = nullptr;
  Index size_ = 0;
};

// Sums of any number of terms. They pass to double precision before float32 can drift.
template <class V>
class Totals {
 public:
  Totals() = default;
  explicit Totals(Index size) : recent_(size, V{}) {}

  // Where to add, at most `additions` times to each entry.
  V* open(Index additions) {
    if (additions_ >= kMostAdditions) settle();
    additions_ += additions;
    return recent_.data();
  }

  V* close() {
    if (!settled_.empty()) {
      settle();
      std::copy(settled_.begin(), settled_.end(), lanes(recent_.data()));
    }
    return recent_.data();
  }

 private:
  static constexpr Index kMostAdditions = 256;

  void settle() {
    settled_.resize(recent_.size() * kLanes<V>);
    Lane<V>* recent = lanes(recent_.data());
    for (double& total : settled_) total += std::exchange(*recent++, 0);
    additions_ = 0;
  }

  Buffer<V> recent_;
  std::vector<double> settled_;
  Index additions_ = 0;
};

}  // namespace pgmjax
