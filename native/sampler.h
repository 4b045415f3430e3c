#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "constraint.h"
#include "model.h"

namespace kvchat {

// llama.cpp's sampler chain, fed only the candidates that could survive its top-k.
class Sampler {
 public:
  static constexpr const char* kName = "Sampler";
  static constexpr llama_token kGaveUp = -2;  // The grammar took too much work to match.

  Sampler(const std::shared_ptr<Model>& model, Napi::Object options);
  // The slow part of construction, which any thread may run.
  void build(const Model& model);

  // Picks a token and accepts it. LLAMA_TOKEN_NULL when every token is ruled out, or else kGaveUp.
  llama_token sample(const float* logits);
  bool allowsInPrefix(llama_token token) { return constraint_->allows(token, false); }
  std::optional<std::string> forcedAfter(const std::string& text) { return constraint_->forcedAfter(text); }
  // Only tokens of the reply itself advance the grammar.
  void accept(llama_token token, bool inReply);

  const std::weak_ptr<Model> model;
  bool busy = false;
  uint32_t draws = 0;  // With the seed, it decides the noise of the next draw.
  float lead = 0;      // How far the last token's score was above the runner-up's.

 private:
  struct Settings {
    float temperature, topP, minP, xtcProbability, xtcThreshold;
    float repeatPenalty, frequencyPenalty, presencePenalty, dryMultiplier, dryBase;
    int32_t topK, penaltyWindow, dryAllowedLength;
    uint32_t seed;
    std::vector<std::string> dryBreakers;
    std::vector<llama_logit_bias> biases;
    Rules rules;
  };

  void gatherCandidates(const float* logits, size_t highest);
  llama_token choose();
  llama_token chooseAllowed(const float* logits);

  const int32_t vocabularySize_;
  Settings settings_;
  llama_sampler_ptr chain_;
  std::optional<Constraint> constraint_;
  std::deque<llama_token> recent_;
  std::vector<llama_token_data> candidates_;
};

}  // namespace kvchat
