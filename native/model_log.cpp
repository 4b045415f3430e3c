#include "model_log.h"

#include <llama.h>
#include <log.h>
#include <mtmd-helper.h>

#include <utility>

namespace kvchat {
namespace {

thread_local Log* threadLog = nullptr;
thread_local std::string threadErrors;

}  // namespace

void Log::install() {
  common_log_set_verbosity_thold(-1);
  const auto keep = [](ggml_log_level level, const char* line, void*) {
    constexpr size_t kEnough = 1 << 16;
    if (level == GGML_LOG_LEVEL_ERROR && threadErrors.size() < kEnough) threadErrors += line;
    if (!threadLog || !threadLog->enabled_ || level == GGML_LOG_LEVEL_DEBUG) return;
    std::lock_guard lock(threadLog->mutex_);
    threadLog->lines_ += line;
  };
  llama_log_set(keep, nullptr);
  mtmd_helper_log_set(keep, nullptr);
}

void Log::captureThisThread() { threadLog = this; }

std::string Log::take() {
  std::lock_guard lock(mutex_);
  return std::exchange(lines_, {});
}

std::string Log::errors() { return threadErrors.substr(0, threadErrors.find_last_not_of('\n') + 1); }

void Log::forgetErrors() { threadErrors.clear(); }

}  // namespace kvchat
