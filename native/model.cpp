#include "model.h"

#include <fit.h>
#include <ggml-cpp.h>

#include <algorithm>
#include <optional>

#include "context.h"
#include "exit.h"

namespace kvchat {
namespace {

// llama.cpp's string getters work like snprintf.
template <typename Getter>
std::string readString(Getter get) {
  std::string value(std::max(get(nullptr, 0), 0), '\0');
  get(value.data(), value.size() + 1);
  return value;
}

void loadAdapter(Model& model, const std::string& path) {
  llama_adapter_lora* adapter = llama_adapter_lora_init(model.llama.get(), path.c_str());
  if (adapter == nullptr)
    throw Failure("INVALID_MODEL", "Cannot apply the adapter " + path + ": " + Log::errors());
  model.adapters.push_back(adapter);
}

// Lowers the layers on the GPU until they and the planned context fit in its free memory.
void fit(Model& model, const std::string& path, llama_model_params& params, llama_context_params planned) {
  constexpr size_t kMarginBytes = size_t{1} << 30;
  std::vector<size_t> margins(llama_max_devices(), kMarginBytes);
  model.tensorSplit.resize(llama_max_devices());
  model.placements.resize(llama_max_tensor_buft_overrides());
  // It swaps the global logger.
  static std::mutex fitting;
  std::lock_guard lock(fitting);
  common_fit_params(path.c_str(), &params, &planned, model.tensorSplit.data(), model.placements.data(),
                    margins.data(), planned.n_ctx, nullptr, GGML_LOG_LEVEL_ERROR);
}

Napi::Value create(const Call& call) {
  return wrap(call.Env(), std::make_shared<Model>(call.Env(), flag(call[0])));
}

Napi::Value load(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  const auto options = call[1].As<Napi::Object>();
  llama_model_params params = llama_model_default_params();
  params.n_gpu_layers = integer(options["gpuLayers"], "gpuLayers", -1);
  static ggml_backend_dev_t noDevices[] = {nullptr};
  if (params.n_gpu_layers == 0) params.devices = noDevices;
  params.vocab_only = flag(options["vocabularyOnly"]);
  const bool mapped = flag(options["mmap"]);
  params.load_mode = mapped ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
  params.lazy_mode = mapped ? LLAMA_LAZY_MODE_AUTO : LLAMA_LAZY_MODE_OFF;
  params.use_extra_bufts = !mapped;  // They hold rearranged copies.
  params.progress_callback_user_data = model.get();
  params.progress_callback = [](float progress, void* data) {
    auto& loading = *static_cast<Model*>(data);
    loading.progress = progress;
    return !loading.cancelled && !loading.lane.closing();
  };
  model->hasWeights = !params.vocab_only;
  std::vector<std::string> adapterPaths;
  forEach(options["adapters"], [&](Napi::Value adapter) {
    adapterPaths.push_back(text(adapter.As<Napi::Object>()["path"]));
    model->adapterScales.push_back(real(adapter.As<Napi::Object>()["scale"]));
  });
  const Napi::Value fitFor = options["fitFor"];
  std::optional<llama_context_params> planned;
  if (fitFor.IsObject()) planned = readContextParams(fitFor.As<Napi::Object>());
  const auto work = [model, params, planned, adapterPaths, path = text(options["path"])]() mutable {
    if (planned) fit(*model, path, params, *planned);
    model->llama.reset(llama_model_load_from_file(path.c_str(), params));
    if (!model->llama) throw Failure("INVALID_MODEL", Log::errors());
    freeAtExit(model, [loaded = model.get()] { loaded->llama.reset(); });
    for (const auto& adapterPath : adapterPaths) loadAdapter(*model, adapterPath);
    return 0;
  };
  return model->lane.run(call.Env(), {work});
}

Napi::Value progress(const Call& call) {
  return Napi::Number::New(call.Env(), unwrap<Model>(call[0])->progress);
}

Napi::Value cancel(const Call& call) {
  unwrap<Model>(call[0])->cancelled = true;
  return {};
}

Napi::Value takeLog(const Call& call) {
  return Napi::String::New(call.Env(), unwrap<Model>(call[0])->log->take());
}

const char* memoryKind(const llama_model* llama) {
  if (llama_model_is_recurrent(llama)) return "recurrent";
  if (llama_model_is_hybrid(llama)) return "hybrid";
  return llama_model_n_swa(llama) > 0 ? "sliding" : "dense";
}

Napi::Value describe(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  const llama_model* llama = model->llama.get();
  auto metadata = Napi::Object::New(call.Env());
  for (int32_t i = 0; i < llama_model_meta_count(llama); ++i) {
    const auto key = readString(
        [&](char* out, size_t size) { return llama_model_meta_key_by_index(llama, i, out, size); });
    metadata[key] = readString(
        [&](char* out, size_t size) { return llama_model_meta_val_str_by_index(llama, i, out, size); });
  }
  auto info = Napi::Object::New(call.Env());
  info["metadata"] = metadata;
  info["description"] =
      readString([&](char* out, size_t size) { return llama_model_desc(llama, out, size); });
  info["parameters"] = static_cast<double>(llama_model_n_params(llama));
  info["bytes"] = static_cast<double>(llama_model_size(llama));
  info["trainedContextSize"] = llama_model_n_ctx_train(llama);
  info["embeddingSize"] = llama_model_n_embd_out(llama);
  info["memory"] = memoryKind(llama);
  info["slidingWindow"] = llama_model_n_swa(llama);
  info["generatesText"] = llama_model_has_decoder(llama) && !llama_model_has_encoder(llama) &&
                          !llama_model_is_diffusion(llama) && model->metadata("attention.causal") != "false";
  return info;
}

// (model, path of one of its files)
Napi::Value tensorNames(const Call& call) {
  const auto names = std::make_shared<std::string>();
  const auto read = [names, path = text(call[1])] {
    const gguf_context_ptr file(gguf_init_from_file(path.c_str(), {/*no_alloc=*/true, nullptr}));
    for (int64_t i = 0; file && i < gguf_get_n_tensors(file.get()); ++i)
      names->append(gguf_get_tensor_name(file.get(), i)).append("\n");
    return 0;
  };
  const auto result = [names](Napi::Env env) { return Napi::String::New(env, *names); };
  return unwrap<Model>(call[0])->lane.run(call.Env(), {read, result});
}

}  // namespace

Span<llama_token> Model::tokens(Napi::Value value) const {
  const auto ids = span<llama_token>(value);
  const int32_t size = vocabularySize();
  for (const llama_token id : ids) {
    if (id >= 0 && id < size) continue;
    throw Failure("INVALID_ARGUMENT",
                  "Token " + std::to_string(id) + " is outside the vocabulary of " + std::to_string(size));
  }
  return ids;
}

// Reads `<architecture>.<key>`; empty when absent.
std::string Model::metadata(const std::string& key) const {
  const auto read = [this](const std::string& name) {
    return readString([&](char* out, size_t size) {
      return llama_model_meta_val_str(llama.get(), name.c_str(), out, size);
    });
  };
  return read(read("general.architecture") + "." + key);
}

Napi::Value Model::runSlow(Napi::Env env, Job job) {
  constexpr size_t kMaxSlowLanes = 3;
  const auto quietest = std::min_element(slowLanes.begin(), slowLanes.end(),
                                         [](const Lane& a, const Lane& b) { return a.load() < b.load(); });
  const bool allBusy = quietest == slowLanes.end() || quietest->load() > 0;
  Lane& chosen = allBusy && slowLanes.size() < kMaxSlowLanes ? slowLanes.emplace_back(env, log) : *quietest;
  return chosen.run(env, std::move(job));
}

void defineModel(Napi::Object exports) {
  define(exports, "modelCreate", create);
  define(exports, "modelLoad", load);
  define(exports, "modelProgress", progress);
  define(exports, "modelCancel", cancel);
  define(exports, "modelTakeLog", takeLog);
  define(exports, "modelDescribe", describe);
  define(exports, "modelTensorNames", tensorNames);
  define(exports, "modelRelease", release<Model>);
}

}  // namespace kvchat
