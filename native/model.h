#pragma once

#include <llama-cpp.h>

#include <atomic>
#include <vector>

#include "arguments.h"
#include "dispatcher.h"
#include "matcher.h"

namespace kvchat {

struct Model {
  static constexpr const char* kName = "Model";

  Model(Napi::Env env, bool logging) : log(std::make_shared<Log>(logging)), lane(env, log) {}

  const llama_vocab* vocab() const { return llama_model_get_vocab(llama.get()); }
  int32_t vocabularySize() const { return llama_vocab_n_tokens(vocab()); }
  llama_token token(Napi::Value value) const { return integer(value, "token", 0, vocabularySize() - 1); }
  Span<llama_token> tokens(Napi::Value value) const;
  std::string metadata(const std::string& key) const;
  // Runs a job that only reads the model and may take long. It holds up no job of `lane`.
  Napi::Value runSlow(Napi::Env env, Job job);

  std::vector<float> tensorSplit;  // `llama` may point into these two.
  std::vector<llama_model_tensor_buft_override> placements;
  llama_model_ptr llama;
  std::vector<llama_adapter_lora*> adapters;  // Owned by `llama`.
  std::vector<float> adapterScales;
  bool hasWeights = false;
  std::atomic<float> progress{0};
  std::atomic<bool> cancelled{false};
  mutable GrammarVocabulary grammarVocabulary;
  std::shared_ptr<Log> log;
  Lane lane;
  std::deque<Lane> slowLanes;  // Each is started when the others are busy.
};

}  // namespace kvchat
