#include "jinja/value.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

namespace trainer::jinja {

void Heap::out_of_steps() const { throw Fault("the template takes more than {} steps", limits_.steps); }

void Heap::too_deep() { throw Fault("macros, expressions or values are nested more than {} deep", max_depth); }

void* Heap::do_allocate(size_t bytes, size_t alignment) {
  // A value's size has 32 bits.
  const size_t limit = std::min<size_t>(limits_.bytes, UINT32_MAX);
  if (bytes > limit - bytes_) throw Fault("the template's output and values take more than {} bytes", limit);
  bytes_ += bytes;
  return memory_.allocate(std::max<size_t>(bytes, 1), alignment);
}

std::string describe(const Value& value) {
  static constexpr std::array names = {"a missing argument",
                                       "an undefined value",
                                       "none",
                                       "a boolean",
                                       "an integer",
                                       "a float",
                                       "a string",
                                       "a list",
                                       "a tuple",
                                       "a range",
                                       "a view of a dict",
                                       "a generator",
                                       "a dict",
                                       "a namespace",
                                       "a loop",
                                       "a macro",
                                       "a function"};
  if (value.is(Kind::undefined) && value.size > 0) return format_text("'{}', which is undefined", value.view());
  return names[static_cast<size_t>(value.kind)];
}

Text::Text(Heap& heap, size_t capacity)
    : heap_(heap), data_(static_cast<char*>(heap.allocate(capacity, 1))), capacity_(capacity), origins_(&heap) {}

void Text::append(std::string_view bytes) {
  if (bytes.empty()) return;
  if (bytes.size() > capacity_ - size_) {
    capacity_ = 2 * size_ + bytes.size() + 64;
    data_ = static_cast<char*>(std::memcpy(heap_.allocate(capacity_, 1), data_, size_));
  }
  std::memcpy(data_ + size_, bytes.data(), bytes.size());
  size_ += bytes.size();
}

void Text::append(const Value& string) {
  rewrite(string, [this](std::string_view bytes) { append(bytes); });
}

void Text::attribute(size_t begin, const Json* source) {
  if (!source || begin == size_) return;
  if (!origins_.empty() && origins_.back().source == source && origins_.back().end == begin) {
    origins_.back().end = size_;
  } else {
    if (origins_.empty()) origins_.reserve(4);
    origins_.push_back({begin, size_, source});
  }
}

size_t Text::first_origin(size_t offset) const {
  return std::ranges::upper_bound(origins_, offset, {}, &Origin::end) - origins_.begin();
}

Value Text::value() {
  Value result = string(view());
  result.text = heap_.make<Text>(std::move(*this));
  return result;
}

Value Text::joined(Heap& heap, const Value& left, const Value& right) {
  Text* text = left.text;
  if (text && left.chars + left.size == text->data_ + text->size_ && right.size <= text->capacity_ - text->size_) {
    text->append(right);
    Value longer = left.substring(0, left.size + right.size);
    longer.markup = false;
    return longer;
  }
  Text fresh(heap, size_t{left.size} + left.size / 2 + right.size + 48);
  fresh.append(left);
  fresh.append(right);
  return fresh.value();
}

Value Items::joined(Heap& heap, const Value& left, const Value& right) {
  Items* items = left.owner;
  if (!items || left.items + left.size != items->data() + items->size() ||
      right.size > items->capacity() - items->size()) {
    items = heap.make<Items>(Items(heap, size_t{left.size} + left.size / 2 + right.size));
    items->assign(left.items, left.items + left.size);
  }
  for (const Value& item : right.span()) items->push_back(item);
  const uint32_t size = left.size + right.size;
  return {.kind = left.kind, .size = size, .items = items->data() + items->size() - size, .owner = items};
}

Value generator(Heap& heap, const Items& items) {
  return {.kind = Kind::generator, .rest = heap.make<Value>(items.value())};
}

Value from_json(Heap& heap, const Json& json) {
  const Heap::Level level(heap);
  Value value = none();
  if (json.is_string()) {
    const auto& text = json.get_ref<const std::string&>();
    if (text.size() > INT32_MAX) throw Fault("a string has {} bytes, and the limit is 2 GiB", text.size());
    value = string(text);
  } else if (json.is_object()) {
    Items items(heap, 2 * json.size());
    for (const auto& [key, member] : json.get_ref<const Json::object_t&>()) {
      items.push_back(string(key));
      items.push_back(from_json(heap, member));
    }
    value = items.value(Kind::dict);
  } else if (json.is_array()) {
    Items items(heap, json.size());
    for (const Json& item : json.get_ref<const Json::array_t&>()) items.push_back(from_json(heap, item));
    value = items.value();
  } else if (json.is_boolean()) {
    value = boolean(json.get<bool>());
  } else if (json.is_number_float()) {
    value = real(json.get<double>());
  } else if (json.is_number()) {
    if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) {
      throw Fault("the integer {} does not fit in 64 bits", json.get<uint64_t>());
    }
    value = integer(json.get<int64_t>());
  }
  value.source = &json;
  return value;
}

}  // namespace trainer::jinja
