#include "constraint.h"

#include <reasoning-budget.h>

#include <algorithm>
#include <climits>
#include <cmath>

namespace kvchat {
namespace {

// Without the space that SentencePiece puts before text that stands alone.
llama_tokens tokensOf(const llama_vocab* vocab, const std::string& text) {
  llama_tokens tokens = common_tokenize(vocab, text, false, true);
  if (!tokens.empty() && text[0] != ' ' && common_token_to_piece(vocab, tokens[0]) == " ")
    tokens.erase(tokens.begin());
  return tokens;
}

// Whether the reply's header leaves the model inside its reasoning.
bool opensReasoning(const common_chat_params& params) {
  const std::string& header = params.generation_prompt;
  const size_t start = header.rfind(params.thinking_start_tag);
  const auto isClosedBy = [&](const std::string& tag) {
    return header.find(tag, start) != std::string::npos;
  };
  return start != std::string::npos &&
         std::none_of(params.thinking_end_tags.begin(), params.thinking_end_tags.end(), isClosedBy);
}

}  // namespace

Constraint::Constraint(const Model& model, const Rules& rules)
    : vocab_(model.vocab()), opening_(rules.opening) {
  static const common_chat_params kPlain;
  const llama_vocab* vocab = vocab_;
  const ReplyFormat* format = rules.format.get();
  const int32_t budget = rules.reasoningBudget;
  const common_chat_params& params = format ? format->params : kPlain;
  const common_chat_params& syntax = rules.genericCalls ? rules.genericCalls->params : params;
  if (!rules.grammar.empty()) matcher_.emplace(vocab, model.grammarVocabulary, rules.grammar);
  lazy_ = syntax.grammar_lazy && matcher_;
  waitsForAnswer_ = lazy_ || (matcher_ && format && !format->grammarCoversHeader);
  if (lazy_) awaited_.emplace(vocab, syntax.grammar_triggers, rules.genericCalls != nullptr);
  if (!params.thinking_start_tag.empty() && !params.thinking_end_tags.empty() &&
      (waitsForAnswer_ || budget >= 0 || !opening_.empty())) {
    if (budget != 0 && params.generation_prompt.find(params.thinking_start_tag) == std::string::npos)
      thinkingStart_ = tokensOf(vocab, params.thinking_start_tag);
    std::vector<llama_tokens> ends;
    for (const auto& tag : params.thinking_end_tags) ends.push_back(tokensOf(vocab, tag));
    budget_.reset(common_reasoning_budget_init(vocab, {tokensOf(vocab, params.thinking_start_tag)}, ends,
                                               ends[0], budget < 0 ? INT_MAX : budget));
  }
  if (params.generation_prompt.empty() || (!matcher_ && !budget_)) return;
  const std::string& header = params.generation_prompt;
  if (budget_ && opensReasoning(params)) {
    for (const llama_token token : tokensOf(vocab, params.thinking_start_tag))
      llama_sampler_accept(budget_.get(), token);
  }
  if (matcher_ && !lazy_ && format->grammarCoversHeader) matcher_->accept(header);
}

bool Constraint::isReasoning() const {
  const auto state = budget_ ? common_reasoning_budget_get_state(budget_.get()) : REASONING_BUDGET_IDLE;
  return state != REASONING_BUDGET_IDLE && state != REASONING_BUDGET_DONE;
}

// A model may think about calling a tool without being held to the call's syntax.
bool Constraint::grammarApplies() const { return matcher_ && !(waitsForAnswer_ && isReasoning()); }

// Within a call or a value, a reasoning tag is only text.
bool Constraint::isInsideAnswer() const {
  if (!grammarApplies() || awaited_) return false;
  return waitsForAnswer_ || common_reasoning_budget_get_state(budget_.get()) == REASONING_BUDGET_DONE;
}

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

bool Constraint::allows(llama_token token, bool heedsOpening) {
  llama_token_data candidate = {token, 0, 0};
  llama_token_data_array only = {&candidate, 1, -1, false};
  apply(only, heedsOpening);
  return candidate.logit != -INFINITY;
}

void Constraint::apply(llama_token_data_array& candidates, bool heedsOpening) {
  if (budget_) llama_sampler_apply(budget_.get(), &candidates);
  for (size_t i = 0; i < candidates.size && heedsOpening && !opening_.empty(); ++i) {
    if (!leadsToOpening(candidates.data[i].id)) candidates.data[i].logit = -INFINITY;
  }
  if (grammarApplies()) applyGrammar(candidates);
}

void Constraint::applyGrammar(llama_token_data_array& candidates) {
  if (!awaited_) return matcher_->apply(candidates);
  // The token that completes a trigger may run on past it.
  for (size_t i = 0; i < candidates.size; ++i) {
    const auto opened = awaited_->openedBy(candidates.data[i].id);
    if (opened && !matcher_->allows(*opened)) candidates.data[i].logit = -INFINITY;
  }
}

void Constraint::followGrammar(llama_token token) {
  if (!awaited_) return matcher_->accept(token);
  const auto opened = awaited_->openedBy(token);
  if (!opened) return awaited_->pass(token);
  awaited_.reset();
  matcher_->accept(*opened);
}

std::optional<std::string> Constraint::forcedAfter(const std::string& text) {
  if (grammarApplies() && !awaited_) return matcher_->forcedAfter(text);
  const size_t said = said_.size() - std::min(said_.find_first_not_of(" \n"), said_.size());
  if (!text.empty() || isReasoning() || said == 0 || said > opening_.size()) return std::nullopt;
  return opening_.substr(said);
}

void Constraint::accept(llama_token token) {
  const bool applied = grammarApplies();
  const bool wasReasoning = isReasoning();
  if (budget_ && !isInsideAnswer()) llama_sampler_accept(budget_.get(), token);
  if (!opening_.empty()) followOpening(token, wasReasoning);
  if (applied) return followGrammar(token);
  // In some formats, the tag that ends the reasoning also opens a call.
  const llama_tokens* closing =
      lazy_ && grammarApplies() ? common_reasoning_budget_get_end_match(budget_.get()) : nullptr;
  for (const llama_token closed : closing ? *closing : llama_tokens()) followGrammar(closed);
}

}  // namespace kvchat
