#include <chat.h>

#include <ctime>
#include <iomanip>
#include <sstream>

#include "model.h"

namespace kvchat {
namespace {

struct Template {
  static constexpr const char* kName = "chat template";
  std::weak_ptr<Model> model;
  common_chat_templates_ptr parsed;
  bool isJinja;
};

template <typename Work>
double asTemplateWork(Work work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    throw Failure("TEMPLATE_ERROR", std::string("The chat template failed: ") + error.what());
  }
}

// (model, source, isJinja)
Napi::Value create(const Call& call) {
  const auto model = unwrap<Model>(call[0]);
  const auto chat = std::make_shared<Template>(Template{model, nullptr, flag(call[2])});
  const auto parse = [model, chat, source = text(call[1])] {
    return asTemplateWork([&] { chat->parsed = common_chat_templates_init(model->llama.get(), source); });
  };
  return model->lane.run(call.Env(), {parse, [chat](Napi::Env env) { return wrap(env, chat); }});
}

// (template, JSON of a TemplateInput)
Napi::Value render(const Call& call) {
  const auto chat = unwrap<Template>(call[0]);
  const auto model = chat->model.lock();
  if (!model) throw Failure("DISPOSED", "The Model was disposed");
  const auto prompt = std::make_shared<std::string>();
  const auto apply = [model, chat, prompt, json = text(call[1])] {
    return asTemplateWork([&] {
      const auto request = common_json::parse(json);
      common_chat_templates_inputs inputs;
      inputs.use_jinja = chat->isJinja;
      inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
      for (const auto& [name, value] : request.at("variables").items()) {
        inputs.chat_template_kwargs[name] = value.dump();
      }
      const auto params = common_chat_templates_apply(chat->parsed.get(), inputs);
      auto rendering = common_json::object();
      rendering["prompt"] = params.prompt.str();
      rendering["replyHeader"] = params.generation_prompt;
      *prompt = rendering.dump_safe();
    });
  };
  return model->lane.run(call.Env(),
                         {apply, [prompt](Napi::Env env) { return Napi::String::New(env, *prompt); }});
}

Napi::Value builtInNames(const Call& call) {
  std::vector<const char*> names(llama_chat_builtin_templates(nullptr, 0));
  llama_chat_builtin_templates(names.data(), names.size());
  auto list = Napi::Array::New(call.Env());
  for (uint32_t i = 0; i < names.size(); ++i) list[i] = names[i];
  return list;
}

// (format, milliseconds since 1970): strftime in local time, as templates expect.
Napi::Value formatTime(const Call& call) {
  const auto seconds = static_cast<std::time_t>(call[1].As<Napi::Number>().Int64Value() / 1000);
  const std::tm* local = std::localtime(&seconds);
  require(local != nullptr, "The time is out of range");
  std::ostringstream out;
  out << std::put_time(local, text(call[0]).c_str());
  return Napi::String::New(call.Env(), out.str());
}

}  // namespace

void defineTemplate(Napi::Object exports) {
  define(exports, "templateCreate", create);
  define(exports, "templateRender", render);
  define(exports, "templateBuiltInNames", builtInNames);
  define(exports, "formatTime", formatTime);
}

}  // namespace kvchat
