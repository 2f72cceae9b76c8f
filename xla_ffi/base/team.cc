#include "base/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/read_ahead.h"
#include "base/require.h"

namespace jaxint8 {
namespace {

using Clock = std::chrono::steady_clock;

// A helper that finds no work for this long gives its thread back to the pool.
constexpr auto kPatience = std::chrono::milliseconds(2);
// After a call, a helper waits for the next: about as long as waking it again would take, and as
// long as the pool needs to make another such call.
constexpr std::chrono::microseconds kLinger(60), kLongestLinger(600);
// A pool that keeps blocking the caller until its task ends is asked no more.
constexpr int kMostBlocked = 4;

thread_local int teams_led_here = 0;
std::atomic<int64_t> helped_loops{0};
std::atomic<int> thread_limit{0};

int64_t FirstOfShare(int64_t tasks, int64_t member, int64_t members) {
  return CeilDiv(tasks * member, std::min(members, tasks));
}

// Prefetches what this thread will read next, if that is known. Then it spins briefly, and then
// yields: the thread that we wait for may need this core.
class Backoff {
 public:
  void Wait() {
    if (ReadAhead()) return;
    if (spins_ == kSpinsBeforeYield) return std::this_thread::yield();
    if (++spins_ == kSpinsBeforeYield) yielding_since_ = Clock::now();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` takes no time on most cores.
#endif
  }

  bool OutOfPatience() const {
    return spins_ == kSpinsBeforeYield && Clock::now() - yielding_since_ > kPatience;
  }

 private:
  static constexpr int kSpinsBeforeYield = 256;
  int spins_ = 0;
  Clock::time_point yielding_since_;
};

// One member's unclaimed tasks. A single word holds all of it, so a claim that succeeds is
// always a claim on the current loop, however late the claimant is.
class alignas(64) TaskRange {
 public:
  static constexpr int64_t kMostTasks = (int64_t{1} << 31) - 1;

  void Assign(uint64_t begin, uint64_t end, Order order) {
    word_.store(begin | end << 31 | (order == Order::kBackwards ? kBackwards : 0),
                std::memory_order_release);
  }

  // Returns -1 when nothing is left.
  int64_t Claim(bool as_owner) {
    uint64_t word = word_.load(std::memory_order_relaxed);
    for (;;) {
      const int64_t begin = word & kMostTasks, end = word >> 31 & kMostTasks;
      if (begin == end) return -1;
      const bool from_front = as_owner != ((word & kBackwards) != 0);
      const uint64_t rest = from_front ? word + 1 : word - (uint64_t{1} << 31);
      if (word_.compare_exchange_weak(word, rest, std::memory_order_acquire,
                                      std::memory_order_relaxed)) {
        return from_front ? begin : end - 1;
      }
    }
  }

 private:
  static constexpr uint64_t kBackwards = uint64_t{1} << 62;
  std::atomic<uint64_t> word_{0};
};

// Where helpers wait between two calls, to be handed a post by the next team.
template <typename Post>
class Lobby {
 public:
  // Returns whether a helper was there to take it.
  bool Offer(const Post& post) {
    for (int i = 0; i < used_.load(std::memory_order_relaxed); ++i) {
      if (!seats_[i].Move(kWaiting, kClaimed)) continue;
      seats_[i].post = post;
      seats_[i].state.store(kCalled, std::memory_order_release);
      return true;
    }
    return false;
  }

  std::optional<Post> Wait(Clock::time_point until) {
    if (Clock::now() >= until) return std::nullopt;
    int at = 0;
    while (at < kSeats && !seats_[at].Move(kFree, kWaiting)) ++at;
    if (at == kSeats) return std::nullopt;
    for (int used = used_; used <= at && !used_.compare_exchange_weak(used, at + 1);) {
    }
    Seat& seat = seats_[at];
    for (Backoff backoff; seat.state.load(std::memory_order_acquire) != kCalled; backoff.Wait()) {
      if (Clock::now() >= until && seat.Move(kWaiting, kFree)) return std::nullopt;
    }
    Post post = std::move(seat.post);
    seat.state.store(kFree, std::memory_order_release);
    return post;
  }

 private:
  enum State { kFree, kWaiting, kClaimed, kCalled };
  static constexpr int kSeats = 256;

  struct alignas(64) Seat {
    bool Move(State from, State to) {
      return state.load(std::memory_order_relaxed) == from &&
             state.compare_exchange_strong(from, to);
    }

    std::atomic<State> state{kFree};
    Post post;
  };

  Seat seats_[kSeats];
  std::atomic<int> used_{0};
};

template <typename Post>
Lobby<Post>& TheLobby() {
  static auto* const lobby = new Lobby<Post>;  // XLA's threads may outlive static destructors.
  return *lobby;
}

}  // namespace

class Team::Board {
 public:
  Board(int size, Clock::duration linger) : ranges_(size), gone_(size), linger_(linger) {
    for (auto& gone : gone_) gone.store(true, std::memory_order_relaxed);
  }

  void Lead(int64_t tasks, const Loop& loop) {
    const int64_t size = std::min<int64_t>(ranges_.size(), tasks);
    loop_ = loop;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int64_t member = size - 1; member >= 0; --member) {
      ranges_[member].Assign(FirstOfShare(tasks, member, size),
                             FirstOfShare(tasks, member + 1, size), loop.order);
    }
    Work(0);
    for (Backoff backoff; unfinished_.load(std::memory_order_acquire) != 0;) backoff.Wait();
    if (failed_.load(std::memory_order_relaxed)) {
      failed_.store(false, std::memory_order_relaxed);
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

  // Returns until when the helper may wait for another team.
  Clock::time_point Help(int member) {
    Backoff backoff;
    while (!dismissed_.load(std::memory_order_acquire)) {
      if (Work(member)) {
        backoff = Backoff();
        helped_loops.fetch_add(1, std::memory_order_relaxed);
      } else if (backoff.OutOfPatience()) {
        gone_[member].store(true, std::memory_order_release);
        return {};
      } else {
        backoff.Wait();
      }
    }
    return dismissed_at_ + linger_;
  }

  // Cleared by the leader, and set again by a member that gives up waiting.
  std::atomic<bool>& Gone(int member) { return gone_[member]; }

  void Dismiss() {
    dismissed_at_ = Clock::now();
    dismissed_.store(true, std::memory_order_release);
  }

 private:
  bool Work(int member) {
    int64_t finished = 0;
    for (size_t offset = 0; offset < ranges_.size(); ++offset) {
      TaskRange& range = ranges_[(member + offset) % ranges_.size()];
      for (int64_t task; (task = range.Claim(offset == 0)) >= 0; ++finished) {
        try {
          loop_.call(loop_.body, task, member);
        } catch (...) {
          if (!failed_.exchange(true)) failure_ = std::current_exception();
        }
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
    return finished != 0;
  }

  std::vector<TaskRange> ranges_;
  std::vector<std::atomic<bool>> gone_;
  std::atomic<bool> dismissed_{false};
  Clock::time_point dismissed_at_;
  const Clock::duration linger_;
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
  alignas(64) Loop loop_{};
  std::atomic<int64_t> unfinished_{0};
};

void LimitThreads(int most) { thread_limit = most; }

int WithinLimit(int threads) {
  const int most = thread_limit.load(std::memory_order_relaxed);
  return most > 0 ? std::min(most, threads) : threads;
}

int64_t HelpedLoops() { return helped_loops; }

Team::Team(Pool& pool, int size) {
  if (size <= 1) return;
  board_ = std::make_shared<Board>(size, std::min(kLinger + pool.DispatchTime(), kLongestLinger));
  ++teams_led_here;
  pool_ = &pool;
  size_ = size;
}

Team::~Team() {
  if (!board_) return;
  board_->Dismiss();
  --teams_led_here;
}

int64_t Team::FirstTaskOf(int member, int64_t tasks) const {
  return FirstOfShare(tasks, member, size_);
}

void Team::Summon(int member) {
  board_->Gone(member) = false;
  using Post = std::pair<std::shared_ptr<Board>, int>;
  const Post first{board_, member};
  if (TheLobby<Post>().Offer(first)) return;
  pool_->Schedule([first] {
    if (teams_led_here) return;
    for (std::optional<Post> post = first; post;) {
      post = TheLobby<Post>().Wait(post->first->Help(post->second));
    }
  });
  blocked_ += board_->Gone(member);
}

void Team::SummonUpTo(int64_t members) {
  for (int member = 1; member < size_ && member < members && blocked_ < kMostBlocked; ++member) {
    if (board_->Gone(member)) Summon(member);
  }
}

void Team::Share(int64_t tasks, const Loop& loop) {
  Require(tasks <= TaskRange::kMostTasks, "the call needs ", tasks, " tiles. Split the batch.");
  SummonUpTo(tasks);
  board_->Lead(tasks, loop);
}

}  // namespace jaxint8
