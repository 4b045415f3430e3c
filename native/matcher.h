#pragma once

#include <llama.h>
#include <xgrammar/xgrammar.h>

#include <mutex>
#include <optional>
#include <string>

#include "failure.h"

namespace kvchat {

struct TooMuchWork : Failure {
  TooMuchWork()
      : Failure("INVALID_ARGUMENT", "The grammar or schema is too large or too ambiguous to follow") {}
};

// A model's tokens as XGrammar needs them, worked out for its first grammar.
class GrammarVocabulary {
 public:
  const xgrammar::TokenizerInfo& of(const llama_vocab* vocab);

 private:
  std::mutex mutex_;
  std::optional<xgrammar::TokenizerInfo> info_;
};

// Follows one reply through a grammar. Every call throws TooMuchWork once the reply has used up its share.
class Matcher {
 public:
  Matcher(const llama_vocab* vocab, GrammarVocabulary& vocabulary, const std::string& grammar);

  // Sets the logits of the tokens that may not come next to -infinity.
  void apply(llama_token_data_array& candidates);
  bool allows(const std::string& text);
  // These throw if the grammar is broken.
  void accept(llama_token token);
  void accept(const std::string& text);
  // The text that would have to follow `text`, or nothing if `text` may not come next.
  std::optional<std::string> forcedAfter(const std::string& text);

 private:
  template <typename Step>
  void advance(Step step);

  const llama_vocab* vocab_;
  int64_t allowance_, keptAllowance_, lastAdvanceWork_ = 0;
  xgrammar::GrammarMatcher matcher_;
};

}  // namespace kvchat
