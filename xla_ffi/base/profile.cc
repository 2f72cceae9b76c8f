#include "base/profile.h"

#include <atomic>
#include <mutex>
#include <utility>

namespace jaxint8 {
namespace {

std::atomic<bool> profiling{false};

struct Shared {
  std::mutex mutex;
  Profile profile;
};

Shared& TheProfile() {
  static auto* const shared = new Shared;  // XLA's threads may outlive static destructors.
  return *shared;
}

}  // namespace

void StartProfile() {
  StopProfile();
  profiling = true;
}

Profile StopProfile() {
  profiling = false;
  const std::lock_guard lock(TheProfile().mutex);
  return std::exchange(TheProfile().profile, {});
}

bool Profiling() { return profiling.load(std::memory_order_relaxed); }

void AddToProfile(std::string_view key, double seconds) {
  if (seconds == 0) return;
  const std::lock_guard lock(TheProfile().mutex);
  TheProfile().profile[std::string(key)] += seconds;
}

}  // namespace jaxint8
