#pragma once

#include <deque>
#include <vector>

#include "model.h"

namespace kvchat {

// llama.cpp's sampler chain, fed only the candidates that could survive its top-k.
class Sampler {
 public:
  static constexpr const char* kName = "Sampler";

  Sampler(const std::shared_ptr<Model>& model, Napi::Object options);

  // Picks a token and accepts it. LLAMA_TOKEN_NULL when every token is ruled out.
  llama_token sample(const float* logits);
  void accept(llama_token token);

  const std::weak_ptr<Model> model;
  bool busy = false;

 private:
  void add(llama_sampler* stage) { llama_sampler_chain_add(chain_.get(), stage); }
  void addBias(const Model& model, Napi::Object options);
  void addPenalties(const Model& model, Napi::Object options);
  void gatherCandidates(const float* logits);

  const int32_t vocabularySize_;
  int32_t topK_;
  size_t penaltyWindow_ = 0;
  llama_sampler_ptr chain_;
  std::vector<llama_token> biased_;
  std::deque<llama_token> recent_;
  std::vector<llama_token_data> candidates_;
};

}  // namespace kvchat
