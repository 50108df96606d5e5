"""What `trainer import` prints, taken apart."""

import json
import re

import yaml
from support.programs import trainer
from support.published import offline_hub


def keys_of(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        flat |= keys_of(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return flat


class Imported:
    def __init__(self, *arguments, **options):
        done = trainer("import", *arguments, **options)
        self.text, self.warnings = done.stdout, done.stderr
        self.keys = keys_of(yaml.safe_load(self.text))
        rest, _, needless = self.text.partition("\n# Not needed here:\n")
        body, _, unsupported = rest.partition("\n# Unsupported")
        self.needless, self.unsupported = (re.findall(r"^#   ([^ :]+)", part, re.M) for part in (needless, unsupported))
        self.translated = {name for line in re.findall(r"  # ([^;\n]*)", body) for name in line.split(", ")}
        self.named = {*self.needless, *self.unsupported, *self.translated}

    def has(self, expected):
        assert {key: self.keys.get(key) for key in expected} == expected

    def plan(self, folder, ranks, *settings):
        (folder / "imported.yaml").write_text(self.text)
        arguments = ["--config", folder / "imported.yaml", "--ranks", ranks, *(f"--set={s}" for s in settings)]
        return json.loads(
            trainer("plan", *arguments, "--device=a100-40gb", "--json", env=offline_hub(folder / "hub")).stdout
        )
