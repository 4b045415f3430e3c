#include "weights.h"

#include "../hook.h"
#include "../kernel.h"

#ifndef KVCHAT_HAS_PRODUCTS

bool kvchat::suitsWeightBuffer(const ggml_tensor*) { return false; }
bool kvchat::isPacked(const ggml_tensor*) { return false; }
static void addPacking(ggml_backend_buffer_i&) {}

#else

#include <future>
#include <thread>
#include <vector>

#include "../work.h"
#include "formats.h"

namespace {

constexpr size_t kBytesWorthAThread = 1 << 20;
constexpr unsigned kMaxPackingThreads = 8;

int blocksPerRow(const ggml_tensor* matrix) { return matrix->ne[0] / ggml_blck_size(matrix->type); }

// `row` counts through all of the tensor's matrices.
void restoreRow(const ggml_tensor* packed, int64_t row, char* out) {
  const char* panel = (const char*)packed->data + (row - row % kPanelRows) * packed->nb[1];
  withFormat(packed->type,
             [&](auto format) { format.restoreRow(panel, row % kPanelRows, blocksPerRow(packed), out); });
}

void setTensor(ggml_backend_buffer_t, ggml_tensor* tensor, const void* data, size_t offset, size_t size) {
  char* const target = (char*)tensor->data + offset;
  if (!kvchat::isPacked(tensor)) return void(memcpy(target, data, size));
  const size_t stride = tensor->nb[1], panelBytes = kPanelRows * stride;
  GGML_ASSERT(offset % panelBytes == 0 && size % panelBytes == 0);
  // Threads share the packing and, which takes longer, the first touch of each new page.
  const size_t cores = std::clamp(std::thread::hardware_concurrency(), 1u, kMaxPackingThreads);
  const int threads = std::clamp<size_t>(size / kBytesWorthAThread, 1, cores);
  const auto packShare = [&](int thread) {
    const int64_t panels = size / panelBytes, end = firstUnit(panels, thread + 1, threads);
    withFormat(tensor->type, [&](auto format) {
      for (int64_t panel = firstUnit(panels, thread, threads); panel < end; ++panel) {
        format.pack((const char*)data + panel * panelBytes, stride, kPanelRows, blocksPerRow(tensor),
                    target + panel * panelBytes);
      }
    });
  };
  std::vector<std::future<void> > helpers;
  for (int thread = 1; thread < threads; ++thread) helpers.push_back(std::async(packShare, thread));
  packShare(0);
  for (auto& helper : helpers) helper.get();
}

void getTensor(ggml_backend_buffer_t, const ggml_tensor* tensor, void* data, size_t offset, size_t size) {
  if (!kvchat::isPacked(tensor)) return void(memcpy(data, (const char*)tensor->data + offset, size));
  const size_t stride = tensor->nb[1];
  GGML_ASSERT(offset % stride == 0 && size % stride == 0);
  for (size_t done = 0; done < size; done += stride)
    restoreRow(tensor, (offset + done) / stride, (char*)data + done);
}

void addPacking(ggml_backend_buffer_i& buffer) {
  buffer.set_tensor = setTensor;
  buffer.get_tensor = getTensor;
}

bool keepsWholePanels(const ggml_tensor* view) {
  const size_t stride = view->view_src->nb[1], panelBytes = kPanelRows * stride;
  return view->ne[0] == view->view_src->ne[0] && view->nb[1] == stride && view->ne[1] % kPanelRows == 0 &&
         view->view_offs % panelBytes == 0 && view->nb[2] % panelBytes == 0 && view->nb[3] % panelBytes == 0;
}

// Many models use one matrix both to embed tokens and to score them. Looking rows up in the packed one
// saves a second copy of it.
bool takesLookup(const ggml_tensor* node) {
  return kvchat::isPacked(node->src[0]) && ggml_is_matrix(node->src[0]) && ggml_is_vector(node->src[1]);
}

size_t lookupBytes(const ggml_tensor* node, int threads) { return threads * node->src[0]->nb[1]; }

void lookUpRows(const ggml_compute_params* params, ggml_tensor* node) {
  const ggml_tensor *table = node->src[0], *rows = node->src[1];
  char* const restored = (char*)params->wdata + params->ith * table->nb[1];
  for (int64_t i = params->ith; i < rows->ne[0]; i += params->nth) {
    const int32_t row = *(const int32_t*)((const char*)rows->data + i * rows->nb[0]);
    GGML_ASSERT(row >= 0 && row < table->ne[1]);
    restoreRow(table, row, restored);
    ggml_get_type_traits(table->type)
        ->to_float(restored, (float*)((char*)node->data + i * node->nb[1]), table->ne[0]);
  }
}

}  // namespace

const kvchat::Kernel kvchat::kPackedRows = {takesLookup, lookupBytes, lookUpRows};

bool kvchat::isPacked(const ggml_tensor* tensor) {
  const ggml_tensor* whole = tensor->view_src ? tensor->view_src : tensor;
  return whole->buffer && whole->buffer->buft == kvchat_buffer_type() && hasFormat(whole->type) &&
         whole->ne[1] % kPanelRows == 0;
}

bool kvchat::suitsWeightBuffer(const ggml_tensor* node) {
  const ggml_tensor *weights = node->src[0], *other = node->src[1];
  if (!weights || !other || !hasFormat(weights->type)) return false;
  if (other->buffer && !ggml_backend_buffer_is_host(other->buffer)) return false;
  if (weights->view_src && isPacked(weights) && !keepsWholePanels(weights)) return false;
  // Models read their other tables in ways that the loader does not announce, so those stay out.
  const bool isLoaded = weights->data != nullptr;
  if (node->op == GGML_OP_GET_ROWS) return isLoaded || strcmp(weights->name, "token_embd.weight") == 0;
  return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) && other->type == GGML_TYPE_F32;
}

#endif

ggml_backend_buffer_type_i kvchat::weightBufferInterface() {
  ggml_backend_buffer_type_i type = {};
  type.get_name = [](ggml_backend_buffer_type_t) { return "CPU_KVCHAT"; };
  type.get_alignment = [](ggml_backend_buffer_type_t) { return size_t{64}; };
  type.alloc_buffer = [](ggml_backend_buffer_type_t self, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (buffer == nullptr) return buffer;
    buffer->buft = self;
    buffer->iface.cpy_tensor = nullptr;
    addPacking(buffer->iface);
    return buffer;
  };
  return type;
}
