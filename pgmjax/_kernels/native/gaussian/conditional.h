// A Gaussian given some of its channels.
#pragma once

#include <cmath>
#include <vector>

#include "../simd.h"

namespace pgmjax::gaussian {

constexpr double kHalfLogTwoPi = 0.9189385332046727;

// Cholesky's elimination of the seen channels alone. It is kept while rows miss the same ones.
template <class T>
class Conditional {
 public:
  explicit Conditional(Index channels) : size_(channels), seen_(channels), gaps_(channels) {}

  // Returns the log-density of the channels of `x` that are not NaN.
  double observe(const T* x, const T* mean, const T* covariance) {
    bool same = covariance == covariance_;
    for (Index d = 0; d < size_; ++d) {
      same &= seen_[d] != std::isnan(x[d]);
      seen_[d] = !std::isnan(x[d]);
      gaps_[d] = seen_[d] ? double{x[d]} - mean[d] : 0;
    }
    if (!same) eliminate(covariance);
    double log_prob = log_peak_;
    for (Index pivot = 0; pivot < size_; ++pivot) {
      if (!seen_[pivot]) continue;
      const double* column = &matrix_[pivot * size_];
      const double z = gaps_[pivot] / column[pivot];
      log_prob -= z * z / 2;
      for (Index d = 0; d < size_; ++d) {
        if (remains(d, pivot)) gaps_[d] -= column[d] * z;
      }
    }
    return log_prob;
  }

  // For missing channels: the expected gap from the mean, and the covariance that is left.
  [[nodiscard]] double gap(Index d) const { return -gaps_[d]; }
  [[nodiscard]] double left(Index i, Index j) const { return matrix_[i * size_ + j]; }

 private:
  [[nodiscard]] bool remains(Index d, Index pivot) const { return d > pivot || !seen_[d]; }

  void eliminate(const T* covariance) {
    covariance_ = covariance;
    matrix_.assign(covariance, covariance + size_ * size_);
    log_peak_ = 0;
    for (Index pivot = 0; pivot < size_; ++pivot) {
      if (!seen_[pivot]) continue;
      double* column = &matrix_[pivot * size_];
      const double scale = std::sqrt(column[pivot]);
      log_peak_ -= std::log(scale) + kHalfLogTwoPi;
      for (Index d = 0; d < size_; ++d) column[d] /= scale;
      for (Index i = 0; i < size_; ++i) {
        if (!remains(i, pivot)) continue;
        for (Index j = 0; j < size_; ++j) matrix_[i * size_ + j] -= column[i] * column[j];
      }
    }
  }

  Index size_;
  std::vector<bool> seen_;
  std::vector<double> gaps_;
  std::vector<double> matrix_;
  const T* covariance_ = nullptr;
  double log_peak_ = 0;
};

}  // namespace pgmjax::gaussian
