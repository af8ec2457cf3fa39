"""Pieces of Jinja to compare with the real one: chosen, and seeded random."""

VARIABLES = {
    "s": " Héllo, wörld 🙂\n", "t": "a,b,,c", "n": 7, "x": 2.5, "no": False, "nothing": None, "numbers": [3, 1, 2, 1],
    "words": ["b", "A", "c", "a"], "d": {"b": 1, "a": [1.0, None, True], "é": {"q": "\"'\\\x01<"}, "items": 5},
    "people": [{"name": "Bo", "age": 3, "pet": {"kind": "cat"}}, {"name": "al", "age": 30}, {"name": "Cy", "age": 3}],
}  # fmt: skip

EXPRESSIONS = r"""
d ¦ (1,) ¦ () ¦ (1, 'a') ¦ [s, "it's", 1e100, 1e-5, 1e16, 0.1 + 0.2, -0.0] ¦ {1: 2, none: true} ¦ absent ¦ nothing
'a' 'b' ¦ '\u00e9\x41\n\\' ¦ 1_000 ¦ 0x1f ¦ 2 ** 10 ¦ 2 ** -1 ¦ -7 // 2 ¦ -7 % 3 ¦ 7.5 % -2 ¦ 7 / 7 ¦ true + 1 ¦ -2 ** 2
1 < 2 < 2 ¦ 1 == 1.0 ¦ [1, 2] < [1, 3] ¦ 'b' in d ¦ 'ö' in s ¦ 4 not in numbers ¦ 'a' in absent ¦ not no and n or x
n if no ¦ '' or [] ¦ n ~ nothing ~ absent ¦ [0] * 3 + [1] ¦ 2 * 'ab' ¦ '%s %05.1f %d%% %r' % (s, x, n, t) ¦ '%s' % n
s[2] ¦ s[-2] ¦ s[::-1] ¦ s[1:-1:3] ¦ numbers[9] ¦ numbers[-9:2] ¦ numbers.0 ¦ d['items'] ¦ d.é.q ¦ d.z ¦ nothing.a
s.strip() ¦ s.lstrip(' H') ¦ s.rstrip('\n🙂') ¦ s.upper() ¦ s.lower() ¦ s.title() ¦ s.capitalize() ¦ 'ß'.upper()
s.split() ¦ t.split(',') ¦ t.split(',', 1) ¦ t.rsplit(',', 1) ¦ s.split(none, 1) ¦ 'a\r\nb\n\nc\n'.splitlines()
s.startswith((' H', 'x')) ¦ s.endswith('') ¦ s.find('w') ¦ s.rfind('l') ¦ s.find('z') ¦ s.count('l') ¦ s.index('ö')
t.replace(',', '-', 2) ¦ 'é'.replace('', '.') ¦ '-'.join(words) ¦ t.partition(',') ¦ t.rpartition('z') ¦ '7'.zfill(3)
t.removeprefix('a') ¦ t.removesuffix('a') ¦ '12'.isdigit() ¦ 'é'.isalpha() ¦ ' \n'.isspace()
'é'.ljust(3) ¦ t.isupper() ¦ d.keys() | list
'{} {a} {{}}'.format(n, a=s) ¦ '{1}{0:.2f}'.format(x, t) ¦ d.get('z', 1) ¦ d.get('z') ¦ d.é.items() | list
d.values() | list ¦ numbers.index(2) ¦ numbers.count(1) ¦ range(5, 0, -2) | list ¦ dict(a=1) ¦ namespace(a=1).a
d | tojson ¦ d | tojson(indent=2) ¦ d | tojson(sort_keys=true, ensure_ascii=true) ¦ s | tojson(ensure_ascii=true)
d | tojson(separators=(',', ':')) ¦ [[], {}] | tojson(indent=0) ¦ '{"a": [1, 2.0, null]}' | from_json ¦ d | string
s | trim ¦ s | length ¦ s | title ¦ s | capitalize ¦ s | upper ¦ s | wordcount ¦ s | reverse ¦ t | center(9) ¦ t | list
s | replace('l', 'L') ¦ 'a\n\nb' | indent ¦ 'a\n\nb\n' | indent(2, true, true) ¦ (s * 9) | truncate(20) ¦ '<&"' | e
'%s-%s' | format(1, 2) ¦ s | safe ¦ absent | default(1) ¦ '' | d('z', true) ¦ nothing | default(1) ¦ absent | length
'12' | int ¦ 'z' | int(4) ¦ '1.9' | int ¦ '1e3' | float ¦ -x | abs ¦ x | round ¦ 2.675 | round(2) ¦ x | round(0, 'ceil')
numbers | sort ¦ words | sort ¦ words | sort(true, true) ¦ people | sort(attribute='name') ¦ numbers | unique | list
words | unique | list ¦ numbers | sum ¦ people | sum('age') ¦ words | max ¦ people | min(attribute='age') ¦ [] | first
numbers | last ¦ numbers | reverse | list ¦ numbers | join ¦ people | join(', ', 'name') ¦ numbers | batch(3, 0) | list
d | dictsort ¦ d | items | list ¦ d | first ¦ words | map('upper') | list ¦ numbers | select('odd') | list
people | map(attribute='pet.kind', default='-') | list ¦ numbers | reject('in', [1]) | list ¦ [0, 1] | select | list
people | selectattr('age', 'equalto', 3) | map(attribute='name') | list ¦ people | rejectattr('pet') | list | count
people | selectattr('pet', 'defined') | first ¦ people | groupby('age') | map('first') | list
[s is string, s is iterable, s is sequence, d is mapping, d is sequence, n is iterable, absent is iterable]
[no is boolean, no is number, no is integer, n is float, no is false, 0 is false, nothing is none, absent is none]
[n is odd, n is even, n is divisibleby 7, n is gt 7, n is ge(7), n is ne 7, no is sameas false, t is lower]
[absent is undefined, d.z is not defined, range is callable, 'upper' is filter, n is in [7]]
""".strip().replace("\n", " ¦ ").split(" ¦ ")  # fmt: skip

STATEMENTS = [
    "{% for w in words if w != 'A' %}{{ [loop.index, loop.revindex0, loop.first, loop.last, loop.length] }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('x', 'y') }}{% endfor %}",
    "{% for a in [] %}x{% else %}none{% endfor %}{% for a in absent %}x{% endfor %}",
    "{% for c in 'é🙂' %}{{ c }},{% endfor %}",
    "{% for k, (a, b) in [(1, 'xy')] %}{{ k }}{{ b }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% set v = 1 %}{% for i in numbers %}{{ v }}{% set v = i %}{{ v }}{% endfor %}{{ v }}{{ i }}",
    "{% set o = namespace(v=0) %}{% for i in numbers %}{% set o.v = o.v + i %}{% endfor %}{{ o.v }}",
    "{% if 1 %}{% set v = 2 %}{% endif %}{{ v }}{% with v = 3 %}{{ v }}{% endwith %}{{ v }}",
    "{% set block | upper %} a{{ n }} {% endset %}[{{ block }}]{% filter trim %} b {% endfilter %}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{% endmacro %}"
    "{{ m(1) }}{{ m(c=2, a=3) | length }}{{ m() }}",
    "{% macro m(v) %}{% if v is mapping %}{% for k in v %}{{ k }}({{ m(v[k]) }}){% endfor %}{% endif %}{% endmacro %}"
    "{{ m(d) }}",
    "{% macro m() %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, *[2], a=3, **{'b': 4}) }}",
    "{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(v) m() %}{{ v }}{{ n }}{% endcall %}",
    "{% for v in [1, [2, [3]]] recursive %}{{ loop(v) if v is iterable else v * loop.depth }}{% endfor %}",
    "{% for v in [1, 1, 2] %}{{ loop.changed(v) }}{% endfor %}{% set j = joiner('|') %}{{ j() }}a{{ j() }}",
    "{% raw %}{{ n }} {% if %}{% endraw %}{# {{ n }} #}{{ '}}' }}{{ {'a': {'b': 1}}['a'] }}",
]

# For each kind of value, its forms. A capital between guillemets is a value of that kind.
FORMS = {
    "S": "s ¦ t ¦ '' ¦ 'l' ¦ ',' ¦ 'É ß' ¦ words[1] ¦ ‹S› ~ ‹A› ¦ ‹S› + ‹S› ¦ ‹S›[‹N›:] ¦ ‹S›[:‹N›:2] ¦ ‹S› | trim ¦ "
    "‹S›.strip(‹S›) ¦ ‹S› | replace(‹S›, ‹S›) ¦ ‹S› | title ¦ ‹S›.title() ¦ ‹S› | lower ¦ ‹A› | tojson ¦ "
    "‹A› | string ¦ ‹L› | join(‹S›) ¦ ‹S› | indent(‹N›) ¦ ‹S› * ‹N› ¦ ‹S› if ‹A› else ‹S›",
    "N": "n ¦ 0 ¦ 1 ¦ 2 ¦ -3 ¦ ‹N› + ‹N› ¦ ‹N› * ‹N› ¦ ‹N› // ‹N› ¦ ‹N› % ‹N› ¦ ‹S› | length ¦ ‹L› | length ¦ "
    "‹S›.find(‹S›) ¦ ‹S›.count(‹S›) ¦ ‹F› | int",
    "F": "x ¦ 0.1 ¦ 1e15 ¦ -1e-4 ¦ ‹N› / ‹N› ¦ ‹F› * ‹F› ¦ ‹F› - ‹N› ¦ ‹F› % ‹F› ¦ ‹F› // ‹N› ¦ ‹F› | round(‹N›)",
    "L": "numbers ¦ words ¦ [] ¦ d.a ¦ [‹A›, ‹A›] ¦ ‹L› + ‹L› ¦ ‹L›[‹N›:‹N›] ¦ ‹L›[::-1] ¦ ‹S›.split(‹S›) ¦ "
    "‹S›.split() ¦ ‹L› | sort ¦ ‹L› | select | list ¦ ‹L› | map('string') | list ¦ ‹L› | unique | list ¦ ‹S› | list",
    "A": "no ¦ nothing ¦ d ¦ ‹S› ¦ ‹N› ¦ ‹F› ¦ ‹L› ¦ ‹S› ¦ ‹L› ¦ ‹A› == ‹A› ¦ ‹S› < ‹S› ¦ ‹A› in ‹L› ¦ not ‹A› ¦ "
    "‹A› or ‹A› ¦ ‹A› and ‹A› ¦ ‹L›[‹N›] ¦ {‹S›: ‹A›} ¦ ‹A› is iterable ¦ ‹A› | default(‹A›, true)",
}


def random_expression(rng, kind="A", depth=4):
    forms = [form for form in FORMS[kind].split(" ¦ ") if depth or "‹" not in form]
    first, *rest = rng.choice(forms).split("‹")
    return first + "".join(f"({random_expression(rng, part[0], depth - 1)}){part[2:]}" for part in rest)


def random_layout(rng):
    def text():
        return "".join(rng.choices([" ", "\t", "\n", "\n", "\r\n", "a"], k=rng.randrange(4)))

    def tag(start, inside, end):
        marks = ["", "", "-"] + ["+"] * (start != "{{")
        return f"{text()}{start}{rng.choice(marks)} {inside} {rng.choice(marks)}{end}{text()}"

    inner = rng.choice([("{{", "n", "}}"), ("{#", "note", "#}"), ("{%", "set v = 1", "%}")])
    return tag("{%", "if true", "%}") + tag(*inner) + tag("{%", "endif", "%}")
