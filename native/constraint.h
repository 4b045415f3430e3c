#pragma once

#include <llama-cpp.h>

#include <memory>
#include <string>
#include <vector>

#include "reply_format.h"

namespace kvchat {

struct Rules {
  std::string grammar;                  // If not empty, it replaces the format's.
  std::shared_ptr<ReplyFormat> format;  // The reasoning tags, and the grammar unless `genericCalls` has it.
  std::shared_ptr<ReplyFormat> genericCalls;  // For a template that has no calls of its own.
  std::string opening;                        // Apart from any reasoning, the reply must begin with this.
  int32_t reasoningBudget = -1;               // Negative for no limit.
};

// A grammar, a reasoning budget and a forced opening, any of which may be absent.
class Constraint {
 public:
  Constraint(const llama_vocab* vocab, const Rules& rules);

  // The caller's own prefix may stand before the opening.
  bool allows(llama_token token, bool heedsOpening = true) const;
  // Sets the logits of the tokens that may not come next to -infinity.
  void apply(llama_token_data_array& candidates, bool heedsOpening = true) const;
  // Throws if the token breaks the grammar.
  void accept(llama_token token);

 private:
  bool isReasoning() const;
  bool grammarApplies() const;
  bool beginsOpening(const std::string& text) const;
  bool leadsToOpening(llama_token token) const;
  void followOpening(llama_token token, bool wasReasoning);

  const llama_vocab* vocab_;
  std::string opening_;  // Emptied once the reply has it.
  std::vector<llama_token>
      thinkingStart_;  // What is left of the tag, while the reply may still reason first.
  std::string said_;   // The text so far outside the reasoning, while there is an `opening_`.
  llama_sampler_ptr grammar_, budget_;
  bool lazy_ = false;
};

}  // namespace kvchat
