#include "sampler.h"

#define XXH_INLINE_ALL
#include <hash/xxhash/xxhash.h>
#include <ngram-map.h>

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

// Adding this to each logit and taking the highest is a fair draw. Each token has noise of its own, so a
// draft model with the same seed tends to draw the token that the main model will.
float gumbelNoise(uint32_t seed, uint32_t draw, llama_token token) {
  const uint32_t key[] = {seed, draw, static_cast<uint32_t>(token)};
  const double uniform = ((XXH3_64bits(key, sizeof key) >> 12) + 0.5) * 0x1p-52;
  return static_cast<float>(-std::log(-std::log(uniform)));
}

Napi::Value create(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  const auto sampler = std::make_shared<Sampler>(model, call[1].As<Napi::Object>());
  sampler->build(*model);
  return wrap(call.Env(), sampler);
}

Napi::Value createAsync(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  const auto sampler = std::make_shared<Sampler>(model, call[1].As<Napi::Object>());
  const auto build = [model, sampler] {
    sampler->build(*model);
    return 0;
  };
  return model->runSlow(call.Env(), {build, [sampler](Napi::Env env) { return wrap(env, sampler); }});
}

// (model, sampler, tokens, inReply)
Napi::Value acceptTokens(const Call& call) {
  const auto sampler = unwrapIdle<Sampler>(call[1]);
  const bool inReply = flag(call[3]);
  for (const llama_token token : unwrap<Model>(call[0])->tokens(call[2])) {
    require(!inReply || sampler->allowsInPrefix(token), "The grammar does not allow the reply's prefix");
    sampler->accept(token, inReply);
  }
  return {};
}

// (sampler, text)
Napi::Value forcedAfter(const Call& call) {
  const auto forced = unwrapIdle<Sampler>(call[0])->forcedAfter(text(call[1]));
  return forced ? Napi::String::New(call.Env(), *forced) : call.Env().Undefined();
}

// (sampler, other): the sampler's next draw gets the noise of the other's, if they have one seed.
Napi::Value align(const Call& call) {
  unwrapIdle<Sampler>(call[0])->draws = unwrapIdle<Sampler>(call[1])->draws;
  return {};
}

Napi::Value lead(const Call& call) {
  return Napi::Number::New(call.Env(), unwrapIdle<Sampler>(call[0])->lead);
}

// (tokens, matchLength, out): the tokens that followed the last time the sequence ended this way.
Napi::Value draftFromHistory(const Call& call) {
  const auto tokens = span<llama_token>(call[0]);
  const auto out = span<llama_token>(call[2]);
  require(tokens.size > 0, "Expected at least one token");
  const common_ngram_simple_config config = {static_cast<uint16_t>(integer(call[1], "matchLength", 1, 64)),
                                             static_cast<uint16_t>(std::min<size_t>(out.size, 64))};
  const auto draft = common_ngram_simple_draft(config, {tokens.begin(), tokens.end() - 1}, tokens.end()[-1]);
  std::copy(draft.begin(), draft.end(), out.data);
  return Napi::Number::New(call.Env(), draft.size());
}

}  // namespace

Sampler::Sampler(const std::shared_ptr<Model>& model, Napi::Object options)
    : model(model),
      vocabularySize_(model->vocabularySize()),
      settings_{real(options["temperature"]),
                real(options["topP"]),
                real(options["minP"]),
                real(options["xtcProbability"]),
                real(options["xtcThreshold"]),
                real(options["repeatPenalty"]),
                real(options["frequencyPenalty"]),
                real(options["presencePenalty"]),
                real(options["dryMultiplier"]),
                real(options["dryBase"]),
                integer(options["topK"], "topK", 0),
                integer(options["penaltyWindow"], "penaltyWindow", 0),
                integer(options["dryAllowedLength"], "dry.allowedLength", 0),
                options.Get("seed").As<Napi::Number>().Uint32Value()} {
  auto& s = settings_;
  const auto formatOf = [](Napi::Value handle) {
    return handle.IsUndefined() ? nullptr : unwrap<ReplyFormat>(handle);
  };
  s.rules = {text(options["grammar"]), formatOf(options["format"]), formatOf(options["genericCalls"]),
             text(options["opening"]), integer(options["reasoningBudget"], "reasoningBudget", -1)};
  forEach(options["dryBreakers"], [&](Napi::Value breaker) { s.dryBreakers.push_back(text(breaker)); });
  forEach(options["logitBias"], [&](Napi::Value entry) {
    const auto pair = entry.As<Napi::Array>();
    s.biases.push_back({model->token(pair.Get(0u)), real(pair.Get(1u))});
  });
  if (s.temperature == 0) s.topK = 1;
  if (s.repeatPenalty == 1 && s.frequencyPenalty == 0 && s.presencePenalty == 0 && s.dryMultiplier == 0) {
    s.penaltyWindow = 0;
  }
}

void Sampler::build(const Model& model) {
  auto& s = settings_;
  constraint_.emplace(model, s.rules);
  chain_.reset(llama_sampler_chain_init(llama_sampler_chain_default_params()));
  const auto add = [this](llama_sampler* stage) { llama_sampler_chain_add(chain_.get(), stage); };

  int32_t suppressedCount = 0;
  const llama_token* suppressed = llama_vocab_get_suppress_tokens(model.vocab(), &suppressedCount);
  for (int32_t i = 0; i < suppressedCount; ++i) s.biases.push_back({suppressed[i], -INFINITY});
  add(llama_sampler_init_logit_bias(vocabularySize_, s.biases.size(), s.biases.data()));
  add(llama_sampler_init_penalties(vocabularySize_, s.penaltyWindow, s.repeatPenalty, s.frequencyPenalty,
                                   s.presencePenalty));
  if (s.dryMultiplier != 0) {
    std::vector<const char*> breakers;
    for (const auto& breaker : s.dryBreakers) breakers.push_back(breaker.c_str());
    add(llama_sampler_init_dry(model.vocab(), s.dryMultiplier, s.dryBase, s.dryAllowedLength, s.penaltyWindow,
                               breakers.data(), breakers.size()));
  }
  if (s.temperature == 0) return;
  add(llama_sampler_init_top_k(s.topK));
  add(llama_sampler_init_top_p(s.topP, 1));
  add(llama_sampler_init_min_p(s.minP, 1));
  add(llama_sampler_init_xtc(s.xtcProbability, s.xtcThreshold, 1, s.seed));
  add(llama_sampler_init_temp(s.temperature));
}

// Biases and penalties move only known tokens, so the final top k lie among those and the highest
// k + (their number) raw logits. Candidates are left in id order, as the full vocabulary would be.
void Sampler::gatherCandidates(const float* logits, size_t highest) {
  const size_t wanted = highest + settings_.biases.size() + recent_.size();
  if (highest == 0 || wanted >= static_cast<size_t>(vocabularySize_) / 8) {
    candidates_.resize(vocabularySize_);
    for (llama_token id = 0; id < vocabularySize_; ++id) candidates_[id] = {id, logits[id], 0};
  } else {
    keepHighest(logits, vocabularySize_, wanted, candidates_);
    for (const auto& bias : settings_.biases) candidates_.push_back({bias.token, logits[bias.token], 0});
    for (const llama_token id : recent_) candidates_.push_back({id, logits[id], 0});
    std::sort(candidates_.begin(), candidates_.end(),
              [](const auto& a, const auto& b) { return a.id < b.id; });
    const auto sameId = [](const auto& a, const auto& b) { return a.id == b.id; };
    candidates_.erase(std::unique(candidates_.begin(), candidates_.end(), sameId), candidates_.end());
  }
}

llama_token Sampler::choose() {
  // llama.cpp sorts into buckets by value, which NaN would index out of.
  const auto ruledOut = [](const auto& candidate) { return !std::isfinite(candidate.logit); };
  candidates_.erase(std::remove_if(candidates_.begin(), candidates_.end(), ruledOut), candidates_.end());
  if (candidates_.empty()) return LLAMA_TOKEN_NULL;
  llama_token_data_array array = {candidates_.data(), candidates_.size(), -1, false};
  llama_sampler_apply(chain_.get(), &array);
  llama_token_data best = {LLAMA_TOKEN_NULL, -INFINITY, 0};
  float runnerUp = -INFINITY;
  for (auto candidate : Span<llama_token_data>{array.data, array.size}) {
    if (ruledOut(candidate)) continue;
    if (settings_.temperature > 0) candidate.logit += gumbelNoise(settings_.seed, draws, candidate.id);
    if (candidate.logit > best.logit) std::swap(best, candidate);
    runnerUp = std::max(runnerUp, candidate.logit);
  }
  lead = best.logit - runnerUp;
  return best.id;
}

// Matching a grammar against every token takes milliseconds, so the likeliest are tried first.
// Without a top-k, some dozens that fit stand for all the rest.
llama_token Sampler::chooseAllowed(const float* logits) {
  const size_t enough =
      (settings_.topK > 0 ? settings_.topK : 64) + 2 * (settings_.biases.size() + recent_.size());
  for (const size_t highest : {size_t{1024}, static_cast<size_t>(vocabularySize_)}) {
    gatherCandidates(logits, highest);
    llama_token_data_array array = {candidates_.data(), candidates_.size(), -1, false};
    constraint_->apply(array);
    const size_t allowed = std::count_if(candidates_.begin(), candidates_.end(),
                                         [](const auto& c) { return c.logit != -INFINITY; });
    if (allowed >= enough || candidates_.size() == static_cast<size_t>(vocabularySize_)) break;
  }
  return choose();
}

llama_token Sampler::sample(const float* logits) {
  try {
    // Even a greedy choice needs a runner-up, for `lead`.
    gatherCandidates(logits, settings_.topK == 1 ? 2 : settings_.topK);
    llama_token token = choose();
    if (token != LLAMA_TOKEN_NULL && !constraint_->allows(token)) token = chooseAllowed(logits);
    if (token != LLAMA_TOKEN_NULL) accept(token, true);
    ++draws;
    return token;
  } catch (const TooMuchWork&) {
    return kGaveUp;
  } catch (const std::exception&) {
    // A grammar at a dead end must not fail the other sequences of the batch.
    return LLAMA_TOKEN_NULL;
  }
}

void Sampler::accept(llama_token token, bool inReply) {
  if (inReply) constraint_->accept(token);
  llama_sampler_accept(chain_.get(), token);
  recent_.push_back(token);
  if (recent_.size() > static_cast<size_t>(settings_.penaltyWindow)) recent_.pop_front();
}

void defineSampler(Napi::Object exports) {
  define(exports, "samplerCreate", create);
  define(exports, "samplerCreateAsync", createAsync);
  define(exports, "samplerAccept", acceptTokens);
  define(exports, "samplerForcedAfter", forcedAfter);
  define(exports, "samplerAlign", align);
  define(exports, "samplerLead", lead);
  define(exports, "samplerRelease", release<Sampler>);
  define(exports, "draftFromHistory", draftFromHistory);
}

}  // namespace kvchat
