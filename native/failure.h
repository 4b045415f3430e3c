#pragma once

#include <napi.h>

#include <exception>
#include <stdexcept>
#include <string>

namespace kvchat {

// Reaches JavaScript as a KvchatError with this code. Safe to throw on any thread.
struct Failure : std::runtime_error {
  Failure(const char* code, const std::string& message) : std::runtime_error(message), code(code) {}
  const char* code;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Failure("INVALID_ARGUMENT", message);
}

// Null when the environment is being torn down and can run no JavaScript.
napi_value toJavaScriptError(napi_env env, const std::exception_ptr& failure);

// While one is alive, a failed ggml assertion on this thread throws instead of ending the process.
// It must be lifted around graph computation, where other threads would wait at a barrier forever.
class AssertionTrap {
 public:
  explicit AssertionTrap(bool armed = true);
  ~AssertionTrap();
  static void install();

 private:
  bool previous_;
};

}  // namespace kvchat
