#include "device_copies.h"

#include <ggml-backend-impl.h>

#include <cstring>
#include <vector>

namespace kvchat {
namespace {

// A bus moves about this much in the time of one round trip.
constexpr size_t kMaxGap = size_t{1} << 18;
constexpr size_t kMaxStretch = size_t{1} << 24;

// Calls `visit(first, end, stretch)` for each run of copies, with the device's bytes that the run spans. A
// copy with no neighbour goes to `alone`.
template <typename Visit, typename Alone>
void forEachStretch(const ggml_tensor* const* tensors, const size_t* offsets, const size_t* sizes,
                    size_t count, Visit visit, Alone alone) {
  std::vector<char> stretch;
  for (size_t first = 0, end; first < count; first = end) {
    const auto reach = [&](size_t i) { return offsets[i] + sizes[i]; };
    const auto follows = [&](size_t i) {
      return tensors[i] == tensors[first] && offsets[i] >= reach(i - 1) &&
             offsets[i] - reach(i - 1) <= kMaxGap && reach(i) - offsets[first] <= kMaxStretch;
    };
    for (end = first + 1; end < count && follows(end);) ++end;
    if (end == first + 1) {
      alone(first);
      continue;
    }
    stretch.resize(reach(end - 1) - offsets[first]);
    ggml_backend_tensor_get(tensors[first], stretch.data(), offsets[first], stretch.size());
    visit(first, end, stretch);
  }
}

}  // namespace

void joinSmallCopies(ggml_backend_buffer_t buffer) {
  if (ggml_backend_buffer_is_host(buffer)) return;
  if (buffer->iface.get_tensor_n || buffer->iface.set_tensor_n) return;
  buffer->iface.get_tensor_n = [](auto, auto tensors, auto data, auto offsets, auto sizes, size_t count) {
    const auto scatter = [&](size_t first, size_t end, const std::vector<char>& stretch) {
      for (size_t i = first; i < end; ++i)
        std::memcpy(data[i], &stretch[offsets[i] - offsets[first]], sizes[i]);
    };
    forEachStretch(tensors, offsets, sizes, count, scatter,
                   [&](size_t i) { ggml_backend_tensor_get(tensors[i], data[i], offsets[i], sizes[i]); });
  };
  buffer->iface.set_tensor_n = [](auto, auto tensors, auto data, auto offsets, auto sizes, size_t count) {
    const auto gather = [&](size_t first, size_t end, std::vector<char>& stretch) {
      for (size_t i = first; i < end; ++i)
        std::memcpy(&stretch[offsets[i] - offsets[first]], data[i], sizes[i]);
      ggml_backend_tensor_set(tensors[first], stretch.data(), offsets[first], stretch.size());
    };
    forEachStretch(tensors, offsets, sizes, count, gather,
                   [&](size_t i) { ggml_backend_tensor_set(tensors[i], data[i], offsets[i], sizes[i]); });
  };
}

}  // namespace kvchat
