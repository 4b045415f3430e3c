#pragma once

#include <functional>
#include <system_error>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace kvchat {

// Templates and grammars are parsed by recursion, and a thread's default stack is 128 KB on musl and 512 KB
// on macOS. On Windows, threads get the 8 MB that node.exe asks for.
#ifdef _WIN32
using DeepThread = std::thread;
#else
class DeepThread {
 public:
  explicit DeepThread(std::function<void()> work) : work_(std::move(work)) {
    const auto run = [](void* self) -> void* {
      static_cast<DeepThread*>(self)->work_();
      return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 << 20);
    const int status = pthread_create(&thread_, &attributes, run, this);
    pthread_attr_destroy(&attributes);
    if (status != 0) throw std::system_error(status, std::generic_category(), "Cannot start a thread");
  }
  DeepThread(const DeepThread&) = delete;

  void join() { pthread_join(thread_, nullptr); }

 private:
  std::function<void()> work_;
  pthread_t thread_;
};
#endif

}  // namespace kvchat
