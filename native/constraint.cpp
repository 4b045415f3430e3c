#include "constraint.h"

#include <reasoning-budget.h>
#include <sampling.h>

#include <climits>
#include <cmath>

#include "failure.h"
#include "model_log.h"

namespace kvchat {
namespace {

llama_sampler* lazyGrammar(const llama_vocab* vocab, const common_chat_params& params) {
  common_params_sampling resolved;
  resolved.grammar_lazy = true;
  common_sampling_add_preserved_tokens(resolved, vocab, params.preserved_tokens);
  common_sampling_add_grammar_triggers(resolved, vocab, params.grammar_triggers);
  std::vector<std::string> patterns;
  std::vector<llama_token> tokens;
  for (const auto& trigger : resolved.grammar_triggers) {
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN) tokens.push_back(trigger.token);
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) patterns.push_back(regex_escape(trigger.value));
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN) patterns.push_back(trigger.value);
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL)
      patterns.push_back("^(?:" + trigger.value + ")$");
  }
  std::vector<const char*> pointers;
  for (const auto& pattern : patterns) pointers.push_back(pattern.c_str());
  return llama_sampler_init_grammar_lazy_patterns(vocab, params.grammar.c_str(), "root", pointers.data(),
                                                  pointers.size(), tokens.data(), tokens.size());
}

// Without the space that SentencePiece puts before text that stands alone.
llama_tokens tokensOf(const llama_vocab* vocab, const std::string& text) {
  llama_tokens tokens = common_tokenize(vocab, text, false, true);
  if (!tokens.empty() && text[0] != ' ' && common_token_to_piece(vocab, tokens[0]) == " ")
    tokens.erase(tokens.begin());
  return tokens;
}

}  // namespace

Constraint::Constraint(const llama_vocab* vocab, const std::string& grammar, const ReplyFormat* format,
                       int32_t budget) {
  static const common_chat_params kPlain;
  const common_chat_params& params = format && grammar.empty() ? format->params : kPlain;
  const std::string& source = grammar.empty() ? params.grammar : grammar;
  lazy_ = params.grammar_lazy && !source.empty();
  if (!source.empty()) {
    grammar_.reset(lazy_ ? lazyGrammar(vocab, params)
                         : llama_sampler_init_grammar(vocab, source.c_str(), "root"));
    if (!grammar_)
      throw Failure("INVALID_ARGUMENT", "The grammar is not valid GBNF with a root rule. " + Log::errors());
  }
  if (!params.thinking_start_tag.empty() && !params.thinking_end_tags.empty() && (lazy_ || budget >= 0)) {
    std::vector<llama_tokens> ends;
    for (const auto& tag : params.thinking_end_tags) ends.push_back(tokensOf(vocab, tag));
    budget_.reset(common_reasoning_budget_init(vocab, {tokensOf(vocab, params.thinking_start_tag)}, ends,
                                               ends[0], budget < 0 ? INT_MAX : budget));
  }
  if (params.generation_prompt.empty() || (!grammar_ && !budget_)) return;
  for (const llama_token token : tokensOf(vocab, params.generation_prompt)) {
    if (budget_) llama_sampler_accept(budget_.get(), token);
    if (grammar_ && !lazy_ && format->grammarCoversHeader) llama_sampler_accept(grammar_.get(), token);
  }
}

// A model may think about calling a tool without being held to the call's syntax.
bool Constraint::grammarApplies() const {
  if (!grammar_ || !lazy_ || !budget_) return grammar_ != nullptr;
  const auto state = common_reasoning_budget_get_state(budget_.get());
  return state == REASONING_BUDGET_IDLE || state == REASONING_BUDGET_DONE;
}

bool Constraint::allows(llama_token token) const {
  llama_token_data candidate = {token, 0, 0};
  llama_token_data_array only = {&candidate, 1, -1, false};
  apply(only);
  return candidate.logit != -INFINITY;
}

void Constraint::apply(llama_token_data_array& candidates) const {
  if (budget_) llama_sampler_apply(budget_.get(), &candidates);
  if (grammarApplies()) llama_sampler_apply(grammar_.get(), &candidates);
}

void Constraint::accept(llama_token token) {
  const bool applied = grammarApplies();
  if (budget_) llama_sampler_accept(budget_.get(), token);
  if (applied) return llama_sampler_accept(grammar_.get(), token);
  // In some formats, the tag that ends the reasoning also opens a call.
  const llama_tokens* closing =
      grammarApplies() ? common_reasoning_budget_get_end_match(budget_.get()) : nullptr;
  for (const llama_token closed : closing ? *closing : llama_tokens())
    llama_sampler_accept(grammar_.get(), closed);
}

}  // namespace kvchat
