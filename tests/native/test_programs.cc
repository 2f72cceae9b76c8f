// Programs on fenced buffers: against scalar arithmetic, in every home, and damaged at random.
// An argument multiplies the number of programs.
#include "program/chain.h"
#include "scalar_program.h"

// A damaged program may ask for any amount of memory, and must then get std::bad_alloc.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=64";
}

namespace jaxint8 {
namespace {

// How often the random programs reached what they are meant to.
int64_t homes[7], accepted, declined, part_writes, followers;

void Name(const char* test, int round) {
  std::snprintf(current_case, sizeof current_case, "%s %d", test, round);
  generator.seed(round * 7919 + 1), generator.discard(3);
}

template <typename Expected>
void CheckSomeValues(const RandomProgram& program, ScalarStage& scalar, const Buffer& b,
                     const Expected& expected) {
  const int64_t count = program.items * b.pixels * b.width;
  for (int64_t i = count - 1; i >= 0; i -= Between(1, 1 + count / 12)) {
    const Position at{i / b.width / b.pixels, i / b.width % b.pixels, i % b.width};
    scalar.size = 1;
    const double wanted = expected(at), got = scalar.Read(b, at);
    const double error = b.type == Type::kFloat32    ? 2e-5
                         : b.type == Type::kBfloat16 ? 0x1p-8 + 2e-5
                         : b.type == Type::kFloat16  ? 0x1p-11 + 2e-5
                                                     : 0;
    const bool overflows = b.type == Type::kFloat16 && std::abs(wanted) > 65504;
    if (overflows || std::abs(got - wanted) <= error * std::max(scalar.size, std::abs(wanted)))
      continue;
    std::fprintf(stderr, "storage %d [%d, %d, %d] is %g, not %g\n", int(b.place), int(at.item),
                 int(at.pixel), int(at.channel), got, wanted);
    CHECK(false);
  }
}

void CheckStages(const RandomProgram& program, const ProgramCall& call) {
  for (size_t i = 0; i < program.stages.size(); ++i) {
    const Stage& stage = program.stages[i];
    ScalarStage scalar(program, call, i);
    if (stage.out && stage.out->home != Home::kTile) {
      CheckSomeValues(program, scalar, *stage.out,
                      [&](Position at) { return scalar.OfEpilogue(at); });
    }
    for (const Step& step : stage.tail) {
      CheckSomeValues(program, scalar, *step.out,
                      [&](Position at) { return scalar.OfStep(step, at); });
    }
    followers += stage.head == Head::kCopy && stage.joins == Joins::kLoop;
    for (const bool own : scalar.accepted) ++(own ? accepted : declined);
    for (const CodeWrite& write : stage.writes) part_writes += write.to > 0 || write.first > 0;
  }
}

// Each result has all its channels written, and none of those beside them.
void CheckWhatIsWritten(const ProgramCall& call) {
  for (size_t i = 0; i < call.placed.size(); ++i) {
    const Buffer& b = call.placed[i];
    const char unwritten[] = {call.kUnwritten, call.kUnwritten, call.kUnwritten, call.kUnwritten};
    const int64_t bytes = b.ElementBytes(), count = call.arrays[i].size() / bytes;
    for (int64_t at = 0; at < count && b.type != Type::kSums; ++at) {
      const bool is_inside = at % b.stride >= b.first && at % b.stride < b.first + b.width;
      CHECK(is_inside == (std::memcmp(b.data + at * bytes, unwritten, bytes) != 0));
    }
  }
}

void ProgramsMatchScalarArithmetic(int first, int count, Backend backend, Pool& pool) {
  ThreadPool one(1);
  int inexact = 0;
  for (int round = first; round < first + count; ++round) {
    Name("program", round);
    const RandomProgram program(round % 3 ? 10 : 24);
    ProgramCall stored(program, true), planned(program, false);
    stored.Run(stored.numbers, backend, round % 2 ? pool : one);
    CheckWhatIsWritten(stored);
    CheckStages(program, stored);

    // Homes and threads change no bit. But an epilogue that writes only codes joins two factors,
    // whose rounding now and then moves a code by one.
    planned.Run(planned.numbers, backend, pool);
    bool only_codes = false, differs = false;
    for (size_t i = 0; i < program.storages.size(); ++i) {
      const Storage& own = program.storages[i];
      const Home home = planned.placed[i].home;
      ++homes[static_cast<int>(home)];
      only_codes |= own.is_coded && home == Home::kTile;
      differs |= home == Home::kResult && planned.arrays[i] != stored.arrays[i];
    }
    CHECK(only_codes || !differs);
    // Several threads take a chain in bands, and one takes so small an image stage by stage.
    const auto is_chained = [](const Stage& s) {
      return !s.RunsByRows() && s.joins == Joins::kSegment;
    };
    if (std::any_of(program.stages.begin(), program.stages.end(), is_chained)) {
      const auto by_several = planned.arrays;
      planned.Run(planned.numbers, backend, one);
      CHECK(planned.arrays == by_several);
    }
    inexact += differs;
  }
  CHECK(inexact <= 1 + count / 200);
}

// Thresholds are set close to what the images have, so that a single sample can turn the verdict.
void AnImageIsJudgedTheSameInParts() {
  int suited = 0;
  for (int round = 0; round < 2000; ++round) {
    Name("image", round);
    Window window;
    for (WindowAxis* axis : {&window.axes[1], &window.axes[2]}) {
      axis->size = Between(1, 14);
      if (OneIn(3)) axis->margin_before = Between(0, 2), axis->margin_after = Between(0, 2);
    }
    const int64_t pixels = window.Inputs(), channels = Any({1, 3, 70});
    const ImageCodes image{window, channels, {1, 128}};
    const Array<uint8_t> codes = Random<uint8_t>(pixels * channels, 0, 255);
    const UsualRange usual{-128, 127, 1.0f * Between(70, 90), 1.0f * Between(0, 12)};
    Tally all;
    for (int64_t first = 0, end; first < pixels; first = end) {
      Tally own;
      end = std::min(first + Between(1, 30), pixels);
      Samples(usual, image).Add(&codes[first * channels], first, end, own);
      all.Add(own);
    }
    const bool suits = Suits(usual, image, {-1, 1, 0}, codes.data());
    CHECK(suits == Suits(usual, image, {-1, 1, 0}, all));
    suited += suits;
  }
  CHECK(suited > 200 && suited < 1800);
}

void Damage(std::vector<int32_t>& numbers) {
  const int32_t other = numbers[Between(0, numbers.size() - 1)];
  const auto at = numbers.begin() + Between(0, numbers.size() - 1);
  const int32_t old = *at, small = Between(-1, 9);
  const int32_t near = old + Any<int64_t>({-8, -1, 1, 8});
  const int32_t value =
      Any<int32_t>({small, small, near, near, other, Any({INT32_MAX, INT32_MIN, 1 << 30})});
  switch (Between(0, 19)) {
    case 0: numbers.erase(at); break;
    case 1: numbers.insert(at, value); break;
    // A size that is changed wherever it occurs may still agree with itself.
    case 2:
    case 3: std::replace(numbers.begin(), numbers.end(), old, value); break;
    default: *at = value;
  }
}

[[maybe_unused]] void DamagedProgramsAreRefusedOrRun(int programs, Pool& pool) {
  int ran = 0, refused = 0;
  for (int round = 0; round < programs; ++round) {
    Name("damaged program", round);
    const RandomProgram program(4);
    ProgramCall call(program, false);
    for (int trial = 0; trial < 100; ++trial) {
      std::vector<int32_t> numbers = call.numbers;
      do Damage(numbers);
      while (OneIn(2));
      try {
        call.Run(numbers, Backend::kNative, pool);
        ++ran;
        if (OneIn(2)) call.numbers = numbers;  // So that harmless changes add up.
      } catch (const std::invalid_argument&) {
        ++refused;
      } catch (const std::bad_alloc&) {
        ++refused;
      }
    }
  }
  CHECK(ran > 5 * programs && refused > 5 * programs);
}

}  // namespace
}  // namespace jaxint8

int main(int arguments, char** values) {
  using namespace jaxint8;
  CHECK(ThisMachine().kernels != nullptr);
  const int times = arguments > 1 ? std::atoi(values[1]) : 1;
  ThreadPool pool(3);
  AnImageIsJudgedTheSameInParts();
  ProgramsMatchScalarArithmetic(0, 300 * times, Backend::kNative, pool);
  if (ThisMachine().onednn)
    ProgramsMatchScalarArithmetic(300 * times, 60 * times, Backend::kOneDnn, pool);
  CHECK(*std::min_element(homes, homes + 7) > 20 &&
        std::min({accepted, declined, part_writes, followers}) > 5);
  CHECK(HelpedLoops() > 0 && ChainsRun(/*kept=*/true) > 5 && ChainsRun(/*kept=*/false) > 2);
#if !defined(__SANITIZE_THREAD__)  // The buffers of a damaged program may overlap.
  DamagedProgramsAreRefusedOrRun(200 * times, pool);
#endif
  std::printf("ok: programs on %s\n", ThisMachine().kernels->name);
}
