#pragma once

#include <functional>
#include <memory>

namespace kvchat {

// `process.exit` runs no finalizer, and Metal asserts at exit that its buffers have been freed. So whatever
// is still alive then is freed, the newest first. Call this once `owner` has allocated.
void freeAtExit(std::weak_ptr<void> owner, std::function<void()> free);

}  // namespace kvchat
