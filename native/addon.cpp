#include <llama.h>

#include <mutex>

#include "arguments.h"
#include "devices.h"
#include "dispatcher.h"
#include "pool.h"

namespace kvchat {

void defineDevices(Napi::Object exports);
void defineModel(Napi::Object exports);
void defineTokenizer(Napi::Object exports);
void defineTemplate(Napi::Object exports);
void defineSampler(Napi::Object exports);
void defineContext(Napi::Object exports);
void defineDecode(Napi::Object exports);
void defineSequence(Napi::Object exports);
void defineProjector(Napi::Object exports);
void definePool(Napi::Object exports);
void defineChecksum(Napi::Object exports);

void define(Napi::Object exports, const char* name, Napi::Value (*function)(const Call&)) {
  const auto guarded = [function](const Call& call) -> Napi::Value {
    try {
      AssertionTrap trap;
      return function(call);
    } catch (...) {
      napi_throw(call.Env(), toJavaScriptError(call.Env(), std::current_exception()));
      return {};
    }
  };
  exports[name] = Napi::Function::New(exports.Env(), guarded, name);
}

namespace {

// (errorClass, backendFolders)
Napi::Value initialize(const Call& call) {
  napi_create_reference(call.Env(), call[0], 1, &Dispatcher::of(call.Env()).errorClass);
  static std::once_flag once;
  std::call_once(once, [&] {
    Log::install();
    AssertionTrap::install();
    loadBackends(call[1]);
    Pool::install();
    llama_backend_init();
  });
  return {};
}

Napi::Value close(const Call& call) {
  Dispatcher::of(call.Env()).close();
  return {};
}

Napi::Object load(Napi::Env env, Napi::Object exports) {
  Dispatcher::attach(env);
  define(exports, "initialize", initialize);
  define(exports, "close", close);
  for (auto defineGroup :
       {defineDevices, defineModel, defineTokenizer, defineTemplate, defineSampler, defineContext,
        defineDecode, defineSequence, defineProjector, definePool, defineChecksum}) {
    defineGroup(exports);
  }
  return exports;
}

}  // namespace

NODE_API_MODULE(kvchat, load)

}  // namespace kvchat
