#include "triggers.h"

#include <algorithm>

namespace kvchat {

Triggers::Triggers(const llama_vocab* vocab, const std::vector<common_grammar_trigger>& triggers,
                   bool maySpell)
    : vocab_(vocab) {
  for (const auto& trigger : triggers) {
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN) tokens_.push_back(trigger.token);
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN) patterns_.emplace_back(trigger.value);
    if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL)
      patterns_.emplace_back("^(?:" + trigger.value + ")$");
    if (trigger.type != COMMON_GRAMMAR_TRIGGER_TYPE_WORD) continue;
    const llama_tokens spelling = common_tokenize(vocab, trigger.value, false, true);
    if (spelling.size() == 1 && !maySpell)
      tokens_.push_back(spelling[0]);
    else
      words_.push_back(trigger.value);
  }
}

std::optional<std::string> Triggers::openedBy(llama_token token) const {
  const std::string piece = common_token_to_piece(vocab_, token);
  if (std::find(tokens_.begin(), tokens_.end(), token) != tokens_.end()) return piece;
  const std::string text = recent_ + piece;
  for (const auto& word : words_) {
    if (const size_t at = text.find(word); at != std::string::npos) return text.substr(at);
  }
  const auto flags = isFromStart_ ? std::regex_constants::match_default : std::regex_constants::match_not_bol;
  for (const auto& pattern : patterns_) {
    std::smatch match;
    if (!std::regex_search(text, match, pattern, flags)) continue;
    // A pattern's group marks where the grammar starts.
    return text.substr(match.position(match.size() > 1 && match.length(1) > 0 ? 1 : 0));
  }
  return std::nullopt;
}

void Triggers::pass(llama_token token) {
  constexpr size_t kLongestTrigger = 256;
  recent_ += common_token_to_piece(vocab_, token);
  if (recent_.size() <= kLongestTrigger) return;
  recent_.erase(0, recent_.size() - kLongestTrigger);
  isFromStart_ = false;
}

}  // namespace kvchat
