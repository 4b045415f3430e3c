#include "devices.h"

#include <common.h>

#include "model_log.h"

namespace kvchat {
namespace {

std::string errorsInLoading;

Napi::Value startupErrors(const Call& call) { return Napi::String::New(call.Env(), errorsInLoading); }

Napi::Value physicalCores(const Call& call) {
  return Napi::Number::New(call.Env(), common_cpu_get_num_physical_cores());
}

Napi::Value cpuFeatures(const Call& call) {
  auto names = Napi::Array::New(call.Env());
  const auto list = cpuFunction<ggml_backend_feature*(ggml_backend_reg_t)>("ggml_backend_get_features");
  for (const auto* feature = list(nullptr); feature->name; ++feature) names[names.Length()] = feature->name;
  return names;
}

Napi::Value devices(const Call& call) {
  auto list = Napi::Array::New(call.Env());
  for (uint32_t index = 0; index < ggml_backend_dev_count(); ++index) {
    ggml_backend_dev_t device = ggml_backend_dev_get(index);
    size_t free = 0, total = 0;
    ggml_backend_dev_memory(device, &free, &total);
    const auto type = ggml_backend_dev_type(device);
    auto info = Napi::Object::New(call.Env());
    info["backend"] = ggml_backend_reg_name(ggml_backend_dev_backend_reg(device));
    info["description"] = ggml_backend_dev_description(device);
    info["isGpu"] = type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU;
    info["freeBytes"] = static_cast<double>(free);
    info["totalBytes"] = static_cast<double>(total);
    list[index] = info;
  }
  return list;
}

}  // namespace

void loadBackends([[maybe_unused]] Napi::Value folders) {
#ifdef GGML_BACKEND_DL
  forEach(folders, [](Napi::Value folder) { ggml_backend_load_all_from_path(text(folder).c_str()); });
#endif
  ggml_backend_dev_count();  // Starts the backends that are linked in.
  errorsInLoading = Log::errors();
  // With no backend registered, llama_backend_init would search the current directory for one.
  if (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) == nullptr) {
    throw Failure("ADDON_MISSING",
                  "No CPU backend (libggml-cpu-*) that suits this machine lies beside the addon");
  }
}

void defineDevices(Napi::Object exports) {
  define(exports, "startupErrors", startupErrors);
  define(exports, "physicalCores", physicalCores);
  define(exports, "cpuFeatures", cpuFeatures);
  define(exports, "devices", devices);
}

}  // namespace kvchat
