#define XXH_INLINE_ALL
#include <hash/xxhash/xxhash.h>

#include "arguments.h"
#include "dispatcher.h"

namespace kvchat {
namespace {

// A thread of its own, so that checking one piece of KV state overlaps with copying another.
struct Checksummer {
  static constexpr const char* kName = "Checksummer";
  explicit Checksummer(Napi::Env env) : lane(env, std::make_shared<Log>(false)) {}
  Lane lane;
};

Napi::Value create(const Call& call) { return wrap(call.Env(), std::make_shared<Checksummer>(call.Env())); }

// (checksummer, bytes): the low 32 bits of their XXH3.
Napi::Value checksum(const Call& call) {
  const auto checksummer = unwrap<Checksummer>(call[0]);
  const auto work = [checksummer, bytes = span<uint8_t>(call[1])] {
    return static_cast<uint32_t>(XXH3_64bits(bytes.data, bytes.size));
  };
  return checksummer->lane.run(call.Env(), {work, nullptr, pin(call[1])});
}

}  // namespace

void defineChecksum(Napi::Object exports) {
  define(exports, "checksummerCreate", create);
  define(exports, "checksum", checksum);
}

}  // namespace kvchat
