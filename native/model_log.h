#pragma once

#include <mutex>
#include <string>

namespace kvchat {

// llama.cpp's logger is global; this sorts its lines by the thread, and so the model, they came from.
class Log {
 public:
  explicit Log(bool enabled) : enabled_(enabled) {}
  static void install();

  void captureThisThread();
  std::string take();

  // What llama.cpp logged as errors during this thread's current job: the only reason it gives.
  static std::string errors();
  static void forgetErrors();

 private:
  const bool enabled_;
  std::mutex mutex_;
  std::string lines_;
};

}  // namespace kvchat
