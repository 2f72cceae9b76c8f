// The thread team, scratch memory and the bounded cache.
#include <algorithm>
#include <atomic>
#include <future>
#include <new>
#include <stdexcept>

#include "base/recent.h"
#include "base/scratch.h"
#include "harness.h"

namespace jaxint8 {
namespace {

// A pool so busy that nothing starts until the test says so.
struct StalledPool final : Pool {
  int Threads() override { return 4; }
  void Schedule(std::function<void()> work) override {
    if (queue.size() == capacity) throw std::bad_alloc();
    queue.push_back(std::move(work));
  }

  size_t capacity = 4;
  std::vector<std::function<void()>> queue;
};

// The counters are plain, so ThreadSanitizer reports any ordering that the team fails to give.
void RunLoops(Team& team, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    std::vector<int> runs(round * 7 % 41), by_member(team.size());
    const auto body = [&](int64_t task, int member) {
      ++runs.at(task);
      ++by_member.at(member);
      if (task % 16 == 0) std::this_thread::yield();  // Lets helpers in, even on one core.
    };
    team.Run(runs.size(), body, round % 2 ? Order::kBackwards : Order::kForwards);
    for (const int count : runs) CHECK(count == 1);
  }
}

void EachTaskRunsOnce() {
  ThreadPool pool(4);
  for (const int size : {1, 2, 3, 5, 9}) {
    Team team(pool, size);
    RunLoops(team, 200);
  }
}

void HelpersTakePart() {
  ThreadPool pool(2);
  Team team(pool, 3);
  std::atomic<int> arrived{0};
  team.Run(3, [&](int64_t, int) {
    for (++arrived; arrived < 3;) std::this_thread::yield();
  });
}

void HelpersMayStartAfterTheEnd() {
  StalledPool pool;
  {
    Team team(pool, 4);
    RunLoops(team, 20);
  }
  for (const auto& help : pool.queue) help();
}

void HelpersMayJoinHalfway() {
  StalledPool pool;
  std::vector<std::future<void>> helpers;
  Team team(pool, 4);
  for (const auto& help : pool.queue) {
    RunLoops(team, 30);
    helpers.push_back(std::async(std::launch::async, help));
  }
  RunLoops(team, 30);
}

void RefusedSchedulingDismissesHelpers() {
  StalledPool pool;
  pool.capacity = 1;
  try {
    Team team(pool, 3);
    CHECK(false);
  } catch (const std::bad_alloc&) {
  }
  pool.queue[0]();
}

void ExceptionsReachTheCaller() {
  ThreadPool pool(3);
  Team team(pool, 4);
  for (int round = 0; round < 100; ++round) {
    try {
      team.Run(24, [&](int64_t task, int) {
        if (task % 8 == 0) std::this_thread::yield();
        if (task % (round % 24 + 1) == 0) throw std::runtime_error("failed");
      });
      CHECK(false);
    } catch (const std::runtime_error&) {
    }
    RunLoops(team, 3);
  }
}

void TooManyTasksAreRefused() {
  StalledPool pool;
  try {
    Team(pool, 2).Run(int64_t{1} << 31, [](int64_t, int) { CHECK(false); });
    CHECK(false);
  } catch (const std::invalid_argument&) {
  }
}

// XLA runs handlers on the very pool that they borrow.
void CallersMayFillThePool() {
  for (const int threads : {1, 2, 4}) {
    ThreadPool pool(threads);
    std::atomic<int> finished{0};
    const auto call = [&] {
      Team team(pool, 3);
      RunLoops(team, 10);
      ++finished;
    };
    std::vector<std::future<void>> outsiders;
    for (int i = 0; i < 8; ++i) {
      pool.Schedule(call);
      outsiders.push_back(std::async(std::launch::async, call));
    }
    while (finished < 16) std::this_thread::yield();
  }
}

void FillNestedBlocks(int depth, int64_t seed) {
  const int64_t count = (seed + depth) * 7919 % 5000;
  const Scratch<int> block(count);
  CHECK(reinterpret_cast<uintptr_t>(block.data()) % 64 == 0);
  std::fill_n(block.data(), count, depth);
  if (depth) FillNestedBlocks(depth - 1, seed);
  CHECK(std::count(block.data(), block.data() + count, depth) == count);
}

void ScratchBlocksNeverOverlap() {
  for (int seed = 0; seed < 40; ++seed) FillNestedBlocks(seed, seed);
}

void TheCacheDropsTheLeastRecent() {
  Recent<int, int, 2> cache;
  int made = 0;
  for (const int key : {1, 2, 1, 3, 1}) cache.Find(key, [&] { return ++made; });
  CHECK(made == 3 && cache.size() == 2);
  CHECK(cache.Find(2, [&] { return ++made; }) == 4);
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  EachTaskRunsOnce();
  HelpersTakePart();
  HelpersMayStartAfterTheEnd();
  HelpersMayJoinHalfway();
  RefusedSchedulingDismissesHelpers();
  ExceptionsReachTheCaller();
  TooManyTasksAreRefused();
  CallersMayFillThePool();
  ScratchBlocksNeverOverlap();
  TheCacheDropsTheLeastRecent();
  std::puts("ok: team, scratch and cache");
}
