#include "exit.h"

#include <cstdlib>
#include <list>
#include <mutex>

namespace kvchat {
namespace {

struct Survivors {
  std::mutex mutex;
  std::list<std::pair<std::weak_ptr<void>, std::function<void()>>> newestFirst;
};

// Never destroyed, since it is read while the process exits.
Survivors& survivors = *new Survivors;

[[maybe_unused]] void freeSurvivors() {
  std::lock_guard lock(survivors.mutex);
  for (const auto& [owner, free] : survivors.newestFirst) {
    if (const auto alive = owner.lock()) free();
  }
  survivors.newestFirst.clear();
}

}  // namespace

void freeAtExit([[maybe_unused]] std::weak_ptr<void> owner, [[maybe_unused]] std::function<void()> free) {
  // Windows has ended the other threads by then, and a thread pool would wait for them for ever.
#ifndef _WIN32
  std::lock_guard lock(survivors.mutex);
  survivors.newestFirst.remove_if([](const auto& entry) { return entry.first.expired(); });
  // Exit handlers run in reverse, so this one comes before those of the backend that has just been used.
  if (survivors.newestFirst.empty()) std::atexit(freeSurvivors);
  survivors.newestFirst.emplace_front(std::move(owner), std::move(free));
#endif
}

}  // namespace kvchat
