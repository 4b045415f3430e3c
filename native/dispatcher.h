#pragma once

#include <napi.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "deep_thread.h"
#include "model_log.h"

namespace kvchat {

// One asynchronous call. It is made and destroyed on the JavaScript thread, with all that it captures.
struct Job {
  std::function<double()> work;                  // Runs on a lane; its result resolves the promise.
  std::function<Napi::Value(Napi::Env)> result;  // Optional: resolves with this instead.
  Napi::ObjectReference buffer;                  // Keeps alive the typed array that `work` uses.
  std::shared_ptr<void> place;                   // Counts towards its lane's load until the job is settled.
  napi_deferred deferred = nullptr;
  double number = 0;
  std::exception_ptr failure;
};

// Brings finished jobs back to one JavaScript environment (the main thread or a worker).
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  static void attach(Napi::Env env);
  static Dispatcher& of(napi_env env);

  // Interrupts running jobs and waits for them, so that the process or worker can end safely.
  void close();

  napi_ref errorClass = nullptr;
  std::atomic<bool> closing{false};

 private:
  friend class Lane;
  Job* open(Napi::Env env, Job job);
  void execute(Job* job);
  void settle(napi_env env, Job* job);

  napi_threadsafe_function completions_ = nullptr;
  std::unordered_map<Job*, std::unique_ptr<Job>> jobs_;
  std::mutex mutex_;
  std::condition_variable drained_;
  size_t unfinished_ = 0;
};

// A persistent thread that runs jobs in order. A job must share ownership of its lane's owner.
class Lane {
 public:
  Lane(Napi::Env env, std::shared_ptr<Log> log);
  ~Lane();

  Napi::Value run(Napi::Env env, Job job);
  bool closing() const { return dispatcher_->closing; }
  long load() const { return places_.use_count() - 1; }

 private:
  void serve();

  std::shared_ptr<Dispatcher> dispatcher_;
  std::shared_ptr<Log> log_;
  const std::shared_ptr<void> places_ = std::make_shared<char>();
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Job*> queue_;  // Null ends the thread.
  DeepThread thread_;
};

inline Napi::ObjectReference pin(Napi::Value buffer) { return Napi::Persistent(buffer.As<Napi::Object>()); }

}  // namespace kvchat
