// The time that calls take inside a running program, for jaxint8.compare. It is off by default, and
// then costs one load for each call.
#pragma once

#include <chrono>
#include <map>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

namespace jaxint8 {

// Seconds, by what they were spent on.
using Profile = std::map<std::string, double, std::less<>>;

void StartProfile();
Profile StopProfile();
bool Profiling();
void AddToProfile(std::string_view key, double seconds);

// Splits a call's wall time `took` in proportion to `parts`, and calls credit(i, share) for each.
// The parts are measured on threads that overlap, so only their ratios count.
template <typename Credit>
void ShareOut(double took, const std::vector<double>& parts, const Credit& credit) {
  const double total = std::accumulate(parts.begin(), parts.end(), 0.0);
  for (size_t i = 0; total > 0 && i < parts.size(); ++i) credit(i, took * parts[i] / total);
}

class Stopwatch {
 public:
  // The seconds since the last lap, or 0 when no profile is being taken.
  double Lap() {
    if (!running_) return 0;
    const Clock::time_point before = last_;
    last_ = Clock::now();
    return std::chrono::duration<double>(last_ - before).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  const bool running_ = Profiling();
  Clock::time_point last_ = running_ ? Clock::now() : Clock::time_point();
};

}  // namespace jaxint8
