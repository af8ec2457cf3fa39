"""Templates through kmoe template, against Jinja as transformers sets it up."""

import json
import os
import random
import re

import jinja2.sandbox
import pytest
from templates import EXPRESSIONS, STATEMENTS, VARIABLES, random_expression, random_layout

pytestmark = pytest.mark.sanitizer_every(1)

ROUNDS = int(os.environ.get("KMOE_ROUNDS", "400"))
MESSAGES = [{"role": "user", "content": "Hello"}]


def to_json(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
JINJA.filters |= {"tojson": to_json, "from_json": json.loads}


def expected(source):
    """None if Jinja fails."""
    try:
        return JINJA.from_string(source).render(messages=MESSAGES, **VARIABLES)
    except Exception:
        return None


@pytest.fixture
def render(scripted, tmp_path):
    def run(source, **variables):
        (tmp_path / "t.jinja").write_text(source)
        request = json.dumps({"messages": MESSAGES, "chat_template_kwargs": VARIABLES | variables})
        return scripted.kmoe("template", "--chat-template", tmp_path / "t.jinja", input=request.encode(), text=False)

    return run


def differences(render, sources):
    """Renders all as one template, and halves that until each failure stands alone."""
    result = render("".join(f"{{% with %}}{{{{ '' }}}}{source}{{{{ '' }}}}{{% endwith %}}␞" for source in sources))
    if result.returncode and len(sources) > 1:
        return differences(render, sources[: len(sources) // 2]) + differences(render, sources[len(sources) // 2 :])
    made = [result.stderr.decode()] if result.returncode else result.stdout.decode().split("␞")[:-1]
    right = [expected(f"{{{{ '' }}}}{source}{{{{ '' }}}}") for source in sources]
    return [case for case in zip(sources, made, right, strict=True) if case[1] != case[2]]


def test_expressions(render):
    assert not (found := differences(render, [f"{{{{ {each} }}}}" for each in EXPRESSIONS])), "\n".join(map(str, found))


def test_statements(render):
    assert differences(render, STATEMENTS) == []


def test_random_expressions(render):
    rng = random.Random(1)
    sources = [f"{{{{ {random_expression(rng)} }}}}" for _ in range(ROUNDS)]
    valid = [source for source in sources if expected(source) is not None]
    assert len(valid) > ROUNDS // 2 and differences(render, valid) == []


def test_random_white_space(render):
    rng = random.Random(2)
    assert differences(render, [random_layout(rng) for _ in range(ROUNDS)]) == []


@pytest.mark.parametrize(
    "source, words",
    [
        ("{{ 1 | nofilter }}", "nofilter"),
        ("{{ 1 is notest }}", "notest"),
        ("{{ absent.member }}", "absent"),
        ("{{ 1 + 'a' }}", r"\+"),
        ("{{ 1 // 0 }}", "zero"),
        ("{{ 'a }}", "string"),
        ("{% if 1 %}", "endif"),
        ("{% include '/etc/passwd' %}", "include"),
        ("{{ ''.__class__.__mro__ }}", "__class__"),
    ],
)
def test_an_error_names_its_line(render, source, words):
    assert expected(source) is None
    result = render("one\n{# two\n#}" + source)
    assert result.returncode == 1 and not result.stdout
    assert re.search(f"line 3.*{words}", result.stderr.decode()), result.stderr


def test_what_is_unknown_is_no_error_until_it_is_reached(render):
    assert render("{% if no %}{{ 1 | nofilter }}{{ 1 is notest }}{% endif %}fine").stdout == b"fine"


@pytest.mark.parametrize(
    "source, words",
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deep"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "deep"),
        ("{% set n = namespace(v=[]) %}{% for i in range(9999) %}{% set n.v = [n.v] %}{% endfor %}{{ n.v }}", "deep"),
        ("{{ 'a' * 10**12 }}", "more than"),
        ("{% set n = namespace(v='a') %}{% for i in range(99) %}{% set n.v = n.v ~ n.v %}{% endfor %}", "more than"),
        ("{% set s = 'a' * 10**6 %}{% for i in range(9999) %}{{ s }}{% endfor %}", "more than"),
        ("{{ range(10**9) | list }}", "range"),
    ],
    ids=["steps", "recursion", "brackets", "value", "product", "doubling", "output", "range"],
)
def test_limits(render, source, words):
    result = render(source)
    assert result.returncode == 1 and words in result.stderr.decode(), result.stderr
