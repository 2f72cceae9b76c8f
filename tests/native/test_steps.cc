// Every line of the operation table on fenced buffers, at widths on either side of a vector.
// tests/program/test_ops.py checks their values over all of float32.
#include "fixtures.h"
#include "scalar_steps.h"

namespace jaxint8 {
namespace {

constexpr int64_t kRows = 3;
constexpr int64_t kWidths[] = {1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129};
constexpr float kUnwritten = 77;

// Rows with gaps between them, of which the last ends at the fence.
struct Spaced {
  Spaced(int64_t width, int64_t stride)
      : stride(stride), values(Random<float>((kRows - 1) * stride + width, -40, 40, 0.125f)) {}
  float At(int64_t row, int64_t n) const { return values[row * stride + n]; }

  int64_t stride;
  Array<float> values;
};

bool IsClose(double got, double wanted) {
  return got == wanted || (std::isnan(got) && std::isnan(wanted)) ||
         std::abs(got - wanted) < 3e-6 * (1 + std::abs(wanted));
}

// A line that scalar_steps.h lacks must at least give each value what it gives that value alone.
double Expected(const Operation& operation, const float* x) {
  if (const ScalarStep scalar = ScalarStepOf(operation.name)) return scalar(x[0], x[1], x[2]);
  float y;
  operation.run({{{x, 0, false}, {x + 1, 0, false}, {x + 2, 0, false}}, 1, 1, &y, 0});
  return y;
}

// Calls expected(row, n) for each value, and checks that the gaps are left alone.
template <typename Wanted>
void Run(const Operation& operation, RowJob job, int64_t rows, const Wanted& expected) {
  job.out_stride = job.columns + Between(0, 2);
  Array<float> out((rows - 1) * job.out_stride + job.columns, kUnwritten);
  job.out = out.data();
  operation.run(job);
  for (size_t i = 0; i < out.size(); ++i) {
    const int64_t row = i / job.out_stride, n = i % job.out_stride;
    CHECK(IsClose(out[i], n < job.columns ? expected(row, n) : kUnwritten));
  }
}

void CheckElementWise(const Operation& operation, int64_t width) {
  std::vector<Spaced> operands;
  RowJob job{{}, kRows, width, nullptr, 0};
  for (int i = 0; i < operation.operands; ++i) {
    const bool repeats = Between(0, 3) == 0;
    const int64_t own = repeats ? 1 : width;
    operands.emplace_back(own, Between(0, 3) ? own + Between(0, 2) : 0);
    job.operands[i] = {operands[i].values.data(), operands[i].stride, repeats};
  }
  Run(operation, job, kRows, [&](int64_t row, int64_t n) {
    float x[3] = {};
    for (int i = 0; i < operation.operands; ++i)
      x[i] = operands[i].At(row, job.operands[i].repeats ? 0 : n);
    return Expected(operation, x);
  });
}

void CheckWiderReach(const Operation& operation, int64_t width) {
  const ScalarStep combine = ScalarStepOf(operation.name);
  CHECK(combine != nullptr);
  const int64_t groups = Between(1, 3);
  const int64_t from = operation.reach == Reach::kRepeat  ? groups
                       : operation.reach == Reach::kPixel ? groups * width
                                                          : width;
  const int64_t to = operation.reach == Reach::kRepeat  ? groups * width
                     : operation.reach == Reach::kPixel ? groups
                                                        : width;
  const Spaced x(from, from + Between(0, 2)), start(to, 0);
  const RowJob job{{{x.values.data(), x.stride, false}, {start.values.data(), 0, false}},
                   kRows,
                   to,
                   nullptr,
                   0,
                   from};
  const bool is_total = operation.reach == Reach::kItem;
  Run(operation, job, is_total ? 1 : kRows, [&](int64_t row, int64_t n) -> double {
    if (operation.reach == Reach::kRepeat) return x.At(row, n / width);
    double y = is_total ? start.At(0, n) : x.At(row, n * width);
    for (int64_t i = 0; is_total && i < kRows; ++i) y = combine(y, x.At(i, n), 0);
    for (int64_t i = 1; !is_total && i < width; ++i) y = combine(y, x.At(row, n * width + i), 0);
    return y;
  });
}

// The last channel repeated, then all of them backwards and forwards.
void CheckTaking(const Operation& operation, int32_t width) {
  const Spaced x(width, width + Between(0, 2));
  const ChannelRun runs[] = {
      {width, 0, 2, width - 1, 0}, {width, 1, 2, width - 1, -1}, {width, 2 * width, 1, 0, 1}};
  const RowJob job{
      {{x.values.data(), x.stride, false}}, kRows, 3 * width, nullptr, 0, width, runs, runs + 3};
  Run(operation, job, kRows, [&](int64_t row, int64_t n) {
    return x.At(row, n >= 2 * width ? n - 2 * width : width - 1 - n % 2 * (n / 2));
  });
}

void HalvesComeBackUnchanged(const HalfKernels& kernels, bool is_bfloat16, int64_t width) {
  const Array<uint16_t> halves = Random<uint16_t>(kRows * width, 0, 0x7bff);
  Array<float> floats(halves.size());
  Array<uint16_t> back(halves.size());
  kernels.widen({{{reinterpret_cast<const float*>(halves.data()), width, false}},
                 kRows,
                 width,
                 floats.data(),
                 width});
  kernels.narrow({{{floats.data(), width, false}},
                  kRows,
                  width,
                  reinterpret_cast<float*>(back.data()),
                  width});
  for (size_t i = 0; i < halves.size(); ++i) CHECK(floats[i] == HalfValue(halves[i], is_bfloat16));
  CHECK(back == halves);
}

}  // namespace
}  // namespace jaxint8

int main() {
  using namespace jaxint8;
  const Kernels* const kernels = ThisMachine().kernels;
  CHECK(kernels != nullptr);
  for (const int64_t width : kWidths) {
    for (const Operation* own = kernels->operations; own < kernels->operations_end; ++own) {
      std::snprintf(current_case, sizeof current_case, "%s of width %d", own->name, int(width));
      own->reach == Reach::kElement ? CheckElementWise(*own, width)
      : own->reach == Reach::kTake  ? CheckTaking(*own, width)
                                    : CheckWiderReach(*own, width);
    }
    HalvesComeBackUnchanged(kernels->bfloat16, true, width);
    HalvesComeBackUnchanged(kernels->float16, false, width);
  }
  std::printf("ok: steps on %s\n", kernels->name);
}
