"""Preference pairs for a tiny model with a tokenizer and a chat template of its own."""

import json
import random

import tokenizers
import transformers
from support.experiments import make_model, write_config

WORDS = ["red", "green", "blue", "sky", "sea", "is", "the", "né", "nè", "why"]
LENGTH = 30
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_base(folder, family="llama", **changes):
    """Saves a model as folder/base, and returns its tokenizer."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<end>", "<system>", "<user>", "<assistant>"]
    bpe.train_from_iterator([" ".join(WORDS * 2)], 290, min_frequency=1, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        eos_token="<end>",
        pad_token="<end>",
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(make_model(folder / "base", family, vocab_size=290, **changes))
    return tokenizer


def text_pairs(count, seed=0):
    """Some of their answers are too long for LENGTH."""
    draw = random.Random(seed)

    def words(most):
        return "".join(" " + word for word in draw.choices(WORDS, k=draw.randint(1, most)))

    return [{"prompt": "why" + words(8), "chosen": words(LENGTH), "rejected": words(12)} for _ in range(count)]


def message(role, content):
    return {"role": role, "content": content}


def as_messages(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [message(role, pair[key])] for key, role in roles.items()}


def sides_of(tokenizer, pair, length=LENGTH):
    """The number of the prompt's tokens, and each side's ids with them, by TRL's rules."""
    if isinstance(pair["prompt"], str):
        prompt = tokenizer.encode(pair["prompt"])
        sides = [tokenizer.encode(pair["prompt"] + pair[side] + tokenizer.eos_token) for side in ("chosen", "rejected")]
    else:
        prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, return_dict=False)
        sides = [
            tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_dict=False)
            for side in ("chosen", "rejected")
        ]
    shared = next(n for n in range(len(prompt), -1, -1) if all(side[:n] == prompt[:n] for side in sides))
    return shared, [side[:length] for side in sides]


def write_pairs(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def pairs_config(folder, rows, **sections):
    write_pairs(folder / "train.jsonl", rows)
    data = {"sequence_length": LENGTH, "append_eos": True} | sections.pop("data", {})
    return write_config(folder, data=data, **{"preference": {"loss": "dpo"}} | sections)
