// Lets a waiting thread prefetch the weights that it is likely to read next.
//
// A step of decoding is bound by reading its weights, yet memory stands idle whenever threads wait:
// for each other, for a serial step, or for XLA's next call. No call knows the weights of the next
// one. But every step reads the same weights in the same order, so each thread remembers what
// followed what. The addresses are only ever prefetched, so one that has been freed does no harm.
#pragma once

#include <cstdint>
#include <vector>

namespace jaxint8 {

struct AddressRange {
  uintptr_t begin = 0, end = 0;

  bool empty() const { return begin >= end; }
};

// The memory that one thread reads in one parallel loop. Its first address identifies it.
struct Reading {
  static constexpr int kMostRanges = 3;  // Queries, keys and values share a loop.

  // Ignores an empty range, and any for which there is no room.
  void Add(AddressRange range);
  int64_t Bytes() const;

  AddressRange ranges[kMostRanges];
  int count = 0;
};

// Predicts a thread's next readings from those that followed its latest one last time.
class ReadingForecast {
 public:
  // A transformer block has four readings. A forecast that has seen more than this starts afresh.
  static constexpr int kMostReadings = 1024;

  // Records that `reading` begins, unless it is empty. Until the next one, Take stops once it is
  // `lead` bytes beyond this reading.
  void Start(const Reading& reading, int64_t lead);

  // Returns the next predicted bytes, at most `bytes` of them, or an empty range. While predictions
  // come true, it goes on from where it stopped, whatever readings have started since.
  AddressRange Take(int64_t bytes);

 private:
  static constexpr int kNone = -1;
  struct Entry {
    Reading reading;
    int next = kNone;
  };

  int After(int entry) const { return entry == kNone ? kNone : entries_[entry].next; }
  int FindOrAdd(const Reading& reading);
  void MoveTo(int entry);

  std::vector<Entry> entries_;
  int latest_ = kNone;
  // Where Take goes on.
  int entry_ = kNone, range_ = 0;
  uintptr_t offset_ = 0;
  // What has been taken beyond the latest reading.
  int64_t whole_readings_ = 0, bytes_ = 0;
  int64_t lead_ = 0;
};

// Starts a reading in the calling thread's forecast.
void StartReading(const Reading& reading, int64_t lead);

// Prefetches a few cache lines of the calling thread's forecast into L2. Returns whether it had
// any.
bool ReadAhead();

}  // namespace jaxint8
