#include "failure.h"

#include <ggml.h>

#include <cstdio>
#include <utility>

#include "dispatcher.h"

namespace kvchat {
namespace {

thread_local bool trapArmed = false;

Failure classify(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const Failure& known) {
    return known;
  } catch (const std::bad_alloc&) {
    return {"OUT_OF_MEMORY", "llama.cpp ran out of memory"};
  } catch (const std::exception& other) {
    return {"NATIVE_FAILURE", other.what()};
  } catch (...) {
    return {"NATIVE_FAILURE", "llama.cpp failed without a reason"};
  }
}

}  // namespace

// Plain Node-API with statuses ignored: node-addon-api would throw inside a terminating worker.
napi_value toJavaScriptError(napi_env env, const std::exception_ptr& failure) {
  const Failure known = classify(failure);
  napi_value errorClass = nullptr, error = nullptr, arguments[2] = {};
  napi_get_reference_value(env, Dispatcher::of(env).errorClass, &errorClass);
  napi_create_string_utf8(env, known.code, NAPI_AUTO_LENGTH, &arguments[0]);
  napi_create_string_utf8(env, known.what(), NAPI_AUTO_LENGTH, &arguments[1]);
  napi_new_instance(env, errorClass, 2, arguments, &error);
  return error;
}

AssertionTrap::AssertionTrap(bool armed) : previous_(std::exchange(trapArmed, armed)) {}

AssertionTrap::~AssertionTrap() { trapArmed = previous_; }

void AssertionTrap::install() {
  ggml_set_abort_callback([](const char* message) {
    if (trapArmed) throw Failure("NATIVE_FAILURE", std::string("llama.cpp refused the input: ") + message);
    std::fprintf(stderr, "%s\n", message);
  });
}

}  // namespace kvchat
