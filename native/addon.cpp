#include <common.h>
#include <llama.h>

#include <mutex>

#include "arguments.h"
#include "dispatcher.h"

namespace kvchat {

void defineModel(Napi::Object exports);
void defineTokenizer(Napi::Object exports);
void defineTemplate(Napi::Object exports);
void defineSampler(Napi::Object exports);
void defineContext(Napi::Object exports);
void defineDecode(Napi::Object exports);
void defineSequence(Napi::Object exports);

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

Napi::Value initialize(const Call& call) {
  napi_create_reference(call.Env(), call[0], 1, &Dispatcher::of(call.Env()).errorClass);
  static std::once_flag once;
  std::call_once(once, [] {
    Log::install();
    AssertionTrap::install();
    // With no backend registered, llama_backend_init would search the current directory for one.
    if (ggml_backend_reg_count() == 0)
      throw Failure("NATIVE_FAILURE", "The addon was built without a backend");
    llama_backend_init();
  });
  return {};
}

Napi::Value close(const Call& call) {
  Dispatcher::of(call.Env()).close();
  return {};
}

Napi::Value physicalCores(const Call& call) {
  return Napi::Number::New(call.Env(), common_cpu_get_num_physical_cores());
}

Napi::Object load(Napi::Env env, Napi::Object exports) {
  Dispatcher::attach(env);
  define(exports, "initialize", initialize);
  define(exports, "close", close);
  define(exports, "physicalCores", physicalCores);
  for (auto defineGroup : {defineModel, defineTokenizer, defineTemplate, defineSampler, defineContext,
                           defineDecode, defineSequence}) {
    defineGroup(exports);
  }
  return exports;
}

}  // namespace

NODE_API_MODULE(kvchat, load)

}  // namespace kvchat
