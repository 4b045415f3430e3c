// The convolution over the last four tokens that comes before a recurrent layer, with channels along the
// lanes.

#include "../lanes.h"

#ifdef KVCHAT_HAS_LANES

#include "../kernel.h"
#include "../work.h"

namespace {

constexpr int kTaps = 4;

bool takes(const ggml_tensor* node) {
  const ggml_tensor *inputs = node->src[0], *taps = node->src[1];
  return inputs->type == GGML_TYPE_F32 && taps->type == GGML_TYPE_F32 && taps->ne[0] == kTaps &&
         node->ne[0] % kLanes == 0 && inputs->nb[0] == sizeof(float) && taps->nb[0] == sizeof(float);
}

void compute(const ggml_compute_params* params, ggml_tensor* node) {
  const ggml_tensor *inputs = node->src[0], *taps = node->src[1];
  const int64_t vectors = node->ne[0] / kLanes;
  forOwnShare(params, vectors * node->ne[2], [&](int64_t unit) {
    const int64_t channel = unit % vectors * kLanes, sequence = unit / vectors;
    const char* const first = (const char*)inputs->data + channel * inputs->nb[1] + sequence * inputs->nb[2];
    Vec weights[kTaps], window[kTaps];
    transpose([&](int lane) { return (const char*)taps->data + (channel + lane) * taps->nb[1]; }, weights);
    for (int64_t token = 0; token < node->ne[1]; ++token) {
      transpose([&](int lane) { return first + lane * inputs->nb[1] + token * sizeof(float); }, window);
      Vec sum = splat(0);
      KVCHAT_UNROLL for (int tap = 0; tap < kTaps; ++tap) sum = mulAdd(sum, window[tap], weights[tap]);
      store((float*)((char*)node->data + token * node->nb[1] + sequence * node->nb[2]) + channel, sum);
    }
  });
}

}  // namespace

const kvchat::Kernel kvchat::kConvolution = {takes, nullptr, compute};

#endif
