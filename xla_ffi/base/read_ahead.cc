#include "base/read_ahead.h"

#include <algorithm>

namespace jaxint8 {
namespace {

// So few that a waiting thread still notices new work at once.
constexpr int64_t kBytesAtOnce = 1024;

thread_local ReadingForecast forecast;

}  // namespace

void Reading::Add(AddressRange range) {
  if (!range.empty() && count < kMostRanges) ranges[count++] = range;
}

int64_t Reading::Bytes() const {
  int64_t bytes = 0;
  for (const AddressRange& range : ranges) bytes += range.end - range.begin;
  return bytes;
}

void ReadingForecast::Start(const Reading& reading, int64_t lead) {
  if (!reading.count) return;
  const int expected = After(latest_), found = FindOrAdd(reading);
  if (latest_ != kNone) entries_[latest_].next = found;
  latest_ = found, lead_ = lead;
  if (found == expected && whole_readings_ > 0 && found != entry_) {
    --whole_readings_, bytes_ -= entries_[found].reading.Bytes();
  } else {
    whole_readings_ = bytes_ = 0;
    MoveTo(After(found));
  }
  entries_[found].reading = reading;
}

AddressRange ReadingForecast::Take(int64_t bytes) {
  if (entry_ == kNone || bytes_ >= lead_) return {};
  const Reading& reading = entries_[entry_].reading;
  const AddressRange range = reading.ranges[range_];
  const uintptr_t begin = range.begin + offset_;
  const uintptr_t end = std::min<uintptr_t>(begin + std::min(bytes, lead_ - bytes_), range.end);
  offset_ += end - begin, bytes_ += end - begin;
  if (end == range.end) {
    offset_ = 0;
    if (++range_ == reading.count) ++whole_readings_, MoveTo(After(entry_));
  }
  return {begin, end};
}

int ReadingForecast::FindOrAdd(const Reading& reading) {
  const auto is_it = [&](const Entry& entry) {
    return entry.reading.ranges[0].begin == reading.ranges[0].begin;
  };
  if (const int expected = After(latest_); expected != kNone && is_it(entries_[expected])) {
    return expected;
  }
  const auto found = std::find_if(entries_.begin(), entries_.end(), is_it);
  if (found != entries_.end()) return found - entries_.begin();
  if (entries_.size() == kMostReadings) *this = {};
  entries_.push_back({reading});
  return entries_.size() - 1;
}

// Coming round to the latest reading means that everything has been taken.
void ReadingForecast::MoveTo(int entry) {
  entry_ = entry == latest_ ? kNone : entry;
  range_ = 0, offset_ = 0;
}

void StartReading(const Reading& reading, int64_t lead) { forecast.Start(reading, lead); }

bool ReadAhead() {
  const AddressRange range = forecast.Take(kBytesAtOnce);
  for (uintptr_t line = range.begin; line < range.end; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
  }
  return !range.empty();
}

}  // namespace jaxint8
