// One handler call: its operands, read in order and checked, and its thread pool.
// An optional operand that is absent is passed as an empty array.
#pragma once

#include <cstdint>
#include <forward_list>
#include <initializer_list>
#include <new>
#include <string>

#include "base/profile.h"
#include "base/require.h"
#include "operators/product.h"
#include "xla/ffi/api/ffi.h"

namespace jaxint8 {

namespace ffi = xla::ffi;
using Dimensions = std::initializer_list<int64_t>;

enum class Panels { kForThisCpu, kDepthwise, kAny };

// Returns a checked view of one slice of stacked weights, whose dtype names their format.
Weights ViewWeights(const ffi::AnyBuffer& stack, int64_t slice, int64_t slices, WeightShape shape,
                    int64_t panel_width);

class Call final : public Pool {
 public:
  Call(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
       int32_t backend);

  int PoolThreads() const { return static_cast<int>(pool_.num_threads()); }
  int Threads() override { return WithinLimit(PoolThreads()); }
  void Schedule(std::function<void()> work) override { pool_.Schedule(std::move(work)); }
  // Estimates JAX's time to dispatch a call. It takes about a microsecond for each array, once a
  // call has flushed the caches.
  std::chrono::microseconds DispatchTime() override {
    return std::chrono::microseconds(operands_.size());
  }

  // Credits the time so far to the first INT8 weights that were read.
  void AddToProfile() { jaxint8::AddToProfile(profile_key_, stopwatch_.Lap()); }

  Backend backend() const { return backend_; }

  // Returns the next operand. It may be a slice of a stack: see jaxint8/_ops/slices.py.
  ffi::AnyBuffer Next(const char* name);
  // Reads a traced index, clamped as in `dynamic_slice`. `wrap` is added to a negative one first.
  int64_t Start(int64_t highest, int64_t wrap);
  ffi::AnyBuffer Operand(const char* name, size_t rank);
  const float* Floats(const char* name, Dimensions shape, bool optional = false);
  const int32_t* Ints(const char* name, Dimensions shape, bool optional = false);
  // Reads x, then the scales and zero points of an x that is already quantized.
  Rows InputRows();
  Weights PackedWeights(WeightShape shape, Panels panels = Panels::kForThisCpu);
  // Reads a product's weights, bias, range and smoothing.
  Product ProductOperands(WeightShape shape, Panels panels = Panels::kForThisCpu);

  ffi::AnyBuffer Result(size_t result) const;
  int64_t ResultSize(size_t result, size_t axis) const;
  float* FloatResult(size_t result, Dimensions shape) const;
  int32_t* IntResult(size_t result, Dimensions shape) const;

 private:
  ffi::AnyBuffer NextWhole(const char* name);

  ffi::ThreadPool pool_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  Backend backend_;
  size_t next_ = 0;
  std::forward_list<XLA_FFI_Buffer> slices_;
  Stopwatch stopwatch_;
  std::string_view profile_key_;
};

inline auto BindCall() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<int32_t>(
      "backend");
}

// Adapts body(call, attributes...) to BindCall(). No exception may reach XLA.
template <auto kBody, typename... Attributes>
ffi::Error Guarded(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   int32_t backend, Attributes... attributes) {
  try {
    Call call(pool, operands, results, backend);
    kBody(call, attributes...);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jaxint8: out of memory. Use a smaller batch."};
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxint8: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxint8: ") + error.what());
  }
}

}  // namespace jaxint8
