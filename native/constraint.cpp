#include "constraint.h"

#include <reasoning-budget.h>
#include <sampling.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "failure.h"
#include "model_log.h"

namespace kvchat {
namespace {

// A generic call opens with plain text, which a model may spell in pieces though it is also one token.
llama_sampler* lazyGrammar(const llama_vocab* vocab, const common_chat_params& params, bool isGeneric) {
  common_params_sampling resolved;
  resolved.grammar_lazy = true;
  common_sampling_add_preserved_tokens(resolved, vocab, params.preserved_tokens);
  common_sampling_add_grammar_triggers(resolved, vocab, params.grammar_triggers);
  std::vector<std::string> patterns;
  std::vector<llama_token> tokens;
  for (const auto& trigger : resolved.grammar_triggers) {
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN) tokens.push_back(trigger.token);
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD ||
        (isGeneric && trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN))
      patterns.push_back(regex_escape(trigger.value));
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

Constraint::Constraint(const llama_vocab* vocab, const Rules& rules)
    : vocab_(vocab), opening_(rules.opening) {
  static const common_chat_params kPlain;
  const ReplyFormat* format = rules.format.get();
  const int32_t budget = rules.reasoningBudget;
  const common_chat_params& params = format && rules.grammar.empty() ? format->params : kPlain;
  const common_chat_params& syntax = rules.genericCalls ? rules.genericCalls->params : params;
  const std::string& source = rules.grammar.empty() ? syntax.grammar : rules.grammar;
  lazy_ = syntax.grammar_lazy && !source.empty();
  if (!source.empty()) {
    grammar_.reset(lazy_ ? lazyGrammar(vocab, syntax, rules.genericCalls != nullptr)
                         : llama_sampler_init_grammar(vocab, source.c_str(), "root"));
    if (!grammar_)
      throw Failure("INVALID_ARGUMENT", "The grammar is not valid GBNF with a root rule. " + Log::errors());
  }
  if (!params.thinking_start_tag.empty() && !params.thinking_end_tags.empty() &&
      (lazy_ || budget >= 0 || !opening_.empty())) {
    if (budget != 0 && params.generation_prompt.find(params.thinking_start_tag) == std::string::npos)
      thinkingStart_ = tokensOf(vocab, params.thinking_start_tag);
    std::vector<llama_tokens> ends;
    for (const auto& tag : params.thinking_end_tags) ends.push_back(tokensOf(vocab, tag));
    budget_.reset(common_reasoning_budget_init(vocab, {tokensOf(vocab, params.thinking_start_tag)}, ends,
                                               ends[0], budget < 0 ? INT_MAX : budget));
  }
  if (params.generation_prompt.empty() || (!grammar_ && !budget_)) return;
  // White space after an opening tag would be taken for the start of a forced closing tag.
  const std::string& header = params.generation_prompt;
  for (const llama_token token : tokensOf(vocab, header.substr(0, header.find_last_not_of(" \n") + 1))) {
    if (budget_) llama_sampler_accept(budget_.get(), token);
  }
  if (!grammar_ || lazy_ || !format->grammarCoversHeader) return;
  for (const llama_token token : tokensOf(vocab, header)) llama_sampler_accept(grammar_.get(), token);
}

bool Constraint::isReasoning() const {
  const auto state = budget_ ? common_reasoning_budget_get_state(budget_.get()) : REASONING_BUDGET_IDLE;
  return state != REASONING_BUDGET_IDLE && state != REASONING_BUDGET_DONE;
}

// A model may think about calling a tool without being held to the call's syntax.
bool Constraint::grammarApplies() const { return grammar_ && !(lazy_ && isReasoning()); }

bool Constraint::beginsOpening(const std::string& text) const {
  constexpr size_t kMaxIndent = 4;
  const size_t indent = std::min(text.find_first_not_of(" \n"), text.size());
  const size_t length = std::min(opening_.size(), text.size() - indent);
  return indent <= kMaxIndent && text.compare(indent, length, opening_, 0, length) == 0;
}

bool Constraint::leadsToOpening(llama_token token) const {
  if (llama_vocab_is_eog(vocab_, token)) return false;
  if (isReasoning() || (!thinkingStart_.empty() && token == thinkingStart_[0])) return true;
  const std::string piece = common_token_to_piece(vocab_, token);
  return !piece.empty() && beginsOpening(said_ + piece);
}

void Constraint::followOpening(llama_token token, bool wasReasoning) {
  const bool beginsThinking = !thinkingStart_.empty() && token == thinkingStart_[0];
  const std::string piece = common_token_to_piece(vocab_, token);
  if (beginsThinking)
    thinkingStart_.erase(thinkingStart_.begin());
  else if (piece.find_first_not_of(" \n") != std::string::npos)
    thinkingStart_.clear();
  said_ = isReasoning() || wasReasoning ? "" : said_ + piece;
  // In some formats, the tag that ends the reasoning also opens a call.
  const llama_tokens* closing =
      wasReasoning && !isReasoning() ? common_reasoning_budget_get_end_match(budget_.get()) : nullptr;
  const std::string tag = closing ? common_detokenize(vocab_, *closing) : "";
  if (closing && opening_.compare(0, tag.size(), tag) == 0) said_ = tag;
  if (said_.find(opening_) != std::string::npos) opening_.clear();
  // A prefix may have said anything. What counts is as much of its end as leads to the opening.
  while (!said_.empty() && !opening_.empty() && !beginsOpening(said_)) said_.erase(0, 1);
}

bool Constraint::allows(llama_token token, bool heedsOpening) const {
  llama_token_data candidate = {token, 0, 0};
  llama_token_data_array only = {&candidate, 1, -1, false};
  apply(only, heedsOpening);
  return candidate.logit != -INFINITY;
}

void Constraint::apply(llama_token_data_array& candidates, bool heedsOpening) const {
  if (budget_) llama_sampler_apply(budget_.get(), &candidates);
  for (size_t i = 0; i < candidates.size && heedsOpening && !opening_.empty(); ++i) {
    if (!leadsToOpening(candidates.data[i].id)) candidates.data[i].logit = -INFINITY;
  }
  if (grammarApplies()) llama_sampler_apply(grammar_.get(), &candidates);
}

void Constraint::accept(llama_token token) {
  const bool applied = grammarApplies();
  const bool wasReasoning = isReasoning();
  if (budget_) llama_sampler_accept(budget_.get(), token);
  if (!opening_.empty()) followOpening(token, wasReasoning);
  if (applied) return llama_sampler_accept(grammar_.get(), token);
  // In some formats, the tag that ends the reasoning also opens a call.
  const llama_tokens* closing =
      grammarApplies() ? common_reasoning_budget_get_end_match(budget_.get()) : nullptr;
  for (const llama_token closed : closing ? *closing : llama_tokens())
    llama_sampler_accept(grammar_.get(), closed);
}

}  // namespace kvchat
