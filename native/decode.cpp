#include <algorithm>

#include "context.h"
#include "sampler.h"

namespace kvchat {
namespace {

constexpr int32_t kFull = 1, kInterrupted = 2;

struct Step {
  struct Draw {
    std::shared_ptr<Sampler> sampler;
    int32_t batchIndex;  // Of the last token that is not a guess.
    size_t run;
    std::vector<llama_token> guesses;
  };
  std::vector<Draw> draws;
  std::vector<int32_t> outputs;
  std::bitset<Context::kMaxSequences> sequences;
};

// Returns the batch index of the last token.
int32_t addTokens(Context& context, llama_seq_id sequence, llama_pos position, Span<llama_token> tokens) {
  require(tokens.size > 0, "Expected at least one token to evaluate");
  int32_t index = -1;
  for (const llama_token token : tokens) {
    index = llama_batch_ext_add_token(context.batch, sequence, token);
    require(index >= 0, "The batch holds more tokens than the context's batchSize");
    llama_batch_ext_set_pos(context.batch, index, &position);
    ++position;
  }
  return index;
}

void addRun(Context& context, Step& step, Napi::Object run) {
  const llama_seq_id sequence = context.sequence(run["sequence"]);
  require(!step.sequences[sequence], "A sequence may appear only once in a batch");
  const size_t runIndex = step.sequences.count();
  step.sequences.set(sequence);

  const auto tokens = context.model->tokens(run["tokens"]);
  const llama_pos next = llama_memory_seq_pos_max(context.memory(), sequence) + 1;
  const Napi::Value position = run["position"];
  const int32_t last = addTokens(context, sequence,
                                 position.IsUndefined() ? next : integer(position, "position", next), tokens);
  const Napi::Value samplerHandle = run["sampler"];
  const int32_t guessed =
      integer(run["guessed"], "guessed", 0, samplerHandle.IsUndefined() ? 0 : tokens.size - 1);
  const int32_t outputs =
      integer(run["outputs"], "outputs", samplerHandle.IsUndefined() ? 0 : guessed + 1, tokens.size);
  for (int32_t index = last - outputs + 1; index <= last; ++index) {
    llama_batch_ext_set_output_logits(context.batch, index, true);
    step.outputs.push_back(index);
  }
  if (samplerHandle.IsUndefined()) return;
  const auto sampler = unwrapIdle<Sampler>(samplerHandle);
  require(sampler->model.lock() == context.model, "The Sampler belongs to another model");
  step.draws.push_back({occupy(sampler), last - guessed, runIndex, {tokens.end() - guessed, tokens.end()}});
}

// Samples after each guess that turns out right, so the result is what one token a step would give.
void drawTokens(Context& context, const Step::Draw& draw, llama_token& sampled, int32_t& confirmed) {
  for (confirmed = 0;; ++confirmed) {
    sampled = draw.sampler->sample(llama_get_logits_ith(context.llama, draw.batchIndex + confirmed));
    if (static_cast<size_t>(confirmed) == draw.guesses.size() || sampled != draw.guesses[confirmed]) return;
    if (llama_vocab_is_eog(context.model->vocab(), sampled)) return;
  }
}

int32_t process(Context& context, llama_process_type type) {
  return context.compute([&] { return llama_process(context.llama, type, context.batch); });
}

std::shared_ptr<Context> beginBatch(Napi::Value handle) {
  const auto context = occupy(unwrapIdle<Context>(handle));
  context->interrupted = false;
  llama_batch_ext_clear(context->batch);
  return context;
}

// (context, runs, out): fills in each run's token, then its confirmed guesses, and resolves with llama.cpp's
// status.
Napi::Value decode(const Call& call) {
  const auto context = beginBatch(call[0]);
  require(!context->embeds && context->memory(), "This context makes embeddings; it cannot decode");
  Step step;
  forEach(call[1], [&](Napi::Value run) { addRun(*context, step, run.As<Napi::Object>()); });
  const auto sampled = span<llama_token>(call[2]);
  require(step.sequences.any() && sampled.size == 2 * step.sequences.count(), "Expected at least one run");
  require(step.outputs.size() <= static_cast<size_t>(context->maxOutputs),
          "The batch asks for more rows of logits than the context's maxOutputs");
  context->outputs.clear();
  const auto work = [context, step = std::move(step), sampled] {
    const int32_t status = process(*context, LLAMA_PROCESS_TYPE_DECODE);
    // A device may still be at work, even on an interrupted batch.
    llama_synchronize(context->llama);
    if (status == kFull || status == kInterrupted) return status;
    context->outputs = step.outputs;
    for (const auto& draw : step.draws) {
      drawTokens(*context, draw, sampled.data[draw.run], sampled.data[sampled.size / 2 + draw.run]);
    }
    return status;
  };
  return context->lane.run(call.Env(), {work, nullptr, pin(call[2])});
}

// (context, row, out)
Napi::Value logits(const Call& call) {
  const auto context = unwrapIdle<Context>(call[0]);
  require(!context->outputs.empty(), "The last decode produced no logits");
  const int32_t row = integer(call[1], "row", 0, context->outputs.size() - 1);
  const auto out = span<float>(call[2]);
  require(out.size == static_cast<size_t>(context->model->vocabularySize()), "Expected one float per token");
  std::copy_n(llama_get_logits_ith(context->llama, context->outputs[row]), out.size, out.data);
  return {};
}

// (context, texts' tokens, out): one vector for each text, or its score if the context ranks.
Napi::Value embed(const Call& call) {
  const auto context = beginBatch(call[0]);
  const auto pooling = llama_pooling_type(context->llama);
  require(context->embeds, "Create the context with embeddings: true");
  require(pooling != LLAMA_POOLING_TYPE_NONE && (pooling == LLAMA_POOLING_TYPE_RANK) == context->ranks,
          "The model does not pool its tokens into one embedding");
  size_t count = 0;
  int32_t last = -1;
  forEach(call[1], [&](Napi::Value tokens) {
    require(count < llama_n_seq_max(context->llama), "Expected at most one text for each sequence");
    last = addTokens(*context, count++, 0, context->model->tokens(tokens));
  });
  for (int32_t index = 0; index <= last; ++index)
    llama_batch_ext_set_output_embd(context->batch, index, true);
  const auto out = span<float>(call[2]);
  const size_t width = context->ranks ? 1 : llama_model_n_embd_out(context->model->llama.get());
  require(count > 0 && out.size == count * width, "Expected one float per dimension");
  const auto work = [context, out, count, width] {
    if (context->memory()) llama_memory_clear(context->memory(), false);
    const int32_t status =
        process(*context, context->memory() ? LLAMA_PROCESS_TYPE_DECODE : LLAMA_PROCESS_TYPE_ENCODE);
    for (size_t sequence = 0; sequence < count; ++sequence) {
      const float* pooled = status == 0 ? llama_get_embeddings_seq(context->llama, sequence) : nullptr;
      if (pooled == nullptr) throw Failure("ABORTED", "The embedding was interrupted");
      std::copy_n(pooled, width, out.data + sequence * width);
    }
    return 0;
  };
  return context->lane.run(call.Env(), {work, nullptr, pin(call[2])});
}

}  // namespace

void defineDecode(Napi::Object exports) {
  define(exports, "decode", decode);
  define(exports, "logits", logits);
  define(exports, "embed", embed);
}

}  // namespace kvchat
