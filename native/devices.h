#pragma once

#include <ggml-backend.h>

#include "arguments.h"

namespace kvchat {

// Registers the backends in these folders, unless they are built into the addon.
void loadBackends(Napi::Value folders);

// Looked up at run time, since the CPU backend may be a library of its own.
template <typename Function>
Function* cpuFunction(const char* name) {
  const auto cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
  return reinterpret_cast<Function*>(ggml_backend_reg_get_proc_address(cpu, name));
}

}  // namespace kvchat
