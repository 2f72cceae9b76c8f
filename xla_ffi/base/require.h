// Native code reports a fault by throwing. Handlers turn the exception into an XLA error.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jaxint8 {

template <typename... Parts>
[[noreturn]] void Reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Reject(parts...);
}

}  // namespace jaxint8
