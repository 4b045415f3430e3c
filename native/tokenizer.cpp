#include "model.h"

namespace kvchat {
namespace {

// (model, text, parseSpecial, out): the token count, negated when `out` is too short.
std::function<double()> encoding(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  require(llama_vocab_type(model->vocab()) != LLAMA_VOCAB_TYPE_NONE, "The model has no vocabulary");
  return [model, input = text(call[1]), parseSpecial = flag(call[2]), out = span<llama_token>(call[3])] {
    return llama_tokenize(model->vocab(), input.data(), input.size(), out.data, out.size, false,
                          parseSpecial);
  };
}

Napi::Value encode(const Call& call) { return Napi::Number::New(call.Env(), encoding(call)()); }

Napi::Value encodeAsync(const Call& call) {
  return unwrap<Model>(call[0])->lane.run(call.Env(), {encoding(call), nullptr, pin(call[3])});
}

// (model, tokens, showControl, out): the byte count, negated when `out` is too short.
Napi::Value pieces(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  const bool showControl = flag(call[2]);
  const auto out = span<uint8_t>(call[3]);
  size_t size = 0;
  for (const llama_token token : model->tokens(call[1])) {
    const size_t offset = std::min(size, out.size);
    size += std::abs(llama_token_to_piece(model->vocab(), token, reinterpret_cast<char*>(out.data) + offset,
                                          out.size - offset, 0, showControl));
  }
  return Napi::Number::New(call.Env(), size > out.size ? -static_cast<double>(size) : size);
}

// (model, out): fills one byte of flags per token, as binding/addon.ts names them.
Napi::Value classify(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  const auto out = span<uint8_t>(call[1]);
  require(out.size == static_cast<size_t>(model->vocabularySize()), "Expected one byte per token");
  for (size_t token = 0; token < out.size; ++token) {
    const int attributes = llama_vocab_get_attr(model->vocab(), token);
    out.data[token] = (attributes & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN) ? 1 : 0) |
                      (attributes & LLAMA_TOKEN_ATTR_USER_DEFINED ? 2 : 0) |
                      (llama_vocab_is_eog(model->vocab(), token) ? 4 : 0);
  }
  return {};
}

Napi::Value describe(const Call& call) {
  const llama_vocab* vocab = unwrap<Model>(call[0])->vocab();
  auto info = Napi::Object::New(call.Env());
  info["size"] = llama_vocab_n_tokens(vocab);
  info["bos"] = llama_vocab_bos(vocab);
  info["eos"] = llama_vocab_eos(vocab);
  info["separator"] = llama_vocab_sep(vocab);
  info["addsBos"] = llama_vocab_get_add_bos(vocab);
  info["addsEos"] = llama_vocab_get_add_eos(vocab);
  info["addsSeparator"] = llama_vocab_get_add_sep(vocab);
  info["wordPiece"] = llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_WPM;
  return info;
}

}  // namespace

void defineTokenizer(Napi::Object exports) {
  define(exports, "tokenizerDescribe", describe);
  define(exports, "tokenizerClassify", classify);
  define(exports, "tokenizerEncode", encode);
  define(exports, "tokenizerEncodeAsync", encodeAsync);
  define(exports, "tokenizerPieces", pieces);
}

}  // namespace kvchat
