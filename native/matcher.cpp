#include "matcher.h"

#include <common.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace {

thread_local int64_t workLeft = std::numeric_limits<int64_t>::max();

}  // namespace

// What XGrammar leaves to its host: see cmake/xgrammar.cmake and vendor/xgrammar-patches.
namespace xgrammar {

void SpendWork(int steps) {
  workLeft -= steps;
  if (workLeft < 0) throw kvchat::TooMuchWork();
}

[[noreturn]] void LogFatalImpl(const std::string&, int, const std::string& message) {
  throw kvchat::Failure("INVALID_ARGUMENT", "The grammar cannot be compiled. " + message);
}

void LogMessageImpl(const std::string&, int, int, const std::string&) {}

}  // namespace xgrammar

namespace kvchat {
namespace {

// In XGrammar's steps, of about 10 ns each. Matching delays every stream, so a reply may take a burst
// and then only a little for each token.
constexpr int64_t kCompileWork = 100'000'000, kBurstWork = 20'000'000, kTokenWork = 500'000;
// Accepted text keeps a parser state for some of its steps, so this bounds a reply's memory.
constexpr int64_t kKeptWork = 100'000'000;
constexpr int64_t kQuickWork = 20'000;

// Takes the work done on this thread, while it lives, out of `allowance`.
class Meter {
 public:
  explicit Meter(int64_t& allowance) : allowance_(allowance) {
    // An interrupted matcher is in no state to go on.
    if (allowance < 0) throw TooMuchWork();
    workLeft = allowance;
  }
  ~Meter() { allowance_ = workLeft; }

 private:
  int64_t& allowance_;
};

xgrammar::GrammarMatcher compile(const xgrammar::TokenizerInfo& tokens, const std::string& grammar) {
  int64_t allowance = kCompileWork;
  Meter meter(allowance);
  // Masks are made when first needed, since most replies need few. Nothing is cached between users.
  xgrammar::GrammarCompiler compiler(tokens, /*max_threads=*/1, /*cache_enabled=*/false,
                                     /*max_memory_bytes=*/-1,
                                     /*enable_dynamic_compilation=*/true);
  return xgrammar::GrammarMatcher(compiler.CompileGrammar(grammar));
}

}  // namespace

const xgrammar::TokenizerInfo& GrammarVocabulary::of(const llama_vocab* vocab) {
  std::lock_guard lock(mutex_);
  if (info_) return *info_;
  std::vector<std::string> pieces(llama_vocab_n_tokens(vocab));
  std::vector<int32_t> ends;
  for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); ++token) {
    pieces[token] = common_token_to_piece(vocab, token);
    if (llama_vocab_is_eog(vocab, token)) ends.push_back(token);
  }
  return info_.emplace(pieces, xgrammar::VocabType::RAW, pieces.size(), ends);
}

Matcher::Matcher(const llama_vocab* vocab, GrammarVocabulary& vocabulary, const std::string& grammar)
    : vocab_(vocab),
      allowance_(kBurstWork),
      keptAllowance_(kKeptWork),
      matcher_(compile(vocabulary.of(vocab), grammar)) {}

void Matcher::apply(llama_token_data_array& candidates) {
  constexpr size_t kMostToTry = 2048;
  Meter meter(allowance_);
  std::vector<int32_t> mask(
      candidates.size > kMostToTry ? xgrammar::GetBitmaskSize(llama_vocab_n_tokens(vocab_)) : 0);
  if (!mask.empty()) {
    int64_t shape = mask.size();
    DLTensor tensor = {mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &shape, nullptr, 0};
    matcher_.FillNextTokenBitmask(&tensor);
  }
  const auto isAllowed = [&](llama_token token) {
    if (llama_vocab_is_eog(vocab_, token)) return matcher_.IsCompleted();
    if (!mask.empty()) return (mask[token / 32] >> token % 32 & 1) != 0;
    if (!matcher_.AcceptToken(token)) return false;
    matcher_.Rollback();
    return true;
  };
  for (size_t i = 0; i < candidates.size; ++i) {
    if (!isAllowed(candidates.data[i].id)) candidates.data[i].logit = -INFINITY;
  }
}

bool Matcher::allows(const std::string& text) {
  Meter meter(allowance_);
  if (!matcher_.AcceptString(text)) return false;
  matcher_.Rollback();
  return true;
}

template <typename Step>
void Matcher::advance(Step step) {
  const int64_t before = allowance_;
  {
    Meter meter(allowance_);
    require(step(), "The reply breaks its grammar");
  }
  lastAdvanceWork_ = before - allowance_;
  keptAllowance_ -= lastAdvanceWork_;
  allowance_ = keptAllowance_ < 0 ? -1 : std::min(kBurstWork, allowance_ + kTokenWork);
}

void Matcher::accept(llama_token token) {
  if (!llama_vocab_is_eog(vocab_, token)) advance([&] { return matcher_.AcceptToken(token); });
}

void Matcher::accept(const std::string& text) {
  advance([&] { return matcher_.AcceptString(text); });
}

std::optional<std::string> Matcher::forcedAfter(const std::string& text) {
  // This runs on the event loop, so a grammar that is slow to match gets no guesses.
  if (lastAdvanceWork_ > kQuickWork || allowance_ < kBurstWork - kTokenWork) return std::nullopt;
  Meter meter(allowance_);
  if (!matcher_.AcceptString(text)) return std::nullopt;
  const std::string forced = matcher_.FindJumpForwardString();
  matcher_.Rollback();
  return forced;
}

}  // namespace kvchat
