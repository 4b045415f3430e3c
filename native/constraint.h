#pragma once

#include <llama-cpp.h>

#include <string>

#include "reply_format.h"

namespace kvchat {

// A grammar and a reasoning budget, either of which may be absent.
class Constraint {
 public:
  // `grammar`, if not empty, replaces the format's. A negative budget is no limit.
  Constraint(const llama_vocab* vocab, const std::string& grammar, const ReplyFormat* format, int32_t budget);

  bool allows(llama_token token) const;
  // Sets the logits of the tokens that may not come next to -infinity.
  void apply(llama_token_data_array& candidates) const;
  // Throws if the token breaks the grammar.
  void accept(llama_token token);

 private:
  bool grammarApplies() const;

  llama_sampler_ptr grammar_, budget_;
  bool lazy_ = false;
};

}  // namespace kvchat
