#pragma once

// Plain and mixture-of-experts products both come down to batches: one matrix, and the tokens that use it.

#include <algorithm>
#include <utility>

#include "../work.h"

namespace {

// The sums of a batch's tokens, for one panel, stay in the nearest cache.
constexpr int kMaxBatchTokens = 96;

struct Batch {
  const char* weights;
  int32_t firstUse, tokens;
};

// A use is one row of the result: the row of the inputs that it comes from, and its address.
class Batches {
 public:
  Batches(const ggml_tensor* node, WorkBuffer& buffer) : node_(node) {
    const int64_t uses = ggml_nrows(node),
                  matrices = isRouted() ? node->src[0]->ne[2] : node->ne[2] * node->ne[3];
    list_ = buffer.take<Batch>(matrices + uses / kMaxBatchTokens);
    inputs_ = buffer.take<int32_t>(uses);
    outputs_ = buffer.take<float*>(uses);
    nextUse_ = buffer.take<int32_t>(isRouted() ? matrices : 0);
  }

  // One thread calls this, and a barrier must follow it. Returns the number of batches.
  int64_t fill() const { return (isRouted() ? fillByExpert() : fillInOrder()) - list_; }

  const Batch& operator[](int64_t index) const { return list_[index]; }
  const int32_t* inputsOf(const Batch& batch) const { return inputs_ + batch.firstUse; }
  float* const* outputsOf(const Batch& batch) const { return outputs_ + batch.firstUse; }

 private:
  bool isRouted() const { return node_->op == GGML_OP_MUL_MAT_ID; }

  float* resultRow(int64_t i1, int64_t i2, int64_t i3) const {
    return (float*)((char*)node_->data + i1 * node_->nb[1] + i2 * node_->nb[2] + i3 * node_->nb[3]);
  }

  Batch* append(Batch* end, int64_t i2, int64_t i3, int firstUse, int tokens) const {
    const ggml_tensor* weights = node_->src[0];
    const char* matrix = (const char*)weights->data + i2 * weights->nb[2] + i3 * weights->nb[3];
    for (int left = divideUp(tokens, kMaxBatchTokens); left > 0; --left) {
      const int size = tokens / left;
      *end++ = {matrix, firstUse, size};
      firstUse += size;
      tokens -= size;
    }
    return end;
  }

  Batch* fillInOrder() const {
    const ggml_tensor* weights = node_->src[0];
    const int64_t repeats2 = node_->ne[2] / weights->ne[2], repeats3 = node_->ne[3] / weights->ne[3];
    Batch* end = list_;
    int use = 0;
    for (int64_t i3 = 0; i3 < node_->ne[3]; ++i3) {
      for (int64_t i2 = 0; i2 < node_->ne[2]; ++i2) {
        end = append(end, i2 / repeats2, i3 / repeats3, use, node_->ne[1]);
        for (int64_t token = 0; token < node_->ne[1]; ++token, ++use) {
          inputs_[use] = use;
          outputs_[use] = resultRow(token, i2, i3);
        }
      }
    }
    return end;
  }

  // A counting sort of every token's choices. The expert -1 stands for none, and gives zeros.
  Batch* fillByExpert() const {
    const ggml_tensor* choices = node_->src[2];
    const auto forEachChoice = [&](auto visit) {
      for (int64_t token = 0; token < choices->ne[1]; ++token) {
        for (int64_t slot = 0; slot < choices->ne[0]; ++slot) {
          visit(
              *(const int32_t*)((const char*)choices->data + slot * choices->nb[0] + token * choices->nb[1]),
              slot, token);
        }
      }
    };
    const int64_t experts = node_->src[0]->ne[2], inputsPerToken = node_->src[1]->ne[1];
    std::fill_n(nextUse_, experts, 0);
    forEachChoice([&](int32_t expert, int64_t, int64_t) {
      GGML_ASSERT(expert >= -1 && expert < experts);
      if (expert >= 0) ++nextUse_[expert];
    });
    Batch* end = list_;
    for (int expert = 0, firstUse = 0; expert < experts; ++expert) {
      const int tokens = std::exchange(nextUse_[expert], firstUse);
      end = append(end, expert, 0, firstUse, tokens);
      firstUse += tokens;
    }
    forEachChoice([&](int32_t expert, int64_t slot, int64_t token) {
      if (expert < 0) return void(std::fill_n(resultRow(slot, token, 0), node_->ne[0], 0.0f));
      const int use = nextUse_[expert]++;
      inputs_[use] = token * inputsPerToken + slot % inputsPerToken;
      outputs_[use] = resultRow(slot, token, 0);
    });
    return end;
  }

  const ggml_tensor* node_;
  Batch* list_;
  int32_t *inputs_, *nextUse_;
  float** outputs_;
};

}  // namespace
