// Weighted moments of rows, about each state's own mean. The inputs are x and weights, and for
// correlated channels the current means and covariances, which stand in for missing channels.
#include "../call.h"
#include "columns.h"
#include "conditional.h"

namespace pgmjax {
namespace gaussian {
namespace {

constexpr Index kRows = 256;
constexpr Index kLeastRowsInAPart = 2048;
constexpr Index kMostParts = 64;
constexpr Index kMostPartialSums = Index{1} << 21;

// Sums for each state and channel. `squares` has a row for each if the channels are correlated.
struct Sums {
  std::vector<double> weights;
  std::vector<double> values;
  std::vector<double> squares;

  void add(const Sums& other) {
    for (auto field : {&Sums::weights, &Sums::values, &Sums::squares}) {
      auto from = (other.*field).begin();
      for (double& total : this->*field) total += *from++;
    }
  }
};

template <class T>
class Part {
 public:
  using V = Vector<T>;

  Part(const Call& call, Index example)
      : channels_(call.size(0, 1)),
        states_(call.size(1, 1)),
        rows_(call.input<T>(0, example)),
        row_weights_(call.input<T>(1, example)),
        means_(call.inputs.size() > 2 ? call.input<T>(2, example) : nullptr),
        covariances_(call.inputs.size() > 2 ? call.input<T>(3, example) : nullptr),
        x_(channels_),
        weights_(states_),
        gaps_(ceil_div(channels_, kTileRows) * kTileRows),
        scaled_(ceil_div(channels_, kTileRows) * kTileRows),
        conditional_(channels_) {}

  // Without `centres`, the weights and the totals of what is seen. With them, the moments.
  void add(Index first, Index last, const T* centres, Sums& sums) {
    for (; first < last; first += kRows) {
      first_ = first;
      count_ = std::min(kRows, last - first);
      vectors_ = ceil_div(count_, kChains * kLanes<V>) * kChains;
      x_.read(rows_ + first * channels_, count_);
      weights_.read(row_weights_ + first * states_, count_);
      const bool finite = x_.finite();
      for (Index k = 0; k < states_; ++k) {
        if (centres == nullptr) {
          finite ? add_totals(k, sums) : add_seen(k, sums);
        } else if (covariances_ == nullptr) {
          add_independent(k, centres, sums);
        } else {
          add_correlated(k, centres, finite, sums);
        }
      }
    }
  }

 private:
  static constexpr Index kChains = 4;
  static constexpr int kTileRows = 4;
  static constexpr int kTileColumns = 2;

  static PGMJAX_INLINE Mask<V> seen(V x) { return x <= kInfinity<T>; }

  // The sum of `term` over the chunk's vectors, in several chains so that none waits.
  template <class Term>
  PGMJAX_INLINE double sum_of(const Term& term) const {
    const Index vectors = vectors_;
    V sums[kChains] = {};
    for (Index v = 0; v < vectors; v += kChains) {
      PGMJAX_UNROLL
      for (Index c = 0; c < kChains; ++c) sums[c] += term(v + c);
    }
    return sum_across((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
  }

  void add_totals(Index k, Sums& sums) const {
    const V* weights = weights_[k];
    const double weight = sum_of([=](Index v) { return weights[v]; });
    for (Index d = 0, i = k * channels_; d < channels_; ++d, ++i) {
      sums.weights[i] += weight;
      sums.values[i] += sum_of([=, x = x_[d]](Index v) { return weights[v] * x[v]; });
    }
  }

  void add_seen(Index k, Sums& sums) const {
    const V* weights = weights_[k];
    for (Index d = 0, i = k * channels_; d < channels_; ++d, ++i) {
      const V* x = x_[d];
      sums.weights[i] += sum_of([=](Index v) { return seen(x[v]) ? weights[v] : V{}; });
      sums.values[i] += sum_of([=](Index v) { return seen(x[v]) ? weights[v] * x[v] : V{}; });
    }
  }

  void add_independent(Index k, const T* centres, Sums& sums) const {
    const V* weights = weights_[k];
    for (Index d = 0, i = k * channels_; d < channels_; ++d, ++i) {
      const auto gap = [x = x_[d], centre = centres[i]](Index v) {
        return seen(x[v]) ? x[v] - centre : V{};
      };
      sums.values[i] += sum_of([=](Index v) { return weights[v] * gap(v); });
      sums.squares[i] += sum_of([=](Index v) { return weights[v] * gap(v) * gap(v); });
    }
  }

  void add_correlated(Index k, const T* centres, bool finite, Sums& sums) {
    const V* weights = weights_[k];
    double* squares = &sums.squares[k * channels_ * channels_];
    for (Index d = 0; !finite && d < channels_; ++d) {
      for (Index v = 0; v < vectors_; ++v) gaps_[d][v] = x_[d][v] - centres[k * channels_ + d];
    }
    if (!finite) guess_missing(k, centres + k * channels_, squares);
    const double weight = sum_of([=](Index v) { return weights[v]; });
    for (Index d = 0, i = k * channels_; d < channels_; ++d, ++i) {
      const V* x = finite ? x_[d] : gaps_[d];
      const T centre = finite ? centres[i] : 0;
      sums.weights[i] += weight;
      sums.values[i] += sum_of([=, gaps = gaps_[d], scaled = scaled_[d]](Index v) {
        return scaled[v] = weights[v] * (gaps[v] = x[v] - centre);
      });
    }
    for (Index i = 0; i < channels_; i += kTileRows) {
      for (Index j = 0; j < std::min(i + kTileRows, channels_); j += kTileColumns) {
        add_tile(i, j, squares);
      }
    }
  }

  // Adds to the lower triangle.
  void add_tile(Index i, Index j, double* squares) const {
    V tile[kTileRows][kTileColumns] = {};
    for (Index v = 0; v < vectors_; ++v) {
      PGMJAX_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        PGMJAX_UNROLL
        for (int c = 0; c < kTileColumns; ++c) tile[r][c] += scaled_[i + r][v] * gaps_[j + c][v];
      }
    }
    PGMJAX_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      PGMJAX_UNROLL
      for (int c = 0; c < kTileColumns; ++c) {
        if (i + r >= channels_ || j + c > i + r) continue;
        squares[(i + r) * channels_ + j + c] += sum_across(tile[r][c])[0];
      }
    }
  }

  // A missing channel counts with its expected value, and with the covariance about that.
  void guess_missing(Index k, const T* centre, double* squares) {
    const T* mean = means_ + k * channels_;
    for (Index r = 0; r < count_; ++r) {
      const T* x = rows_ + (first_ + r) * channels_;
      if (std::none_of(x, x + channels_, [](T value) { return std::isnan(value); })) continue;
      conditional_.observe(x, mean, covariances_ + k * channels_ * channels_);
      const double weight = lanes(weights_[k])[r];
      for (Index i = 0; i < channels_; ++i) {
        if (!std::isnan(x[i])) continue;
        lanes(gaps_[i])[r] = conditional_.gap(i) + (double{mean[i]} - centre[i]);
        for (Index j = 0; j <= i; ++j) {
          if (std::isnan(x[j])) squares[i * channels_ + j] += weight * conditional_.left(i, j);
        }
      }
    }
  }

  Index channels_;
  Index states_;
  const T* rows_;
  const T* row_weights_;
  const T* means_;
  const T* covariances_;
  Columns<T, kRows> x_;
  Columns<T, kRows> weights_;
  Columns<T, kRows> gaps_;
  Columns<T, kRows> scaled_;
  Conditional<T> conditional_;
  Index first_ = 0;
  Index count_ = 0;
  Index vectors_ = 0;
};

template <class T>
void moments_of(const Call& call, Index example, const Workers& workers) {
  const Index rows = call.size(0, 0);
  const Index channels = call.size(0, 1);
  const Index entries = call.size(1, 1) * channels;
  const bool correlated = call.inputs.size() > 2;
  const Index squares = correlated ? entries * channels : entries;
  const Index room = std::clamp<Index>(kMostPartialSums / (squares + 1), 2, kMostParts);
  const Index parts = std::clamp<Index>(rows / kLeastRowsInAPart, 1, room);

  const auto pass = [&](const T* centres) {
    const std::vector<double> zeros(entries);
    std::vector<Sums> sums(parts, {zeros, zeros, std::vector<double>(centres ? squares : 0)});
    const double cost = static_cast<double>(rows) * static_cast<double>(8 * entries + squares);
    workers.run(parts, cost, [&](Index p) {
      Part<T>(call, example).add(rows * p / parts, rows * (p + 1) / parts, centres, sums[p]);
    });
    for (Index p = 1; p < parts; ++p) sums[0].add(sums[p]);
    return std::move(sums[0]);
  };

  const Sums seen = pass(nullptr);
  T* centres = call.output<T>(1, example);
  for (Index i = 0; i < entries; ++i) {
    const bool any = !(seen.weights[i] < 4 * std::numeric_limits<T>::min());
    const T otherwise = correlated ? call.input<T>(2, example)[i] : 0;
    centres[i] = any ? static_cast<T>(seen.values[i] / seen.weights[i]) : otherwise;
  }
  Sums found = pass(centres);
  for (Index row = 0; correlated && row < entries; ++row) {
    const Index i = row % channels;
    double* matrix = &found.squares[(row - i) * channels];
    for (Index j = 0; j < i; ++j) matrix[j * channels + i] = matrix[i * channels + j];
  }
  const auto write = [&](int output, const std::vector<double>& values) {
    std::copy(values.begin(), values.end(), call.output<T>(output, example));
  };
  write(0, correlated ? found.weights : seen.weights);
  write(2, found.values);
  write(3, found.squares);
}

template <class T>
void moments(const Call& call) {
  const Index examples = call.examples();
  if (examples < 2 * call.workers.threads()) {
    for (Index i = 0; i < examples; ++i) moments_of<T>(call, i, call.workers);
    return;
  }
  const Index entries = call.size(0, 0) * call.size(0, 1) * call.size(1, 1);
  call.workers.run(examples, 16.0 * static_cast<double>(examples * entries),
                   [&](Index i) { moments_of<T>(call, i, Workers()); });
}

}  // namespace
}  // namespace gaussian

void gaussian_moments(const Call& call) {
  call.float64 ? gaussian::moments<double>(call) : gaussian::moments<float>(call);
}

}  // namespace pgmjax
