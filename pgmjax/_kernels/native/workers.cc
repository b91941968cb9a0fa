#include "workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace pgmjax {
namespace {

// Waking a thread takes about as long as this many operations.
constexpr double kCostOfAThread = 5e5;
constexpr std::chrono::microseconds kWaitAwake{200};

#ifdef __SSE2__
constexpr std::uint64_t kFlush = 0x8040;
std::uint64_t control() { return _mm_getcsr(); }
void set_control(std::uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlush = 1 << 24;
std::uint64_t control() {
  std::uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_control(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
constexpr std::uint64_t kFlush = 0;
std::uint64_t control() { return 0; }
void set_control(std::uint64_t /*bits*/) {}
#endif

// The caller works too, and waits only for tasks that have begun, so a busy pool cannot block it.
// A helper that starts late finds no task left, and touches nothing but this.
class Queue {
 public:
  Queue(Index count, const std::function<void(Index)>& task) : count_(count), task_(&task) {}

  void work() {
    const FlushSubnormals flush;
    for (Index next = begun_++; next < count_; next = begun_++) {
      try {
        (*task_)(next);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        failure_ = std::current_exception();
      }
      if (++ended_ == count_) {
        const std::scoped_lock lock(mutex_);
        all_ended_.notify_one();
      }
    }
  }

  void wait() {
    const auto until = std::chrono::steady_clock::now() + kWaitAwake;
    while (ended_ < count_ && std::chrono::steady_clock::now() < until) {
    }
    std::unique_lock<std::mutex> lock(mutex_);
    all_ended_.wait(lock, [this] { return ended_ == count_; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  Index count_;
  const std::function<void(Index)>* task_;
  std::atomic<Index> begun_{0};
  std::atomic<Index> ended_{0};
  std::mutex mutex_;
  std::condition_variable all_ended_;
  std::exception_ptr failure_;
};

}  // namespace

void Workers::run(Index count, double cost, const std::function<void(Index)>& task) const {
  const auto worthwhile = static_cast<Index>(std::min(cost / kCostOfAThread, 1e6));
  const Index threads = std::min({threads_, count, worthwhile});
  if (threads <= 1) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  const auto queue = std::make_shared<Queue>(count, task);
  for (Index helper = 1; helper < threads; ++helper) schedule_([queue] { queue->work(); });
  queue->work();
  queue->wait();
}

FlushSubnormals::FlushSubnormals() : before_(control()) { set_control(before_ | kFlush); }

FlushSubnormals::~FlushSubnormals() { set_control(before_); }

}  // namespace pgmjax
