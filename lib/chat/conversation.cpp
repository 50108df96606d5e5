#include "chat/conversation.h"

#include <array>

#include "config/spelling.h"
#include "readers/characters.h"
#include "readers/json_syntax.h"

namespace trainer {
namespace {

using jinja::Json;

constexpr auto role_aliases = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"human", "user"},
    {"gpt", "assistant"},
    {"model", "assistant"},
    {"function_call", "assistant"},
    {"observation", "tool"},
    {"function", "tool"},
    {"function_response", "tool"},
    {"ipython", "tool"},
});
constexpr std::array media_keys{"image", "images", "audio", "audios", "video", "videos"};
constexpr std::array switch_keys{"weight", "train", "training", "loss"};

bool is_among(std::string_view key, std::span<const char* const> keys) {
  return std::ranges::any_of(keys, [&](const char* each) { return same_name(key, each); });
}

Json to_json(JsonValue value) {
  using enum simdjson::dom::element_type;
  Json json;
  // clang-format off
  switch (value.type()) {
    case STRING: return std::string_view(value);
    case INT64: return static_cast<int64_t>(value);
    case UINT64: return static_cast<uint64_t>(value);
    case DOUBLE: return static_cast<double>(value);
    case BOOL: return static_cast<bool>(value);
    // clang-format on
    case ARRAY:
      json = Json::array();
      for (const JsonValue item : simdjson::dom::array(value)) json.push_back(to_json(item));
      break;
    case OBJECT:
      json = Json::object();
      // Appending takes constant time, where inserting by key would search.
      for (const auto member : simdjson::dom::object(value)) {
        json.get_ref<Json::object_t&>().emplace_back(member.key, to_json(member.value));
      }
      break;
    default:
      break;
  }
  return json;
}

Json parsed(std::string_view text, std::string_view key) {
  simdjson::dom::parser parser;
  return to_json(parse_json(parser, text, format_text("has text in \"{}\" that is", key)));
}

/// A value that may be written as JSON inside a text.
Json unquoted(JsonValue value, std::string_view key) {
  return value.is_string() ? parsed(std::string_view(value), key) : to_json(value);
}

/// The form of Transformers, with the arguments as an object, which is how servers hand them to a template.
Json tool_call(Json call) {
  if (call.is_object()) {
    for (auto item = call.begin(); item != call.end();) item = item->is_null() ? call.erase(item) : std::next(item);
    if (!call.contains("function")) {
      Json wrapped{{"type", "function"}};
      if (call.contains("id")) wrapped["id"] = call["id"];
      wrapped["function"] = std::move(call);
      call = std::move(wrapped);
    }
  }
  if (!call.is_object() || !call["function"].is_object() || !call["function"]["name"].is_string()) {
    throw RowError(R"(has a tool call with no name; a call is {{"function": {{"name": ..., "arguments": ...}}}})");
  }
  if (!call.contains("type")) call["type"] = "function";
  Json& function = call["function"];
  if (!function.contains("arguments") && function.contains("parameters")) {
    function["arguments"] = Json(function["parameters"]);
    function.erase("parameters");
  }
  Json& arguments = function["arguments"];
  if (arguments.is_string()) {
    const std::string text = arguments;
    arguments = is_blank(text) ? Json() : parsed(text, "arguments");
  }
  if (arguments.is_null()) arguments = Json::object();
  return call;
}

void add_calls(Json& message, Json calls) {
  if (!calls.is_array()) calls = Json::array({std::move(calls)});
  for (Json& call : calls) message["tool_calls"].push_back(tool_call(std::move(call)));
}

std::string text_of(JsonValue value, std::string_view key) {
  if (value.is_string()) return std::string(std::string_view(value));
  if (value.is_null()) return "";
  throw RowError("has {} as a message's \"{}\", which must be text", kind_of(value), key);
}

/// Joins a list of parts. A tool's result may be any JSON.
std::string content_of(JsonValue value, std::string_view key, bool is_result) {
  const auto is_part = [](JsonValue item) { return item["type"].is_string(); };
  const bool has_parts = value.is_array() && value.at(0).error() == simdjson::SUCCESS && is_part(value.at(0).value());
  if (is_result && !has_parts && !value.is_string() && !value.is_null()) return json_text(to_json(value));
  if (!value.is_array()) return text_of(value, key);
  std::string text;
  for (const JsonValue part : simdjson::dom::array(value)) {
    const std::string_view type = is_part(part) ? std::string_view(part["type"]) : "text";
    if (type != "text" && type != "input_text" && type != "output_text") {
      throw RowError("has a message with a part of the type {}, but only text can be learnt", excerpt(type));
    }
    if (!part.is_string() && !part["text"].is_string()) {
      throw RowError("has the part {} in a message, which has no \"text\"", excerpt(simdjson::minify(part)));
    }
    text += part.is_string() ? std::string_view(part) : std::string_view(part["text"]);
  }
  return text;
}

/// A message's members, sorted by what they mean.
struct Members {
  explicit Members(JsonValue message) {
    std::optional<JsonValue> from;
    std::optional<JsonValue> value;
    if (message.is_object()) {
      for (const auto member : simdjson::dom::object(message)) {
        if (same_name(member.key, "role")) {
          role = member.value;
        } else if (same_name(member.key, "content")) {
          content = member.value;
        } else if (same_name(member.key, "from")) {
          from = member.value;
        } else if (same_name(member.key, "value")) {
          value = member.value;
        } else if (is_filled(member.value)) {
          others.push_back(member);
        }
      }
    }
    if (!role || (role->is_null() && from)) {
      role = from;
      if (value && (!content || content->is_null())) content = value;
    }
    if (!content) content = value;
    if (!role || (!content && others.empty())) refuse(message);
  }

  [[noreturn]] static void refuse(JsonValue message) {
    throw RowError(R"(has the message {}; a message is an object with "role" and "content")",
                   excerpt(simdjson::minify(message)));
  }

  std::optional<JsonValue> role;
  std::optional<JsonValue> content;
  std::vector<simdjson::dom::key_value_pair> others;
};

std::string standard_role(std::string_view given) {
  std::string role = lower_case(trimmed(given));
  const auto* alias = std::ranges::find(role_aliases, role, [](const auto& pair) { return pair.first; });
  return alias == role_aliases.end() ? role : std::string(alias->second);
}

void refuse_media(std::string_view key) { throw RowError("has \"{}\", but only text can be learnt", key); }

std::optional<JsonValue> find_filled(JsonValue row, const char* name) {
  for (const auto member : simdjson::dom::object(row)) {
    if (same_name(member.key, name) && is_filled(member.value)) return member.value;
  }
  return std::nullopt;
}

}  // namespace

std::string json_text(const Json& value) {
  static const jinja::Template writer("{{ value | tojson }}", "JSON");
  return writer.render({{"value", value}}, 0);
}

void Conversation::add(std::string_view role, std::string content) {
  learnt.push_back(role == "assistant" && !content.empty());
  auto& members = messages.emplace_back(Json::value_t::object).get_ref<Json::object_t&>();
  members.reserve(2);
  members.emplace_back("role", role);
  members.emplace_back("content", std::move(content));
}

void add_bare_message(Conversation& conversation, JsonValue message) {
  const Members members(message);
  if (!members.content) Members::refuse(message);
  conversation.add(standard_role(text_of(*members.role, "role")), text_of(*members.content, "content"));
}

void add_message(Conversation& conversation, JsonValue message) {
  const Members members(message);
  const std::string given_role = text_of(*members.role, "role");
  const std::string role = standard_role(given_role);
  const bool is_call = same_name(given_role, "function_call") && members.content;
  conversation.add(role, members.content && !is_call ? content_of(*members.content, "content", role == "tool") : "");
  Json& added = conversation.messages.back();
  if (is_call) add_calls(added, unquoted(*members.content, "function_call"));
  bool is_wanted = true;
  for (const auto& [key, value] : members.others) {
    if (is_among(key, media_keys)) {
      refuse_media(key);
    } else if (is_among(key, switch_keys)) {
      is_wanted = flag_in(value, RowField(std::string(key))) && is_wanted;
    } else if (is_among(key, reasoning_keys)) {
      for (const char* name : reasoning_keys) added[name] = text_of(value, key);
    } else if (same_name(key, "tool_calls") || same_name(key, "function_call")) {
      add_calls(added, unquoted(value, key));
    } else {
      added[key] = to_json(value);
    }
  }
  const bool says_more = !members.others.empty() || is_call;
  const bool has_more = says_more && (added.contains("tool_calls") || added.contains(reasoning_keys[0]));
  if (!members.content && !has_more) Members::refuse(message);
  conversation.learnt.back() = is_wanted && role == "assistant" && (conversation.learnt.back() || has_more);
}

void add_messages(Conversation& conversation, JsonValue list, const RowField& field) {
  simdjson::dom::parser spare;
  for (const JsonValue message : list_in(list, field, spare)) add_message(conversation, message);
}

void add_surroundings(Conversation& conversation, JsonValue row) {
  for (const auto member : simdjson::dom::object(row)) {
    if (is_among(member.key, media_keys) && is_filled(member.value)) refuse_media(member.key);
  }
  std::vector<Json>& messages = conversation.messages;
  if (const auto system = find_filled(row, "system")) {
    if (!system->is_string()) throw RowError("has {} in \"system\", which must be text", kind_of(*system));
    // A conversation that opens with its own has no need of it.
    if (messages.empty() || (messages[0]["role"] != "system" && messages[0]["role"] != "developer")) {
      messages.insert(messages.begin(), Json{{"role", "system"}, {"content", std::string_view(*system)}});
      conversation.learnt.insert(conversation.learnt.begin(), false);
    }
  }
  for (const char* key : {"functions", "tools"}) {
    const auto value = find_filled(row, key);
    if (!value) continue;
    Json& tools = conversation.tools = unquoted(*value, key);
    if (tools.is_object()) tools = Json::array({Json(tools)});
    for (Json& tool : tools) {
      if (tool.is_string()) tool = parsed(tool.get<std::string>(), key);
      if (!tool.is_object()) throw RowError("has \"{}\" that are not a list of objects", key);
      if (!tool.contains("function") && tool.contains("name")) tool = {{"type", "function"}, {"function", Json(tool)}};
    }
    if (tools.empty()) tools = nullptr;
  }
  if (const auto value = find_filled(row, "chat_template_kwargs")) {
    conversation.variables = unquoted(*value, "chat_template_kwargs");
    if (!conversation.variables.is_object()) throw RowError("has \"chat_template_kwargs\" that are not an object");
  }
}

std::vector<std::string> surrounding_fields() {
  std::vector<std::string> names{"system", "tools", "functions", "chat_template_kwargs"};
  names.insert(names.end(), media_keys.begin(), media_keys.end());
  return names;
}

std::optional<Conversation> find_conversation(JsonValue row) {
  for (const char* name : {"messages", "conversations"}) {
    const auto list = find_filled(row, name);
    if (!list) continue;
    Conversation conversation;
    add_messages(conversation, *list, RowField(name));
    add_surroundings(conversation, row);
    return conversation;
  }
  return std::nullopt;
}

}  // namespace trainer
