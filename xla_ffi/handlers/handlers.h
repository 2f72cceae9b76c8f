// The XLA FFI entry points. They are stateless, and trust no size that they have not checked.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Error* JaxInt8Matmul(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Dense(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Experts(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8LogProb(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8TopK(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8AdjustedLogProb(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8AdjustedTopK(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8LookUp(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Lstm(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Gru(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Program(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Attention(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Retired(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Hold(XLA_FFI_CallFrame*);
XLA_FFI_Error* JaxInt8Threads(XLA_FFI_CallFrame*);
}
