// Tasks shared between the calling thread and XLA's pool.
#pragma once

#include <functional>

#include "simd.h"

namespace pgmjax {

// Kernels cut their work by its size alone, so that no result depends on the number of threads.
class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers() = default;
  Workers(Index threads, Schedule schedule) : threads_(threads), schedule_(std::move(schedule)) {}

  // Runs tasks 0 to count - 1, and throws what any of them threw. `cost` is a guess at their
  // arithmetic operations in all.
  void run(Index count, double cost, const std::function<void(Index)>& task) const;

  [[nodiscard]] Index threads() const { return threads_; }

 private:
  Index threads_ = 1;
  Schedule schedule_;
};

// While this lives, the thread takes subnormal numbers for zero, as XLA's own code does.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  std::uint64_t before_;
};

}  // namespace pgmjax
