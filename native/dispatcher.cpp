#include "dispatcher.h"

#include "failure.h"

namespace kvchat {

void Dispatcher::attach(Napi::Env env) {
  const auto self = std::make_shared<Dispatcher>();
  env.SetInstanceData(new std::shared_ptr<Dispatcher>(self));
  const auto onCompletion = [](napi_env env, napi_value, void*, void* job) {
    if (env != nullptr && !of(env).closing) of(env).settle(env, static_cast<Job*>(job));
  };
  napi_create_threadsafe_function(env, nullptr, nullptr, Napi::String::New(env, "kvchat"), 0, 1, nullptr,
                                  nullptr, nullptr, onCompletion, &self->completions_);
  napi_unref_threadsafe_function(env, self->completions_);
  // Hooks run in reverse, so this one comes before the completion queue is destroyed.
  env.AddCleanupHook([self] {
    self->close();
    self->jobs_.clear();
  });
}

Dispatcher& Dispatcher::of(napi_env env) {
  return **Napi::Env(env).GetInstanceData<std::shared_ptr<Dispatcher>>();
}

void Dispatcher::close() {
  closing = true;
  std::unique_lock lock(mutex_);
  drained_.wait(lock, [this] { return unfinished_ == 0; });
}

Job* Dispatcher::open(Napi::Env env, Job job) {
  auto owned = std::make_unique<Job>(std::move(job));
  Job* opened = owned.get();
  if (jobs_.empty()) napi_ref_threadsafe_function(env, completions_);
  jobs_.emplace(opened, std::move(owned));
  std::lock_guard lock(mutex_);
  ++unfinished_;
  return opened;
}

void Dispatcher::execute(Job* job) {
  try {
    AssertionTrap trap;
    if (!closing) job->number = job->work();
  } catch (...) {
    job->failure = std::current_exception();
  }
  napi_call_threadsafe_function(completions_, job, napi_tsfn_nonblocking);
  std::lock_guard lock(mutex_);
  --unfinished_;
  drained_.notify_all();
}

void Dispatcher::settle(napi_env env, Job* job) {
  const auto owned = jobs_.extract(job);
  if (jobs_.empty()) napi_unref_threadsafe_function(env, completions_);
  try {
    if (job->failure) std::rethrow_exception(job->failure);
    napi_resolve_deferred(env, job->deferred,
                          job->result ? job->result(env) : Napi::Number::New(env, job->number));
  } catch (...) {
    napi_reject_deferred(env, job->deferred, toJavaScriptError(env, std::current_exception()));
  }
}

Lane::Lane(Napi::Env env, std::shared_ptr<Log> log)
    : dispatcher_(Dispatcher::of(env).shared_from_this()),
      log_(std::move(log)),
      thread_([this] { serve(); }) {}

Lane::~Lane() {
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(nullptr);
  }
  wake_.notify_one();
  thread_.join();
}

Napi::Value Lane::run(Napi::Env env, Job job) {
  napi_value promise = nullptr;
  if (closing() || napi_create_promise(env, &job.deferred, &promise) != napi_ok) {
    throw Failure("DISPOSED", "The process is exiting");
  }
  job.place = places_;
  Job* opened = dispatcher_->open(env, std::move(job));
  {
    std::lock_guard lock(mutex_);
    queue_.push_back(opened);
  }
  wake_.notify_one();
  return {env, promise};
}

void Lane::serve() {
  log_->captureThisThread();
  for (;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [this] { return !queue_.empty(); });
    Job* job = queue_.front();
    queue_.pop_front();
    lock.unlock();
    if (job == nullptr) return;
    Log::forgetErrors();
    dispatcher_->execute(job);
  }
}

}  // namespace kvchat
