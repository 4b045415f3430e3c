#pragma once

#include <llama-cpp.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "matcher.h"
#include "model.h"
#include "reply_format.h"
#include "triggers.h"

namespace kvchat {

struct Rules {
  std::string grammar;
  std::shared_ptr<ReplyFormat> format;        // The reasoning tags, and when the grammar begins to apply.
  std::shared_ptr<ReplyFormat> genericCalls;  // For a template that has no calls of its own.
  std::string opening;                        // Apart from any reasoning, the reply must begin with this.
  int32_t reasoningBudget = -1;               // Negative for no limit.
};

// A grammar, a reasoning budget and a forced opening, any of which may be absent.
class Constraint {
 public:
  Constraint(const Model& model, const Rules& rules);

  // The caller's own prefix may stand before the opening.
  bool allows(llama_token token, bool heedsOpening = true);
  // Sets the logits of the tokens that may not come next to -infinity.
  void apply(llama_token_data_array& candidates, bool heedsOpening = true);
  // Throws if the token breaks the grammar.
  void accept(llama_token token);
  // See Matcher. Where no grammar applies yet, it is the rest of the opening, and `text` must be empty.
  std::optional<std::string> forcedAfter(const std::string& text);

 private:
  bool isReasoning() const;
  void applyGrammar(llama_token_data_array& candidates);
  void followGrammar(llama_token token);
  bool grammarApplies() const;
  bool isInsideAnswer() const;
  bool beginsOpening(const std::string& text) const;
  bool leadsToOpening(llama_token token) const;
  void followOpening(llama_token token, bool wasReasoning);

  const llama_vocab* vocab_;
  std::string opening_;  // Emptied once the reply has it.
  std::vector<llama_token>
      thinkingStart_;  // What is left of the tag, while the reply may still reason first.
  std::string said_;   // The text so far outside the reasoning, while there is an `opening_`.
  llama_sampler_ptr budget_;
  std::optional<Matcher> matcher_;
  std::optional<Triggers> awaited_;  // Until one of these comes, a lazy grammar allows anything.
  bool lazy_ = false;
  bool waitsForAnswer_ = false;  // The grammar does not describe the reasoning.
};

}  // namespace kvchat
