#pragma once

#include <common.h>

#include <optional>
#include <regex>
#include <string>
#include <vector>

namespace kvchat {

// Watches a reply for the text that opens a tool call.
class Triggers {
 public:
  // A word that is one token counts only as that token, unless `maySpell`.
  Triggers(const llama_vocab* vocab, const std::vector<common_grammar_trigger>& triggers, bool maySpell);

  // If `token` completes a trigger: the text from that trigger's start.
  std::optional<std::string> openedBy(llama_token token) const;
  void pass(llama_token token);

 private:
  const llama_vocab* vocab_;
  std::vector<llama_token> tokens_;
  std::vector<std::string> words_;
  std::vector<std::regex> patterns_;
  std::string recent_;
  bool isFromStart_ = true;
};

}  // namespace kvchat
