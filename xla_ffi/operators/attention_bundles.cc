#include "operators/attention_bundles.h"

#include <algorithm>

#include "gemm/machine.h"

namespace jaxint8 {
namespace {

constexpr int64_t kMostBundleBytes = 128 << 10;  // Two fit in L2.

// Neighbouring parts whose rows alternate in memory, and so are fetched as whole rows.
struct Bundle {
  const Part *begin, *end;
  Upcoming rows[2];
};

Bundle BundleAt(const Attention& a, const Part* first, const Part* end) {
  Bundle bundle{first, first, {}};
  for (Upcoming* const rows = bundle.rows; bundle.end < end; ++bundle.end) {
    const Part& part = *bundle.end;
    const Upcoming own[] = {UpcomingRows(part.key_rows, part.keys.size(), a.sizes[kDepthAxis]),
                            UpcomingRows(part.value_rows, part.keys.size(), a.sizes[kValueAxis])};
    if (&part == first) {
      rows[0] = own[0], rows[1] = own[1];
      continue;
    }
    int64_t widths[2];
    for (int i = 0; i < 2; ++i) {
      const int64_t offset = own[i].data - rows[i].data;
      if (offset < 0 || offset > rows[i].width || own[i].rows != rows[i].rows) return bundle;
      widths[i] = std::max(rows[i].width, offset + own[i].width);
    }
    if ((widths[0] + widths[1]) * kPartKeys > kMostBundleBytes) return bundle;
    rows[0].width = widths[0], rows[1].width = widths[1];
  }
  return bundle;
}

// Pulls a bundle's rows from `first` on into cache, as four streams of loads. The CPU would drop
// prefetches that come all at once.
void LoadRows(const Bundle& bundle, int64_t first) {
  const int64_t rows = bundle.rows[0].rows, half = (rows - first) / 2;
  for (int64_t row = first; row + half < rows; ++row) {
    for (const Upcoming& own : bundle.rows) {
      const volatile char* const data = own.data + row * own.stride;
      for (int64_t n = 0; n < own.width; n += 64) void(data[n] + data[n + half * own.stride]);
    }
  }
}

}  // namespace

// Each part prefetches its share of the next bundle.
void AttendToParts(const Attention& a, const Part* begin, const Part* end) {
  if (begin == end) return;
  std::vector<ScoreBias> biases;
  AttentionJob job = JobAt(a, begin->head->at, biases);
  Bundle bundle = BundleAt(a, begin, end);
  for (int64_t fetched = 0; bundle.begin < end;) {
    LoadRows(bundle, fetched);
    const Bundle next = BundleAt(a, bundle.end, end);
    // The arithmetic hides the fetching of about two bytes for each element.
    fetched = next.rows[0].rows * 2 / BytesOf(a.keys.type);
    const int64_t share = CeilDiv(fetched, bundle.end - bundle.begin);
    Upcoming upcoming[] = {next.rows[0], next.rows[1]};
    for (const Part* part = bundle.begin; part < bundle.end; ++part) {
      if (!biases.empty()) {
        Position at = part->head->at;
        at[kKeyAxis] = part->keys.begin;
        job = JobAt(a, at, biases);
      }
      job.queries = part->head->queries, job.numbers = part->head->numbers;
      job.keys = part->key_rows, job.values = part->value_rows;
      job.key_count = part->keys.size(), job.allowed = part->allowed;
      job.out = {part->out, RowFloats(a), 1};
      const int64_t done = std::min((part - bundle.begin) * share, fetched);
      for (int i = 0; i < 2; ++i) {
        upcoming[i].data = next.rows[i].data + done * next.rows[i].stride;
        upcoming[i].rows = std::min(share, fetched - done);
      }
      job.upcoming = upcoming;
      ThisMachine().kernels->attend_part(job);
    }
    bundle = next;
  }
}

}  // namespace jaxint8
