"""Seeded random templates. Most expressions have the type that their place needs, so most templates render."""

VARIABLES = {
    "s": '  Héllo <b>wORLD</b>, it\'s\n"ΟΔΟΣ" straße\u00a0😀\t\r\n',
    "t": "a,b,,c",
    "i": 3,
    "j": -7,
    "f": 2.5,
    "nothing": None,
    "words": ["b", "A", "", "a", "é"],
    "numbers": [3, 1, 2, 1],
    "d": {"b": 1, "A": [1e-5, 1e16, 0.1, True, None], "items": {"é\x7f": "\\\x01'"}, "c": {}},
    "rows": [{"role": "user", "n": 2}, {"role": "Tool", "n": 1, "x": {"y": "z"}}, {"role": "user", "n": 0}],
}

# A capital letter stands for an expression: String, Integer, Boolean, List, Words, Dict, or Any. V is a variable.
LEAVES = {
    "S": ["s", "t", "''", "','", "'a'", '"l"', r"'\n'", "' '", r"'\x41\u00e9\101\q'", "'a' 'b'", "'}}'", "words[0]"],
    "I": ["i", "j", "0", "1", "2", "-1", "1_0", "numbers.0"],
    "B": ["true", "False", "u is defined", "nothing is none"],
    "L": ["numbers", "words", "rows", "[]", "d.A"],
    "W": ["words", "['x', 'Y']"],
    "D": ["d", "{}", "rows[1]", "d['items']"],
    "A": ["nothing", "u", "f", "1.0", "1e-7", "V", "V", "V", "ns.a", "ns.b", "d.missing"],
}
FORMS = {
    "S": """S + S; (A ~ A); S.strip(); S.lstrip(S); S.rstrip(S); (S|trim); (A|trim(S)); S.upper(); S.lower(); S.title()
        S.capitalize(); (A|upper); (S|title); (S|capitalize); S.replace(S, S); S.replace(S, S, I); (A|replace(S, A))
        S[I:]; S[:I]; S[I:I]; S[I:I:I]; S[::-1]; (A|string); (A|tojson); (A|tojson(indent=I)); (L|join(S)); S.join(W)
        (D|tojson(sort_keys=true, separators=(',', ':'))); (A|tojson(ensure_ascii=true)); (S * I); (S|indent(I, B, B))
        (S|indent); (S if B else S); (S|reverse); (rows|join(S, attribute='role')); ('%s=%d%%' % (A, I)); m(A)
        '{}{{{}}}{k}'.format(A, I, k=S); ('%s'|format(A)); S.removeprefix(S); S.removesuffix(S); m(A, y=A); m()
        (S + (S|safe))|join; (A|e)|join; (u|default(S)); S.split(',')[-1]; strftime_now('%d %b %Y, %A %-d %H:%M%z')""",
    "I": """I + I; I - I; I * I; (I // I); (I % I); (I + I); (I|abs) ** 2; -I; (L|length); (S|length); (D|count)
        (A|int); ('12'|int); (' 1.9'|int); S.find(S); S.find(S, I); S.rfind(S); S.count(S); (numbers|sum); (numbers|max)
        (rows|sum(attribute='n')); numbers.index(1); L.count(A); (I if B else I)""",
    "B": """A == A; A != A; I < I; I <= I < I; S >= S; (L > L); S in S; A in L; S not in D; not B; (B and B); B or B
        (A is string); (A is mapping); (A is iterable); (A is sequence); (A is number); (A is not none); (A is defined)
        (A is boolean); (A is integer); (A is float); (A is true); (A is false); (I is odd); (I is divisibleby 3)
        (A is eq(A)); (A is in(L)); (A is sameas false); S.startswith(S); S.endswith((S, S)); S.isspace(); S.isdigit()
        not (L|select); (A is callable); (D.items is defined); (D.pop is defined); (D['keys'] is defined)""",
    "L": """W; [A, A]; [A,]; (L + L); L[I:]; L[I:I:I]; L[::-1]; (L * I); (S|list); (D|list); (L|reverse|list)
        (D|items|list); (D.items()|list); (D.values()|list); (D|dictsort); (D|dictsort(true, reverse=B))
        (range(I)|list); (range(I, I, I)|list); (L|select|list); (L|reject('string')|list); (L|map('string')|list)
        (numbers|select('>', I)|list); (rows|selectattr('role', 'equalto', 'user')|list); (rows|rejectattr('n')|list)
        (rows|map(attribute='x.y', default=A)|list); (rows|sort(attribute='role')); (S.partition(',')|list)""",
    "W": """S.split(); S.split(S); S.split(S, I); S.split(none, I); S.rsplit(S, I); S.rsplit(none, I); S.splitlines()
        S.splitlines(true); (W|sort); (W|sort(B, B)); (W|unique|list)
        (W|map('replace', S, S)|list); (D.keys()|list)""",
    "D": "{S: A, 'k': A}; {'k': {I: A} }; dict(a=A, b=A); dict(D, b=A); dict(D, z=A, **D)",
    "A": """S; S; I; B; L; D; (A, A); (A,); L[I]; S[I]; D[S]; D.b; D.get(S); D.get(S, A); (A or A); (A and A); (A if B)
        (L|first); (L|last); (W|min); (A|default(A)); (A|default(A, true)); I / I; f * I; (f // I); (I % f); (A|float)
        (A + A); (A)[A]; (A|length); (A|list); 2 ** I""",
}
TEXTS = ["", "", "x", " ", "\n", "  \n  ", "y\n", "\r\n\t", " z ", "{ ", "\n\n", "\u00a0"]
LOOP = ["index", "index0", "revindex", "revindex0", "first", "last", "length", "previtem", "nextitem", "cycle(1,2)"]
NAMES = ["a", "b", "i"]


class Writer:
    def __init__(self, rng):
        self.rng = rng

    def fill(self, form, depth):
        """Replaces each capital letter that stands alone, outside a string."""
        parts = form.split("'")
        for index in range(0, len(parts), 2):
            padded = f" {parts[index]} "
            parts[index] = "".join(
                self.expression(c, depth) if c in "SIBLWDAV" and before != "." and not after.isalpha() else c
                for before, c, after in zip(padded, padded[1:], padded[2:], strict=False)
            )
        return "'".join(parts)

    def expression(self, kind, depth):
        if kind == "V":
            return self.rng.choice(NAMES)
        if depth <= 0 or self.rng.random() < 0.2:
            return self.fill(self.rng.choice(LEAVES[kind]), 0)
        form = self.rng.choice(FORMS[kind].replace("\n", ";").split(";")).strip()
        text = self.fill(form, depth - (len(form) > 1))
        return f"({text})" if self.rng.random() < 0.8 else text

    def tag(self, form, opening="{%", closing="%}"):
        left, right = (
            self.rng.choice(["", "", "-", "+"]),
            self.rng.choice(["", "", "-", "" if closing == "}}" else "+"]),
        )
        return f"{opening}{left} {self.fill(form, 1)} {right}{closing}{self.rng.choice(TEXTS)}"

    def block(self, depth, in_loop=False):
        return "".join(self.statement(depth, in_loop) for _ in range(self.rng.randint(1, 3)))

    def statement(self, depth, in_loop):
        rng, tag = self.rng, self.tag
        if depth == 0 or rng.random() < 0.45:
            simple = [tag(rng.choice(["V", "V", "A", "ns.a"]), "{{", "}}") for _ in range(3)]
            simple += [tag(rng.choice(["set V = A", "set V = I", "set ns.a = A", "set a, b = I, S"])) for _ in range(2)]
            simple.append(rng.choice([tag("note", "{#", "#}"), "{% raw %}\n {{ x }} " + tag("endraw")]))
            if in_loop:
                simple.append(tag("loop." + rng.choice(LOOP), "{{", "}}"))
                simple.append(tag("if B") + tag(rng.choice(["break", "continue"])) + tag("endif"))
            return rng.choice(simple)
        kind = rng.choice(["if", "if", "for", "for", "set", "filter", "macro"])
        body = self.block(depth - 1, kind == "for" or (in_loop and kind == "if"))
        if kind == "macro":
            return tag("macro k(a, b=V)") + body.replace("k(", "m(") + tag("endmacro") + tag("k(A)", "{{", "}}")
        heads = {
            "if": ["if A", "if B"],
            "for": ["for V in L", "for V in W if V != ns.a", "for a, b in D.items()", "for V in D", "for V in u"],
            "set": ["set V", "set ns.a | trim"],
            "filter": ["filter upper", "filter trim | replace(S, S)"],
        }
        for more in {"if": ["elif B", "else"], "for": ["else"]}.get(kind, []):
            if rng.random() < 0.4:
                body += tag(more) + self.block(depth - 1)
        return tag(rng.choice(heads[kind])) + body + tag("end" + kind)


START = "{% set ns = namespace(a='b') %}{% macro m(x, y=t) %}<{{ x }}{{ y }}>{% endmacro %}"


def random_expression(rng):
    return START + "{{ " + Writer(rng).expression("A", rng.randint(1, 3)) + " }}"


def random_statements(rng):
    return START + rng.choice(TEXTS) + Writer(rng).block(3)
