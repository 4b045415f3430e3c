#include "hook.h"

#include "ggml-impl.h"
#include "kernel.h"
#include "matrix/weights.h"
#include "traits.h"

namespace kvchat {
namespace {

class Traits final : public ggml::cpu::tensor_traits {
 public:
  explicit Traits(const Kernel& kernel) : kernel_(kernel) {}

  Traits* ifTaken(const ggml_tensor* node) { return kernel_.takes(node) ? this : nullptr; }

  // With kernels.patch, false makes ggml reserve what its own kernel needs as well, for the reference path.
  bool work_size(int threads, const ggml_tensor* node, size_t& bytes) override {
    if (kernel_.workBytes) bytes = kernel_.workBytes(node, threads);
    return false;
  }

  bool compute_forward(ggml_compute_params* params, ggml_tensor* node) override {
    if (params->use_ref && !isPacked(node->src[0])) return false;
    kernel_.compute(params, node);
    return true;
  }

 private:
  const Kernel& kernel_;
};

class Hook final : public ggml::cpu::extra_buffer_type {
 public:
  // Asked of nodes that have a weight in our buffer, and at load, to choose the weights that go there.
  bool supports_op(ggml_backend_dev_t, const ggml_tensor* node) override {
    if (!suitsWeightBuffer(node)) return false;
    // ggml's own kernels cannot read packed weights.
    return !isPacked(node->src[0]) || ggml_is_empty(node) || kernelFor(node) != nullptr;
  }

  ggml::cpu::tensor_traits* get_tensor_traits(const ggml_tensor* node) override {
    if (ggml_is_empty(node) || ggml_op_is_empty(node->op)) return nullptr;
    Traits* const kernel = kernelFor(node);
    // ggml does not ask supports_op about views. No architecture of the pinned llama.cpp fails this.
    if (node->src[0] && isPacked(node->src[0]) && !(kernel && suitsWeightBuffer(node))) {
      GGML_ABORT("%s cannot read the packed weights %s", ggml_op_name(node->op), node->src[0]->name);
    }
    return kernel;
  }

 private:
  Traits* kernelFor(const ggml_tensor* node) {
    switch (node->op) {
#ifdef KVCHAT_HAS_LANES
      case GGML_OP_FLASH_ATTN_EXT:
        return attention_.ifTaken(node);
      case GGML_OP_GATED_DELTA_NET:
        return deltaNet_.ifTaken(node);
      case GGML_OP_SSM_CONV:
        return convolution_.ifTaken(node);
      case GGML_OP_MUL:
        return rowScaling_.ifTaken(node);
      case GGML_OP_GLU:
        return gatedGelu_.ifTaken(node);
#endif
#ifdef KVCHAT_HAS_PRODUCTS
      case GGML_OP_MUL_MAT:
      case GGML_OP_MUL_MAT_ID:
        return product_.ifTaken(node);
      case GGML_OP_GET_ROWS:
        return packedRows_.ifTaken(node);
#endif
      default:
        return nullptr;
    }
  }

#ifdef KVCHAT_HAS_LANES
  Traits attention_{kAttention}, deltaNet_{kDeltaNet}, convolution_{kConvolution}, rowScaling_{kRowScaling},
      gatedGelu_{kGatedGelu};
#endif
#ifdef KVCHAT_HAS_PRODUCTS
  Traits product_{kProduct}, packedRows_{kPackedRows};
#endif
};

}  // namespace
}  // namespace kvchat

ggml_backend_buffer_type_t kvchat_buffer_type() {
  // Never freed: a model may still be computing while the process exits.
  static ggml_backend_buffer_type type = {
      kvchat::weightBufferInterface(), ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), new kvchat::Hook};
  return &type;
}
