#pragma once

// The buffer in which a model's matrices are kept packed (see panel.h).

#include "../integer_lanes.h"
#include "ggml-backend-impl.h"

// ggml's AMX kernels are left in charge of the processors that have them.
#if defined(KVCHAT_HAS_INTEGER_LANES) && !defined(__AMX_INT8__)
#define KVCHAT_HAS_PRODUCTS
#endif

namespace kvchat {

ggml_backend_buffer_type_i weightBufferInterface();

// Whether the node's first source may be kept in the buffer.
bool suitsWeightBuffer(const ggml_tensor* node);

// A matrix in the buffer is packed if it is made of whole panels. Any other keeps the file's layout.
bool isPacked(const ggml_tensor* tensor);

}  // namespace kvchat
