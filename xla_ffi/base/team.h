// Parallel loops on a borrowed thread pool.
//
// The pool is XLA's and may be busy or have one thread, so blocking on scheduled work could
// deadlock. Instead the caller works too, and waits only for tasks that a helper has claimed.
// A pool may also drop a task, run it on the caller, or block the caller until it ends. So a helper
// never waits on a thread that leads a team, and anywhere else it waits only for a bounded time.
// When a team ends, its helpers wait a moment for the next one, and then go back to the pool.
// A member that waits prefetches its next weights meanwhile, as read_ahead.h describes.
// Each member starts on its own share of the tasks, which keeps it on the same weights from one
// loop to the next, and then takes from the far end of the others' shares.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

namespace jaxint8 {

class Pool {
 public:
  virtual int Threads() = 0;
  virtual void Schedule(std::function<void()> work) = 0;
  // Roughly the least time between this call and another like it.
  virtual std::chrono::microseconds DispatchTime() { return {}; }

 protected:
  ~Pool() = default;
};

enum class Order { kForwards, kBackwards };

// For the whole process. 0 lifts the limit.
void LimitThreads(int most);
int WithinLimit(int threads);

// How often a helper has done part of a loop, so that tests can tell that threads took part.
int64_t HelpedLoops();

class Team {
 public:
  // The calling thread alone.
  Team() = default;
  // The calling thread and up to `size - 1` helpers, which spin briefly between loops. None is
  // summoned until a loop has a task for it, or the caller asks.
  Team(Pool& pool, int size);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int size() const { return size_; }

  // Returns where a member's own share of a loop begins. It ends where the next member's begins.
  int64_t FirstTaskOf(int member, int64_t tasks) const;

  // Lets the helpers wake while the caller does something alone.
  void SummonAll() { SummonUpTo(size_); }

  // Calls body(task, member) once for each task, and rethrows the first exception.
  // `order` is the direction in which each member walks its share.
  template <typename Body>
  void Run(int64_t tasks, const Body& body, Order order = Order::kForwards) {
    if (size_ == 1 || tasks <= 1) {
      for (int64_t i = 0; i < tasks; ++i) body(order == Order::kForwards ? i : tasks - 1 - i, 0);
      return;
    }
    const auto call = [](const void* context, int64_t task, int member) {
      (*static_cast<const Body*>(context))(task, member);
    };
    Share(tasks, Loop{call, &body, order});
  }

 private:
  struct Loop {
    void (*call)(const void* body, int64_t task, int member);
    const void* body;
    Order order;
  };
  class Board;

  void Summon(int member);
  void SummonUpTo(int64_t members);
  void Share(int64_t tasks, const Loop& loop);

  Pool* pool_ = nullptr;
  int size_ = 1;
  int blocked_ = 0;               // How often a helper came and went before Schedule returned.
  std::shared_ptr<Board> board_;  // Shared, since a helper may start after the team has ended.
};

}  // namespace jaxint8
