#pragma once

#include <ggml-backend.h>

namespace kvchat {

// Streams that run together leave their cells interleaved, so saving one asks for thousands of small copies.
// Where each is a round trip to the device, this makes one copy serve all that lie close together.
void joinSmallCopies(ggml_backend_buffer_t buffer);

}  // namespace kvchat
