#include "context.h"

#include <map>
#include <utility>

#include "devices.h"
#include "exit.h"

namespace kvchat {
namespace {

// Lives for as long as some context in the process uses it. Only `open` calls this, one at a time.
std::shared_ptr<ThreadPool> commonPool(int size) {
  static std::map<int, std::weak_ptr<ThreadPool>> pools;
  auto pool = pools[size].lock();
  if (!pool) pools[size] = pool = std::make_shared<ThreadPool>(size);
  return pool;
}

void open(Context& context, llama_context_params params, bool sharesThreads) {
  Model& model = *context.model;
  context.ranks = params.pooling_type == LLAMA_POOLING_TYPE_RANK;
  if (params.embeddings && !context.ranks && model.metadata("pooling_type").empty())
    params.pooling_type = LLAMA_POOLING_TYPE_MEAN;
  params.abort_callback_data = &context;
  params.abort_callback = [](void* data) {
    const auto& running = *static_cast<Context*>(data);
    // An interrupted shift would rotate some layers twice.
    return (running.interrupted && running.shifting.none()) || running.lane.closing();
  };
  context.llama = context.pool.open(model.llama.get(), params);
  if (!context.llama) throw Failure("NATIVE_FAILURE", "Cannot create the context: " + Log::errors());
  llama_set_adapters_lora(context.llama, model.adapters.data(), model.adapters.size(),
                          model.adapterScales.data());
  context.batch = llama_batch_ext_init(context.llama);
  context.maxOutputs = params.n_outputs_max;
  context.embeds = params.embeddings;
  // A recurrent state forgets nothing, and a shift degrades everyone's quantised or YaRN-scaled keys.
  context.canShift = context.memory() && llama_memory_can_shift(context.memory()) &&
                     !llama_model_is_recurrent(model.llama.get()) &&
                     !llama_model_is_hybrid(model.llama.get()) && params.type_k == GGML_TYPE_F16 &&
                     model.metadata("rope.scaling.type") != "yarn";

  if (!context.threads)
    context.threads =
        sharesThreads ? commonPool(params.n_threads) : std::make_shared<ThreadPool>(params.n_threads);
  llama_attach_threadpool(context.llama, context.threads->ggml, context.threads->ggml);
}

// (model, options, context to share threads with)
Napi::Value create(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  require(model->hasWeights, "A model loaded with vocabularyOnly cannot evaluate tokens");
  const auto params = readContextParams(call[1].As<Napi::Object>());
  const auto context = std::make_shared<Context>(call.Env(), model);
  if (!call[2].IsUndefined()) context->threads = unwrap<Context>(call[2])->threads;
  const auto work = [context, params, sharesThreads = flag(call[1].As<Napi::Object>()["sharesThreads"])] {
    // llama.cpp may write to the model while it makes a context.
    static std::mutex creating;
    std::lock_guard lock(creating);
    open(*context, params, sharesThreads);
    freeAtExit(context, [opened = context.get()] { opened->free(); });
    return 0;
  };
  return context->lane.run(call.Env(), {work, [context](Napi::Env env) { return wrap(env, context); }});
}

Napi::Value describe(const Call& call) {
  const auto context = unwrap<Context>(call[0]);
  auto info = Napi::Object::New(call.Env());
  info["size"] = llama_n_ctx(context->llama);
  info["batchSize"] = llama_n_batch(context->llama);
  info["sequences"] = llama_n_seq_max(context->llama);
  info["threads"] = llama_n_threads(context->llama);
  info["rollback"] = llama_n_rs_seq(context->llama);
  info["canShift"] = context->canShift;
  return info;
}

Napi::Value usedBytes(const Call& call) {
  return Napi::Number::New(call.Env(), llama_state_get_size(unwrapIdle<Context>(call[0])->llama));
}

Napi::Value interrupt(const Call& call) {
  unwrap<Context>(call[0])->interrupted = true;
  return {};
}

// The lane runs jobs in order, so this waits for the one in flight.
Napi::Value dispose(const Call& call) {
  const auto context = std::move(unwrap<Context>(call[0]));
  context->interrupted = true;
  return context->lane.run(call.Env(), {[context] {
                             context->free();
                             return 0;
                           }});
}

}  // namespace

llama_context_params readContextParams(Napi::Object options) {
  llama_context_params params = llama_context_default_params();
  params.n_ctx = integer(options["size"], "size", 1, 1 << 24);
  params.n_seq_max = integer(options["sequences"], "sequences", 1, Context::kMaxSequences);
  params.n_batch = params.n_ubatch = integer(options["batchSize"], "batchSize", params.n_seq_max, 1 << 16);
  params.n_outputs_max = integer(options["maxOutputs"], "maxOutputs", params.n_seq_max, params.n_batch);
  params.n_rs_seq = integer(options["rollback"], "rollback", 0, params.n_batch > 2 ? params.n_batch - 2 : 0);
  params.n_threads = params.n_threads_batch = integer(options["threads"], "threads", 1, GGML_MAX_N_THREADS);
  params.type_k = params.type_v = text(options["kvType"]) == "q8_0" ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
  params.embeddings = flag(options["embeddings"]);
  if (flag(options["ranks"])) params.pooling_type = LLAMA_POOLING_TYPE_RANK;
  params.kv_unified = true;
  params.swa_full = false;
  params.no_perf = true;
  require(params.n_ctx >= params.n_batch, "Expected a batchSize no larger than the context's size");
  return params;
}

ThreadPool::ThreadPool(int size) {
  ggml_threadpool_params params = ggml_threadpool_params_default(size);
  params.poll = 1;  // Spin for a few milliseconds: across the gap between steps, not between turns.
  ggml = cpuFunction<ggml_threadpool_t(ggml_threadpool_params*)>("ggml_threadpool_new")(&params);
}

ThreadPool::~ThreadPool() { cpuFunction<void(ggml_threadpool_t)>("ggml_threadpool_free")(ggml); }

int32_t Context::compute(const std::function<int32_t()>& batch) {
  ++threads->waiting;
  std::lock_guard turn(threads->inUse);
  --threads->waiting;
  AssertionTrap lifted(false);
  const int32_t status = batch();
  if (status < 0) throw Failure("NATIVE_FAILURE", "llama.cpp could not evaluate the batch: " + Log::errors());
  shifting.reset();
  return status;
}

void Context::free() {
  if (batch) llama_batch_ext_free(std::exchange(batch, nullptr));
  if (llama) llama_free(std::exchange(llama, nullptr));
  threads.reset();
}

void defineContext(Napi::Object exports) {
  define(exports, "contextCreate", create);
  define(exports, "contextDescribe", describe);
  define(exports, "contextUsedBytes", usedBytes);
  define(exports, "contextInterrupt", interrupt);
  define(exports, "contextDispose", dispose);
}

}  // namespace kvchat
