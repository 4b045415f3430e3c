#include "pool.h"

#include <ggml-backend-impl.h>
#include <llama-cparams.h>
#include <llama-io.h>
#include <llama-model.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "context.h"
#include "device_copies.h"
#include "pages.h"

// From large-pool.patch.
extern void (*llama_on_cache_buffer)(ggml_backend_buffer_t);

namespace kvchat {
namespace {

using pages::kGrain;
using pages::kHuge;

// Those of the context that this thread is making.
thread_local std::vector<ggml_tensor*>* cellTensors = nullptr;

char* roundUp(char* address, size_t grain) { return (char*)GGML_PAD((uintptr_t)address, grain); }
char* roundDown(char* address, size_t grain) { return address - (uintptr_t)address % grain; }
size_t reservedFor(size_t size) { return GGML_PAD(size, kHuge) + kHuge; }

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
  char* const start = pages::reserve(reservedFor(size));
  if (!start) return nullptr;
  ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(start, size);
  buffer->buft = type;
  buffer->iface.get_base = [](auto self) -> void* { return roundUp((char*)self->context, kHuge); };
  buffer->iface.free_buffer = [](auto self) {
    pages::unreserve((char*)self->context, reservedFor(self->size));
  };
  buffer->iface.clear = [](auto self, uint8_t value) {
    if (value == 0) return pages::reset((char*)self->context, reservedFor(self->size));
    std::memset(ggml_backend_buffer_get_base(self), value, self->size);
  };
  buffer->iface.init_tensor = [](auto, ggml_tensor* tensor) {
    const bool holdsCells = std::strstr(tensor->name, "k_l") || std::strstr(tensor->name, "v_l");
    if (cellTensors && holdsCells && !tensor->view_src) cellTensors->push_back(tensor);
    return GGML_STATUS_SUCCESS;
  };
  return buffer;
}

// Passed to llama.cpp as if to save the whole cache, it learns which addresses are in use.
struct Survey : llama_io_write_i {
  void write(const void*, size_t) override {}
  void write_tensor(ggml_tensor* tensor, size_t offset, size_t size) override {
    used.emplace((char*)tensor->data + offset, size);
  }
  size_t n_bytes() override { return 0; }

  std::map<char*, size_t> used;
};

// (model, options): the bytes that such a context's full cache would take on each device. It allocates none.
Napi::Value measure(const Call& call) {
  const llama_model& model = *unwrap<Model>(call[0])->llama;
  const llama_context_params wanted = readContextParams(call[1].As<Napi::Object>());
  llama_cparams params = {};
  params.n_ctx = params.n_ctx_seq = GGML_PAD(wanted.n_ctx, 256);
  params.n_seq_max = wanted.n_seq_max;
  params.n_ubatch = wanted.n_ubatch;
  params.n_rs_seq = llm_arch_supports_rs_rollback(model.arch) ? wanted.n_rs_seq : 0;
  params.kv_unified = params.flash_attn = params.offload_kqv = true;
  const llama_memory_ptr memory(model.create_memory(
      {wanted.type_k, wanted.type_v, wanted.swa_full, wanted.ctx_type, nullptr, /*no_alloc=*/true}, params));
  auto needs = Napi::Array::New(call.Env());
  if (!memory) return needs;
  for (const auto& [type, bytes] : memory->memory_breakdown()) {
    auto need = Napi::Object::New(call.Env());
    need["bytes"] = static_cast<double>(bytes);
    if (!ggml_backend_buft_is_host(type)) {
      size_t free = 0, total = 0;
      ggml_backend_dev_memory(ggml_backend_buft_get_device(type), &free, &total);
      need["freeOnDevice"] = static_cast<double>(free);
    }
    needs[needs.Length()] = need;
  }
  return needs;
}

// (context, cells)
Napi::Value expect(const Call& call) {
  unwrapIdle<Context>(call[0])->pool.expect(integer(call[1], "cells", 0));
  return {};
}

Napi::Value trim(const Call& call) {
  const auto context = occupy(unwrapIdle<Context>(call[0]));
  return context->lane.run(call.Env(), {[context] {
                             if (context->memory()) context->pool.trim(context->memory());
                             pages::trimHeap();
                             return 0;
                           }});
}

}  // namespace

void Pool::install() {
  static ggml_backend_buffer_type type = *ggml_backend_cpu_buffer_type();
  type.iface.alloc_buffer = allocate;
  type.iface.get_alignment = [](auto) { return kHuge; };
  llama_host_cache_buft = &type;
  llama_on_cache_buffer = joinSmallCopies;
}

llama_context* Pool::open(llama_model* model, const llama_context_params& params) {
  cellTensors = &tensors_;
  llama_context* const context = llama_init_from_model(model, params);
  cellTensors = nullptr;
  return context;
}

void Pool::expect(size_t cells) {
  for (const ggml_tensor* tensor : tensors_) {
    const size_t filled = std::min(cells * tensor->nb[1], ggml_nbytes(tensor)) / kHuge * kHuge;
    if (filled > 0) pages::preferHuge((char*)tensor->data, filled);
  }
}

void Pool::trim(llama_memory_t memory) {
  Survey survey;
  memory->state_write(survey);
  const auto resetBetween = [](char* from, char* to) {
    from = roundUp(from, kGrain), to = roundDown(to, kGrain);
    if (from < to) pages::reset(from, to - from);
  };
  for (const ggml_tensor* tensor : tensors_) {
    char *unused = (char*)tensor->data, *const end = unused + ggml_nbytes(tensor);
    for (auto run = survey.used.lower_bound(unused); run != survey.used.end() && run->first < end; ++run) {
      resetBetween(unused, run->first);
      unused = run->first + run->second;
    }
    resetBetween(unused, end);
  }
}

void definePool(Napi::Object exports) {
  define(exports, "poolMeasure", measure);
  define(exports, "poolExpect", expect);
  define(exports, "poolTrim", trim);
}

}  // namespace kvchat
