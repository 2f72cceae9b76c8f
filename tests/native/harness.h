// What the native tests share: a check, and stand-ins for XLA's thread pool.
#pragma once

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/team.h"

#define CHECK(...) ::jaxint8::Check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

namespace jaxint8 {

inline char current_case[128];

inline void Check(bool condition, const char* text, const char* file, int line) {
  if (condition) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n%s\n", file, line, text, current_case);
  std::_Exit(1);
}

// Finishes its queue before it is destroyed.
class ThreadPool final : public Pool {
 public:
  explicit ThreadPool(int threads) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Serve(); });
  }

  ~ThreadPool() {
    for (size_t i = 0; i < threads_.size(); ++i) Schedule(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  int Threads() override { return threads_.size(); }

  void Schedule(std::function<void()> work) override {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    ready_.notify_one();
  }

 private:
  std::function<void()> Take() {
    std::unique_lock lock(mutex_);
    ready_.wait(lock, [this] { return !queue_.empty(); });
    auto work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  void Serve() {
    while (const auto work = Take()) work();
  }

  std::mutex mutex_;
  std::condition_variable ready_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::thread> threads_;
};

}  // namespace jaxint8
