// The thread team, its forecast of reads, scratch memory and the bounded cache.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <new>
#include <stdexcept>

#include "base/read_ahead.h"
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
  // On a busy machine a helper may leave just as the loop starts, so there are several tries.
  std::atomic<bool> met{false};
  for (int tries = 0; tries < 50 && !met; ++tries) {
    std::atomic<int> working{0};
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
    Team(pool, 3).Run(3, [&](int64_t, int) {
      if (++working == 3) met = true;
      while (!met && std::chrono::steady_clock::now() < end) std::this_thread::yield();
      --working;
    });
  }
  CHECK(met);
}

// Does with each task whatever the test says.
struct OddPool final : Pool {
  using Work = std::function<void()>;
  explicit OddPool(std::function<void(Work)> schedule) : schedule(std::move(schedule)) {}
  int Threads() override { return 4; }
  void Schedule(Work work) override { schedule(std::move(work)); }

  std::function<void(Work)> schedule;
};

void NoPoolCanHangATeam() {
  using Work = OddPool::Work;
  Work waiting = [] {};
  OddPool pools[] = {
      OddPool([](Work work) { work(); }),                    // On the caller.
      OddPool([](Work) {}),                                  // Never.
      OddPool([](Work work) { std::thread(work).join(); }),  // Elsewhere, blocking the caller.
      OddPool([&](Work work) { std::exchange(waiting, work)(); })};  // An older one on the caller.
  for (OddPool& pool : pools) {
    Team first(pool, 3), second(pool, 4);
    RunLoops(first, 20);
    RunLoops(second, 20);
  }
}

void TwoLeadersMayRunEachOthersHelpers() {
  std::promise<OddPool::Work> posted[2];
  const auto lead = [&](int own) {
    OddPool pool([&](OddPool::Work work) {
      posted[own].set_value(std::move(work));
      posted[1 - own].get_future().get()();
    });
    Team team(pool, 2);
    RunLoops(team, 20);
  };
  auto other = std::async(std::launch::async, lead, 1);
  lead(0);
}

void AHelperThatLeftIsAskedBack() {
  StalledPool pool;
  Team team(pool, 2);
  RunLoops(team, 3);
  std::thread(pool.queue[0]).join();
  RunLoops(team, 3);
  CHECK(pool.queue.size() == 2);
}

struct CountingPool final : Pool {
  int Threads() override { return 1; }
  void Schedule(std::function<void()> work) override { ++scheduled, inner.Schedule(work); }

  int scheduled = 0;
  ThreadPool inner{1};
};

// Under load a helper may miss many chances, so this asks for one in a long run.
void AHelperStaysForTheNextTeam() {
  CountingPool pool;
  bool stayed = false;
  for (int teams = 0; teams < 100000 && !stayed; ++teams) {
    const int before = pool.scheduled;
    {
      Team team(pool, 2);
      RunLoops(team, 4);
    }
    stayed = pool.scheduled == before;
    std::this_thread::yield();
  }
  CHECK(stayed);
}

void HelpersAreSummonedAheadOnlyOnce() {
  StalledPool pool;
  Team team(pool, 3), alone;
  team.SummonAll(), alone.SummonAll();
  CHECK(pool.queue.size() == 2);
  RunLoops(team, 4);
  CHECK(pool.queue.size() == 2);
}

void NoMoreThreadsThanTasks() {
  StalledPool pool;
  Team team(pool, 64);
  for (const size_t tasks : {1, 3, 2, 5}) {
    const size_t before = pool.queue.size();
    team.Run(tasks, [](int64_t, int) {});
    CHECK(pool.queue.size() == std::max(before, tasks - 1));
  }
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
  pool.capacity = 1000;
  Team team(pool, 4);
  RunLoops(team, 3);
  for (const auto& help : std::vector(pool.queue)) {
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
    RunLoops(team, 3);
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

void EachMemberStartsOnItsOwnShare() {
  StalledPool pool;
  const Team team(pool, 3);
  CHECK(team.FirstTaskOf(0, 10) == 0 && team.FirstTaskOf(1, 10) == 4);
  CHECK(team.FirstTaskOf(2, 10) == 7 && team.FirstTaskOf(3, 10) == 10);
  CHECK(team.FirstTaskOf(1, 2) == 1 && team.FirstTaskOf(2, 2) == 2);
}

// Reading n has 100 bytes from 1000 n on, and 30 from 1000 n + 500 on.
Reading NumberedReading(uintptr_t n) {
  Reading reading;
  reading.Add({1000 * n, 1000 * n + 100});
  reading.Add({7, 7});
  reading.Add({1000 * n + 500, 1000 * n + 530});
  return reading;
}

using Addresses = std::vector<uintptr_t>;

// Returns the beginning and the end of each run of bytes that the forecast still has to give.
Addresses TakeAll(ReadingForecast& forecast) {
  Addresses runs;
  for (AddressRange range; !(range = forecast.Take(16)).empty();) {
    CHECK(range.end - range.begin <= 16);
    if (runs.empty() || runs.back() != range.begin) runs.insert(runs.end(), 2, range.begin);
    runs.back() = range.end;
  }
  return runs;
}

void TheForecastKeepsItsLead() {
  ReadingForecast forecast;
  const auto after = [&](int n) {
    forecast.Start(NumberedReading(n), 200);
    return TakeAll(forecast);
  };
  for (const int n : {1, 2, 3, 4}) CHECK(after(n).empty());
  CHECK((after(1) == Addresses{2000, 2100, 2500, 2530, 3000, 3070}));
  CHECK((after(2) == Addresses{3070, 3100, 3500, 3530, 4000, 4070}));
  // A reading that was not predicted starts the forecast again, and is predicted next time.
  CHECK((after(4) == Addresses{1000, 1100, 1500, 1530, 2000, 2070}));
  CHECK((after(1) == Addresses{2070, 2100, 2500, 2530, 4000, 4070}));
}

void TheForecastNeverComesRoundAgain() {
  ReadingForecast forecast;
  for (const int n : {1, 1}) forecast.Start(NumberedReading(n), 1 << 20);
  CHECK(TakeAll(forecast).empty());
  for (const int n : {2, 1}) forecast.Start(NumberedReading(n), 1 << 20);
  forecast.Start({}, 1 << 20);
  CHECK((TakeAll(forecast) == Addresses{2000, 2100, 2500, 2530}));
}

void TheForecastForgetsWhenItIsFull() {
  for (const int extra : {0, 1}) {
    ReadingForecast forecast;
    for (int n = 1; n <= ReadingForecast::kMostReadings + extra; ++n) {
      forecast.Start(NumberedReading(n), 10);
    }
    forecast.Start(NumberedReading(1), 10);
    CHECK((TakeAll(forecast) == (extra ? Addresses{} : Addresses{2000, 2010})));
  }
}

// Nothing is mapped at these addresses, as after a model has been freed.
void ReadingAheadTouchesNoMemory() {
  std::thread([] {
    for (const int n : {1, 2, 1}) StartReading(NumberedReading(n), 1000);
    CHECK(ReadAhead() && ReadAhead() && !ReadAhead());
  }).join();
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
  NoPoolCanHangATeam();
  TwoLeadersMayRunEachOthersHelpers();
  AHelperThatLeftIsAskedBack();
  AHelperStaysForTheNextTeam();
  NoMoreThreadsThanTasks();
  HelpersAreSummonedAheadOnlyOnce();
  HelpersMayStartAfterTheEnd();
  HelpersMayJoinHalfway();
  RefusedSchedulingDismissesHelpers();
  ExceptionsReachTheCaller();
  TooManyTasksAreRefused();
  CallersMayFillThePool();
  EachMemberStartsOnItsOwnShare();
  TheForecastKeepsItsLead();
  TheForecastNeverComesRoundAgain();
  TheForecastForgetsWhenItIsFull();
  ReadingAheadTouchesNoMemory();
  ScratchBlocksNeverOverlap();
  TheCacheDropsTheLeastRecent();
  std::puts("ok: team, forecast, scratch and cache");
}
