#pragma once

#include <napi.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <string>

#include "failure.h"

namespace kvchat {

using Call = Napi::CallbackInfo;

// Exports `function`, turning every C++ exception and ggml assertion into a JavaScript error.
void define(Napi::Object exports, const char* name, Napi::Value (*function)(const Call&));

inline int32_t integer(Napi::Value value, const char* name, int64_t min, int64_t max = INT32_MAX) {
  const double number = value.IsNumber() ? value.As<Napi::Number>().DoubleValue() : NAN;
  if (number >= min && number <= max && number == std::floor(number)) return static_cast<int32_t>(number);
  const std::string received = value.IsNumber() ? value.ToString().Utf8Value() : "something else";
  throw Failure("INVALID_ARGUMENT", "Expected an integer from " + std::to_string(min) + " to " +
                                        std::to_string(max) + " for " + name + " but received " + received);
}

inline float real(Napi::Value value) { return value.As<Napi::Number>().FloatValue(); }
inline bool flag(Napi::Value value) { return value.As<Napi::Boolean>().Value(); }
inline std::string text(Napi::Value value) { return value.As<Napi::String>().Utf8Value(); }

template <typename Visit>
void forEach(Napi::Value list, Visit visit) {
  const auto array = list.As<Napi::Array>();
  for (uint32_t i = 0, length = array.Length(); i < length; ++i) visit(array.Get(i));
}

// A view of memory that JavaScript owns.
template <typename T>
struct Span {
  T* data;
  size_t size;
  T* begin() const { return data; }
  T* end() const { return data + size; }
};

template <typename T>
Span<T> span(Napi::Value value) {
  constexpr auto expected = std::is_same_v<T, float>     ? napi_float32_array
                            : std::is_same_v<T, int32_t> ? napi_int32_array
                                                         : napi_uint8_array;
  require(value.IsTypedArray() && value.As<Napi::TypedArray>().TypedArrayType() == expected,
          "Received the wrong kind of typed array");
  auto array = value.As<Napi::TypedArrayOf<T>>();
  return {array.Data(), array.ElementLength()};
}

// A handle is an external that shares ownership of a T. Jobs share it too, so neither disposal nor
// the garbage collector can free what another thread is using.
template <typename T>
using Handle = Napi::External<std::shared_ptr<T>>;

template <typename T>
const napi_type_tag* tagOf() {
  static const napi_type_tag tag = {0x6b7663686174, reinterpret_cast<uintptr_t>(&tag)};
  return &tag;
}

template <typename T>
Napi::Value wrap(Napi::Env env, std::shared_ptr<T> object) {
  auto handle = Handle<T>::New(env, new std::shared_ptr<T>(std::move(object)),
                               [](Napi::Env, std::shared_ptr<T>* owned) { delete owned; });
  handle.TypeTag(tagOf<T>());
  return handle;
}

// Resetting the result disposes the handle.
template <typename T>
std::shared_ptr<T>& unwrap(Napi::Value value) {
  if (!value.IsExternal() || !value.As<Handle<T>>().CheckTypeTag(tagOf<T>())) {
    throw Failure("INVALID_ARGUMENT", std::string("Expected a ") + T::kName);
  }
  auto& object = *value.As<Handle<T>>().Data();
  if (!object) throw Failure("DISPOSED", std::string("The ") + T::kName + " was disposed");
  return object;
}

template <typename T>
Napi::Value release(const Call& call) {
  unwrap<T>(call[0]).reset();
  return {};
}

// Like unwrap, for an object that serves one job at a time.
template <typename T>
std::shared_ptr<T> unwrapIdle(Napi::Value value) {
  auto object = unwrap<T>(value);
  if (object->busy) throw Failure("BUSY", std::string("The ") + T::kName + " is in use; await its last call");
  return object;
}

// Marks an object busy for as long as the returned pointer lives.
template <typename T>
std::shared_ptr<T> occupy(std::shared_ptr<T> object) {
  object->busy = true;
  return {object.get(), [object](T*) { object->busy = false; }};
}

}  // namespace kvchat
