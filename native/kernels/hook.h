#pragma once

#include "ggml-backend.h"

// The one entry point, which vendor/patches/kernels.patch adds to ggml-cpu's extra buffer types.
// ggml offers every node to those before it computes the node itself.
ggml_backend_buffer_type_t kvchat_buffer_type();
