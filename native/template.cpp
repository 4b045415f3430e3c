#include <chat.h>
#include <json-schema-to-grammar.h>

#include <cstring>
#include <ctime>
#include <iomanip>
#include <sstream>

#include "model.h"
#include "reply_format.h"

namespace kvchat {
namespace {

// llama.cpp continues only a message that has text. This noncharacter stands for it, and is then cut off.
constexpr const char* kTextStart = "\xEF\xB7\x93";

std::string withoutTextStart(std::string text) {
  const size_t at = text.size() - std::min(text.size(), std::strlen(kTextStart));
  return text.compare(at, std::string::npos, kTextStart) == 0 ? text.substr(0, at) : text;
}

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

Napi::Value capabilities(const Call& call) {
  return Napi::String::New(call.Env(),
                           common_chat_templates_get_caps(unwrap<Template>(call[0])->parsed.get()).dump());
}

common_chat_templates_inputs readInputs(const common_json& request) {
  common_chat_templates_inputs inputs;
  inputs.messages = common_chat_msgs_parse_oaicompat(request.at("messages"));
  inputs.tools = common_chat_tools_parse_oaicompat(request.at("tools"));
  inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(request.at("toolChoice").get<std::string>());
  inputs.parallel_tool_calls = request.at("parallelCalls").get<bool>();
  inputs.enable_thinking = request.at("thinking").get<bool>();
  inputs.reasoning_format = COMMON_REASONING_FORMAT_AUTO;
  if (request.contains("opensText")) {
    auto& opened = inputs.messages.emplace_back();
    opened.role = "assistant";
    opened.content = kTextStart;
    inputs.continue_final_message = COMMON_CHAT_CONTINUATION_CONTENT;
  }
  if (request.contains("schema")) inputs.json_schema = request.at("schema").dump();
  for (const auto& [name, value] : request.at("variables").items())
    inputs.chat_template_kwargs[name] = value.dump();
  return inputs;
}

template <typename Strings>
Napi::Array toArray(Napi::Env env, const Strings& strings) {
  auto list = Napi::Array::New(env);
  for (const auto& item : strings) list[list.Length()] = item;
  return list;
}

// (template, JSON of its inputs, isLong): resolves with a NativeRendering.
Napi::Value render(const Call& call) {
  const auto chat = unwrap<Template>(call[0]);
  const auto model = chat->model.lock();
  if (!model) throw Failure("DISPOSED", "The Model was disposed");
  const auto format = std::make_shared<ReplyFormat>();
  const auto apply = [model, chat, format, json = text(call[1])] {
    return asTemplateWork([&] {
      auto inputs = readInputs(common_json::parse(json));
      inputs.use_jinja = chat->isJinja;
      // A built-in template cannot continue a message, and its header opens the text anyway.
      if (!chat->isJinja && inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE)
        inputs.messages.pop_back();
      auto& params = format->params = common_chat_templates_apply(chat->parsed.get(), inputs);
      params.generation_prompt = withoutTextStart(params.generation_prompt);
      format->parser = common_chat_parser_params(params);
      format->parser.parser = std::move(params.parser);
      format->hasTools = !inputs.tools.empty();
      format->grammarCoversHeader = chat->isJinja && !params.grammar.empty();
      if (params.grammar.empty() && !inputs.json_schema.empty()) {
        params.grammar = json_schema_to_grammar(common_json::parse(inputs.json_schema));
      }
    });
  };
  const auto result = [format](Napi::Env env) {
    auto& params = format->params;
    auto rendering = Napi::Object::New(env);
    rendering["prompt"] = withoutTextStart(std::exchange(params.prompt, {}).str());
    rendering["replyHeader"] = params.generation_prompt;
    rendering["structured"] = format->hasTools || !params.grammar.empty();
    rendering["grammar"] = std::exchange(params.grammar, {});
    rendering["reasons"] = params.supports_thinking;
    rendering["thinkingEnd"] = params.thinking_end_tags.empty() ? "" : params.thinking_end_tags[0];
    rendering["preserved"] = toArray(env, params.preserved_tokens);
    rendering["stops"] = toArray(env, params.additional_stops);
    rendering["handle"] = wrap(env, format);
    return rendering;
  };
  if (flag(call[2])) return model->runSlow(call.Env(), {apply, result});
  return model->lane.run(call.Env(), {apply, result});
}

// (format, text, isPartial): the message in OpenAI's JSON.
Napi::Value parseReply(const Call& call) {
  const auto message = common_chat_parse(common_chat_input(text(call[1])), flag(call[2]),
                                         unwrap<ReplyFormat>(call[0])->parser);
  return Napi::String::New(call.Env(), message.to_json_oaicompat().dump_safe());
}

Napi::Value builtInNames(const Call& call) {
  std::vector<const char*> names(llama_chat_builtin_templates(nullptr, 0));
  llama_chat_builtin_templates(names.data(), names.size());
  return toArray(call.Env(), names);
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
  define(exports, "templateCapabilities", capabilities);
  define(exports, "templateRender", render);
  define(exports, "templateBuiltInNames", builtInNames);
  define(exports, "parseReply", parseReply);
  define(exports, "formatTime", formatTime);
}

}  // namespace kvchat
