// Log-densities of rows. The inputs are x, means and log scales, and for correlated channels the
// inverse factors and the covariances.
#include "../call.h"
#include "columns.h"
#include "conditional.h"

namespace pgmjax {
namespace gaussian {
namespace {

constexpr Index kRowsInATask = 2048;

template <class T>
class Densities {
 public:
  using V = Vector<T>;
  static constexpr Index kVectors = 4;
  static constexpr Index kRows = kVectors * kLanes<V>;

  Densities(const Call& call, Index example)
      : states_(call.size(1, 0)),
        channels_(call.size(1, 1)),
        means_(call.input<T>(1, example)),
        log_scales_(call.input<T>(2, example)),
        inverses_(call.inputs.size() > 3 ? call.input<T>(3, example) : nullptr),
        covariances_(call.inputs.size() > 3 ? call.input<T>(4, example) : nullptr),
        x_(channels_),
        gaps_(channels_ + 1),
        found_(states_),
        peaks_(states_),
        precisions_(states_ * channels_),
        conditional_(channels_) {
    for (Index k = 0; k < states_; ++k) {
      double peak = 0;
      for (Index i = k * channels_; i < (k + 1) * channels_; ++i) {
        peak -= log_scales_[i] + kHalfLogTwoPi;
        precisions_[i] = std::exp(-log_scales_[i]);
      }
      peaks_[k] = static_cast<T>(peak);
    }
  }

  void of(const T* rows, Index count, T* out) {
    x_.read(rows, count);
    const bool finite = x_.finite();
    for (Index k = 0; k < states_; ++k) {
      if (inverses_ != nullptr) {
        correlated(k);
      } else {
        finite ? independent<false>(k) : independent<true>(k);
      }
    }
    found_.write(out, count);
    if (!finite) mend(rows, count, out);
  }

 private:
  template <bool Gaps>
  void independent(Index k) {
    V sums[kVectors] = {};
    for (Index d = 0, i = k * channels_; d < channels_; ++d, ++i) {
      PGMJAX_UNROLL
      for (Index v = 0; v < kVectors; ++v) {
        const V x = x_[d][v];
        const V z = (x - means_[i]) * precisions_[i];
        const T constant = 2 * (log_scales_[i] + static_cast<T>(kHalfLogTwoPi));
        sums[v] += !Gaps ? z * z : x <= kInfinity<T> ? z * z + constant : V{};
      }
    }
    for (Index v = 0; v < kVectors; ++v) found_[k][v] = (Gaps ? 0 : peaks_[k]) - sums[v] / 2;
  }

  // Two rows of the triangular factor at a time.
  void correlated(Index k) {
    const Index channels = channels_;
    for (Index d = 0; d < channels; ++d) {
      const T mean = means_[k * channels + d];
      PGMJAX_UNROLL
      for (Index v = 0; v < kVectors; ++v) gaps_[d][v] = x_[d][v] - mean;
    }
    V sums[kVectors] = {};
    for (Index i = 0; i < channels; i += 2) {
      const bool paired = i + 1 < channels;
      const T* first = inverses_ + (k * channels + i) * channels;
      const T* second = paired ? first + channels : first;
      V z[2][kVectors] = {};
      for (Index j = 0; j < std::min(i + 2, channels); ++j) {
        PGMJAX_UNROLL
        for (Index v = 0; v < kVectors; ++v) {
          z[0][v] += gaps_[j][v] * first[j];
          z[1][v] += gaps_[j][v] * second[j];
        }
      }
      PGMJAX_UNROLL
      for (Index v = 0; v < kVectors; ++v) {
        sums[v] += z[0][v] * z[0][v];
        if (paired) sums[v] += z[1][v] * z[1][v];
      }
    }
    for (Index v = 0; v < kVectors; ++v) found_[k][v] = peaks_[k] - sums[v] / 2;
  }

  // Redoes the rows that hold an infinity, or that miss one of several correlated channels.
  void mend(const T* rows, Index count, T* out) {
    for (Index k = 0; k < states_; ++k) {
      for (Index r = 0; r < count; ++r) {
        const T* x = rows + r * channels_;
        const auto holds = [&](auto test) { return std::any_of(x, x + channels_, test); };
        if (holds([](T value) { return std::isinf(value); })) {
          out[r * states_ + k] = -kInfinity<T>;
        } else if (covariances_ != nullptr && holds([](T value) { return std::isnan(value); })) {
          const T* covariance = covariances_ + k * channels_ * channels_;
          out[r * states_ + k] = conditional_.observe(x, means_ + k * channels_, covariance);
        }
      }
    }
  }

  Index states_;
  Index channels_;
  const T* means_;
  const T* log_scales_;
  const T* inverses_;
  const T* covariances_;
  Columns<T, kRows> x_;
  Columns<T, kRows> gaps_;
  Columns<T, kRows> found_;
  Buffer<T> peaks_;
  Buffer<T> precisions_;
  Conditional<T> conditional_;
};

template <class T>
void log_probs(const Call& call) {
  const Index rows = call.size(0, 0);
  const Index states = call.size(1, 0);
  const Index channels = call.size(1, 1);
  const Index parts = ceil_div(rows, kRowsInATask);
  const Index each = states * (channels + 4) * (call.inputs.size() > 3 ? channels : 3);
  const double cost = static_cast<double>(call.examples() * rows) * static_cast<double>(each);
  call.workers.run(call.examples() * parts, cost, [&](Index task) {
    const Index example = task / parts;
    const Index first = task % parts * kRowsInATask;
    const Index last = std::min(first + kRowsInATask, rows);
    const T* x = call.input<T>(0, example);
    T* out = call.output<T>(0, example);
    Densities<T> densities(call, example);
    for (Index r = first; r < last; r += Densities<T>::kRows) {
      densities.of(x + r * channels, std::min(Densities<T>::kRows, last - r), out + r * states);
    }
  });
}

}  // namespace
}  // namespace gaussian

void gaussian_log_probs(const Call& call) {
  call.float64 ? gaussian::log_probs<double>(call) : gaussian::log_probs<float>(call);
}

}  // namespace pgmjax
