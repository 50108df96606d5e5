"""Compares the template engine with Jinja2, as Transformers sets it up."""

import datetime
import json
import os
import random
from unittest import mock

import pytest
from jinja2 import TemplateError
from support.programs import run
from support.random_templates import VARIABLES, random_expression, random_statements

SEED = int(os.environ.get("TRAINER_TEST_SEED", "1"))
NOW = datetime.datetime(2026, 3, 7, 9, 5, tzinfo=datetime.UTC)

CALL = {
    "type": "function",
    "id": "abcdef123",
    "function": {"name": "weather", "arguments": {"city": "Köln", "days": 2}},
}
PROPERTIES = {
    "city": {"type": "string", "description": 'Where, as in "Köln" or <Bonn>', "enum": ["Köln", "Bonn"]},
    "days": {"type": ["integer", "null"], "description": "How many", "default": 1.5, "nullable": True},
    "hours": {
        "type": "array",
        "description": "When",
        "items": {"type": "object", "properties": {"h": {"type": "number"}}},
    },
    "bare": {"type": "array", "description": ""},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": PARAMETERS}}]
PLAIN = [
    {"role": "user", "content": " Hi {{ 1 + 1 }} 😀\n"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHello "},
    {"role": "user", "content": "And?"},
    {"role": "assistant", "content": "Done.", "reasoning_content": "so", "thinking": "so"},
]
WITH_TOOLS = [
    PLAIN[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "abcdef123", "content": '{"rain": true}'},
    PLAIN[3],
]
SYSTEM = [{"role": "system", "content": "Be brief."}]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "tools": None, "documents": None, "add_generation_prompt": False}
CONVERSATIONS = [
    TOKENS | changes
    for changes in [
        {"messages": PLAIN},
        {"messages": SYSTEM + PLAIN[:3], "add_generation_prompt": True, "enable_thinking": False},
        {"messages": SYSTEM + WITH_TOOLS, "tools": TOOLS},
        {"messages": WITH_TOOLS[:3], "tools": TOOLS, "add_generation_prompt": True, "enable_thinking": True},
        {"messages": [PLAIN[0], {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]}], "tools": TOOLS},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in PLAIN]},
    ]
]


def theirs(source, variables):
    from transformers.utils import chat_template_utils as utils

    try:
        template = utils._compile_jinja_template(source)
        blocks, spans = [], []
        with mock.patch.object(utils, "datetime", Clock), template.environment.activate_tracker(blocks, spans):
            for block in template.generate(**variables):
                blocks.append(block)  # noqa: PERF402, the tracker reads the list as it grows
    except Exception as error:
        return {"refusal": str(error)} if type(error) is TemplateError else {"error": repr(error)}
    text = "".join(blocks)
    return {"text": text, "generated": [[len(text[:at].encode()) for at in span] for span in spans]}


class Clock:
    @staticmethod
    def now():
        return NOW.replace(tzinfo=None)


def compare(templates, variables):
    """Both must give the same text and spans, or both fail. Returns the share that rendered."""
    request = json.dumps({"templates": list(templates.values()), "variables": variables, "now": int(NOW.timestamp())})
    answers = [json.loads(line) for line in run("render_probe", input=request).stdout.split("\n")[:-1]]
    cases = [(name, given) for name in templates for given in variables]
    wrong = []
    for (name, given), answer in zip(cases, answers, strict=True):
        expected = theirs(templates[name], given)
        if answer != expected and not ("error" in answer and "error" in expected):
            wrong.append(f"{name!r}\n  ours:   {answer}\n  Jinja2: {expected}")
    assert not wrong, f"{len(wrong)} of {len(cases)} differ:\n" + "\n".join(sorted(wrong, key=len)[:10])
    return sum("text" in answer for answer in answers) / len(answers)


def test_published_templates(public_data):
    files = sorted((public_data / "chat-templates").glob("*.jinja"))
    assert compare({file.name: file.read_text() for file in files}, CONVERSATIONS) > 0.7


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
@pytest.mark.parametrize(("write", "count"), [(random_expression, 1000), (random_statements, 250)])
def test_random_templates(write, count):
    rng = random.Random(SEED)
    templates = [write(rng) for _ in range(count)]
    assert compare({source: source for source in templates}, [VARIABLES]) > 0.6


def test_corners():
    templates = [
        "a{% for r in rows %}{% generation %}é{{ r.role }}{% set i = 0 %}{% endgeneration %}{{ i }}{% endfor %}",
        "{% macro m() %}{% generation %}x{% endgeneration %}{% endmacro %}é{{ m() }}",
        "{% for r in rows %}{{ t }}{% endfor %}{% set t = 1 %}",
        "{% macro count(n) %}{{ n }}{{ count(n - 1) if n }}{% endmacro %}{{ count(40) }}",
        "{% macro a(x) %}{% macro b() %}{{ x }}{{ i }}{% endmacro %}{{ b() }}{% endmacro %}{{ a(1) }}{{ a(2) }}",
        "{% set g = numbers|select %}{{ g|first }}{{ 2 in g }}{{ g|list }}{{ g|list }}",
        "{% set a = t ~ 'x' %}{% set b = a ~ 'y' %}{% set c = a ~ 'z' %}{{ [a, b, c, b ~ b] }}",
        "{% set a = numbers + [4] %}{% set b = a + [5] %}{% set c = a + [6] %}{{ [a, b, c, b + b] }}",
        "{% for (a, b), c in [((1, 2), 3)] %}{{ a, b, c }}{% endfor %}",
        "{% if false %}{{ s|unheard_of }}{% endif %}fine",
        "{{ raise_exception('Roles must alternate: ' ~ i) }}",
        "{{ s.__class__ }}{{ d.__class__ }}{{ numbers.append }}{{ range.__globals__ }}",
        "{{ numbers.append(1) }}",
        "{{ range(100001)|length }}",
        "{{ 'İǅ'|lower }} {{ [1e15, 1e16, 1e-4, 1e-5, -0.0, 5e-324, 1e308 * 10]|tojson }}",
        "{{ ['\\u200b\\xad\\U000e0001\\u3000\\x00', \"'\", '\"\\''] }}",
        "x\n",
        "x\r\n\r\n",
        "",
    ]
    assert compare({source: source for source in templates}, [VARIABLES]) > 0.8
