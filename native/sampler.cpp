#include "sampler.h"

#include <algorithm>

namespace kvchat {
namespace {

// Leaves the `count` highest logits in `best`. Once its floor has risen, nearly every block is passed
// over by one vectorised comparison.
void keepHighest(const float* logits, int32_t size, size_t count, std::vector<llama_token_data>& best) {
  constexpr int32_t kBlock = 64;
  float floor = -INFINITY;
  const auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + count - 1, best.end(), [](const auto& a, const auto& b) {
      return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
    });
    best.resize(count);
    floor = best.back().logit;
  };
  best.clear();
  for (int32_t start = 0; start < size; start += kBlock) {
    const int32_t end = std::min(start + kBlock, size);
    int above = 0;
    for (int32_t id = start; id < end; ++id) above |= logits[id] > floor;
    if (!above) continue;
    for (int32_t id = start; id < end; ++id) {
      if (logits[id] > floor) best.push_back({id, logits[id], 0});
    }
    if (best.size() >= 2 * count) trim();
  }
  if (best.size() > count) trim();
}

Napi::Value create(const Call& call) {
  return wrap(call.Env(), std::make_shared<Sampler>(unwrap<Model>(call[0]), call[1].As<Napi::Object>()));
}

// (model, sampler, tokens)
Napi::Value acceptTokens(const Call& call) {
  const auto sampler = unwrapIdle<Sampler>(call[1]);
  for (const llama_token token : unwrap<Model>(call[0])->tokens(call[2])) sampler->accept(token);
  return {};
}

}  // namespace

Sampler::Sampler(const std::shared_ptr<Model>& model, Napi::Object options)
    : model(model),
      vocabularySize_(model->vocabularySize()),
      topK_(integer(options["topK"], "topK", 0)),
      chain_(llama_sampler_chain_init(llama_sampler_chain_default_params())) {
  addBias(*model, options);
  addPenalties(*model, options);
  const float temperature = real(options["temperature"]);
  if (temperature == 0) {
    topK_ = 1;
    add(llama_sampler_init_greedy());
    return;
  }
  const uint32_t seed = options.Get("seed").As<Napi::Number>().Uint32Value();
  add(llama_sampler_init_top_k(topK_));
  add(llama_sampler_init_top_p(real(options["topP"]), 1));
  add(llama_sampler_init_min_p(real(options["minP"]), 1));
  add(llama_sampler_init_xtc(real(options["xtcProbability"]), real(options["xtcThreshold"]), 1, seed));
  add(llama_sampler_init_temp(temperature));
  add(llama_sampler_init_dist(seed));
}

void Sampler::addBias(const Model& model, Napi::Object options) {
  std::vector<llama_logit_bias> biases;
  forEach(options["logitBias"], [&](Napi::Value entry) {
    const auto pair = entry.As<Napi::Array>();
    biases.push_back({model.token(pair.Get(0u)), real(pair.Get(1u))});
  });
  int32_t suppressedCount = 0;
  const llama_token* suppressed = llama_vocab_get_suppress_tokens(model.vocab(), &suppressedCount);
  for (int32_t i = 0; i < suppressedCount; ++i) biases.push_back({suppressed[i], -INFINITY});
  for (const auto& bias : biases) biased_.push_back(bias.token);
  add(llama_sampler_init_logit_bias(vocabularySize_, biases.size(), biases.data()));
}

void Sampler::addPenalties(const Model& model, Napi::Object options) {
  const int32_t window = integer(options["penaltyWindow"], "penaltyWindow", 0);
  const float repeat = real(options["repeatPenalty"]), frequency = real(options["frequencyPenalty"]),
              presence = real(options["presencePenalty"]), dry = real(options["dryMultiplier"]);
  if (repeat == 1 && frequency == 0 && presence == 0 && dry == 0) return;
  penaltyWindow_ = window;
  add(llama_sampler_init_penalties(vocabularySize_, window, repeat, frequency, presence));
  if (dry == 0) return;
  std::vector<std::string> breakers;
  forEach(options["dryBreakers"], [&](Napi::Value breaker) { breakers.push_back(text(breaker)); });
  std::vector<const char*> pointers;
  for (const auto& breaker : breakers) pointers.push_back(breaker.c_str());
  add(llama_sampler_init_dry(model.vocab(), dry, real(options["dryBase"]),
                             integer(options["dryAllowedLength"], "dry.allowedLength", 0), window,
                             pointers.data(), pointers.size()));
}

// Biases and penalties move only known tokens, so the final top k lie among those and the highest
// k + (their number) raw logits. Candidates are left in id order, as the full vocabulary would be.
void Sampler::gatherCandidates(const float* logits) {
  const size_t wanted = topK_ == 0 ? vocabularySize_ : topK_ + biased_.size() + recent_.size();
  if (wanted >= static_cast<size_t>(vocabularySize_) / 8) {
    candidates_.resize(vocabularySize_);
    for (llama_token id = 0; id < vocabularySize_; ++id) candidates_[id] = {id, logits[id], 0};
  } else {
    keepHighest(logits, vocabularySize_, wanted, candidates_);
    for (const llama_token id : biased_) candidates_.push_back({id, logits[id], 0});
    for (const llama_token id : recent_) candidates_.push_back({id, logits[id], 0});
    std::sort(candidates_.begin(), candidates_.end(),
              [](const auto& a, const auto& b) { return a.id < b.id; });
    const auto sameId = [](const auto& a, const auto& b) { return a.id == b.id; };
    candidates_.erase(std::unique(candidates_.begin(), candidates_.end(), sameId), candidates_.end());
  }
  // llama.cpp sorts into buckets by value, which NaN would index out of.
  for (auto& candidate : candidates_) {
    if (!std::isfinite(candidate.logit)) candidate.logit = -INFINITY;
  }
}

llama_token Sampler::sample(const float* logits) {
  gatherCandidates(logits);
  if (candidates_.empty()) return LLAMA_TOKEN_NULL;
  llama_token_data_array array = {candidates_.data(), candidates_.size(), -1, false};
  llama_sampler_apply(chain_.get(), &array);
  if (array.selected < 0 || !std::isfinite(array.data[array.selected].logit)) return LLAMA_TOKEN_NULL;
  const llama_token token = array.data[array.selected].id;
  accept(token);
  return token;
}

void Sampler::accept(llama_token token) {
  llama_sampler_accept(chain_.get(), token);
  recent_.push_back(token);
  if (recent_.size() > penaltyWindow_) recent_.pop_front();
}

void defineSampler(Napi::Object exports) {
  define(exports, "samplerCreate", create);
  define(exports, "samplerAccept", acceptTokens);
  define(exports, "samplerRelease", release<Sampler>);
}

}  // namespace kvchat
