#pragma once

#include <chat.h>

namespace kvchat {

// What a rendering of a chat template says about the reply: its grammar, reasoning tags and parser.
struct ReplyFormat {
  static constexpr const char* kName = "reply format";
  common_chat_params params;
  common_chat_parser_params parser;
  bool hasTools = false;
  bool grammarCoversHeader = false;  // The grammar starts at the reply's header, not after it.
};

}  // namespace kvchat
