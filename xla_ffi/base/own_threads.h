// A pool for work outside XLA's programs, with a new thread for each task.
#pragma once

#include <future>
#include <vector>

#include "base/team.h"

namespace jaxint8 {

class OwnThreads final : public Pool {
 public:
  explicit OwnThreads(int threads) : threads_(threads) {}

  int Threads() override { return threads_; }
  void Schedule(std::function<void()> work) override {
    running_.push_back(std::async(std::launch::async, std::move(work)));
  }

 private:
  const int threads_;
  std::vector<std::future<void>> running_;  // Each waits for its thread when it is destroyed.
};

}  // namespace jaxint8
