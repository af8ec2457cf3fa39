"""Goes through an SDK's request type, and finds out by behaviour what the gateway does with each member.

A member's path is as in "messages<user>.content<text>.text": lists are passed over, and <tag> is the role or type that
tells the alternatives of a union apart. For each path there are requests that differ only in that member.
"""

import collections.abc
import fnmatch
import functools
import json
import re
import typing
from dataclasses import dataclass

import typing_extensions as te

ABSENT = object()
TAGS = ("role", "type")
LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)


def is_list(kind):
    origin = te.get_origin(kind)
    return origin in LISTS or getattr(origin, "__name__", "") == "SequenceNotStr"


def alternatives(kind):
    origin = te.get_origin(kind)
    if origin in (te.Required, te.NotRequired, te.Annotated):
        return alternatives(te.get_args(kind)[0])
    if origin is typing.Union or getattr(origin, "__name__", "") == "UnionType":
        return [each for argument in te.get_args(kind) for each in alternatives(argument)]
    if isinstance(kind, te.TypeAliasType):
        return alternatives(kind.__value__)
    return [] if kind is type(None) else [kind]


@functools.cache
def fields(kind):
    """{name: (type, required)}"""
    hints = te.get_type_hints(kind, include_extras=True)
    return {name: (hint, te.get_origin(hint) is te.Required) for name, hint in hints.items()}


def tag_of(kind):
    """(member, value), or (None, None)"""
    for name in TAGS:
        kinds = alternatives(fields(kind).get(name, (type(None),))[0])
        if len(kinds) == 1 and te.get_origin(kinds[0]) is te.Literal and len(te.get_args(kinds[0])) == 1:
            return name, te.get_args(kinds[0])[0]
    return None, None


def matching(table, path):
    """The value of the first pattern that fits."""
    return next((value for pattern, value in table.items() if fnmatch.fnmatchcase(path, pattern)), ABSENT)


@dataclass
class Trial:
    path: str
    without: dict  # a request that lacks the member, or has its first sample if it is required
    variants: list  # of that request, each with another value of the member


class Walker:
    """`base` is a valid request, and what goes into a list of its own is appended. The tables are by patterns of paths:
    `samples` has values where those of the type will not do, and `contexts` has more members for the request."""

    def __init__(self, base, samples=None, contexts=None):
        self.base, self.samples, self.contexts = base, samples or {}, contexts or {}

    def values(self, kind, path):
        """Some values of the type, each with no more than its required members."""
        if (given := matching(self.samples, path)) is not ABSENT:
            return given
        found = []
        for each in alternatives(kind):
            if te.is_typeddict(each):
                found.append(self.least(each, path))
            elif is_list(each):
                found += [[item] for item in self.values(te.get_args(each)[0], path)]
            elif te.get_origin(each) is te.Literal:
                found += te.get_args(each)[:8]
            else:
                plain = {str: ["one", "two"], bool: [True, False], int: [2, 3], float: [0.25, 0.5]}
                found += plain.get(each, [{"type": "object"}, {"type": "object", "required": ["two"]}])
        return found

    def least(self, kind, path):
        tag, value = tag_of(kind)
        path += f"<{value}>" if tag else ""
        wanted = {name: hint for name, (hint, required) in fields(kind).items() if required or name == tag}
        return {name: self.values(hint, f"{path}.{name}".lstrip("."))[0] for name, hint in wanted.items()}

    def request(self, path, members):
        context = matching(self.contexts, path)
        request = {**self.base, **({} if context is ABSENT else context)}
        for name, value in members.items():
            joins = isinstance(value, list) and isinstance(request.get(name), list)
            request[name] = request[name] + value if joins else value
        return request

    def trials(self, kind, path="", wrap=lambda value: value, within=()):
        for each in alternatives(kind):
            if is_list(each):
                yield from self.trials(te.get_args(each)[0], path, lambda value: wrap([value]), within)
            elif te.is_typeddict(each) and each not in within:
                yield from self.trials_of_members(each, path, wrap, (*within, each))

    def trials_of_members(self, kind, path, wrap, within):
        tag, value = tag_of(kind)
        least = self.least(kind, path) if path else {}
        for name, (hint, required) in fields(kind).items():
            own = f"{path}{f'<{value}>' if tag else ''}.{name}".lstrip(".")

            def put(value, name=name):
                return wrap({**least, name: value})

            variants = [self.request(own, put(value)) for value in self.values(hint, own)]
            # A member that can have only one value is compared with a request that lacks its whole object.
            alone = path and (name == tag or required) and len(variants) == 1
            yield Trial(own, self.request(own, wrap(ABSENT) if alone else wrap(least)), variants)
            yield from self.trials(hint, own, put, within)


def pruned(value):
    """Without what is ABSENT."""
    if isinstance(value, dict):
        return {name: pruned(member) for name, member in value.items() if member is not ABSENT}
    return [pruned(item) for item in value if item is not ABSENT] if isinstance(value, list) else value


def without_noise(value):
    """An answer without its random ids and its times."""
    if isinstance(value, dict):
        noisy = ("id", "call_id", "item_id", "created", "created_at", "completed_at", "timings")
        return {name: without_noise(member) for name, member in value.items() if name not in noisy}
    return [without_noise(item) for item in value] if isinstance(value, list) else value


def observe(scripted, gateway, route, request, says):
    """(the member that a 400 names, or None; what the daemon was asked and what came back)"""
    scripted.scripts.clear()
    scripted.say(says)
    before = len(scripted.requests)
    answer = gateway.ask(route, request)
    if answer.status == 400:
        error = answer.json["error"]
        return error.get("param") or error["message"].split()[0], None
    assert answer.status == 200 or "the mask forbids" in answer.text, answer.text
    body = answer.events if answer.text.startswith(("data:", "event:", ":")) else answer.json
    return None, (scripted.requests[before:], json.dumps(without_noise(body)))


def names(parameter, path):
    """Whether the parameter is the member, something in it, something that holds it, or the tag of that."""
    said, own = re.sub(r"\[\d+\]", "", parameter).split("."), re.sub(r"<[^>]*>", "", path).split(".")
    shared = min(len(said), len(own))
    return said[:shared] == own[:shared] or (said[-1] in TAGS and said[:-1] == own[: len(said) - 1])


def classify(trial, look):
    """It is "honoured" if some value changes what `look` observes, or else "refused", or else "ignored"."""
    baseline = look(pruned(trial.without))
    refusals = []
    for refusal, seen in map(look, trial.variants):
        if refusal is None and seen != baseline[1]:
            return "honoured"
        refusals += [] if refusal is None else [refusal]
    if any(not names(refusal, trial.path) for refusal in refusals):
        return f"refused as {refusals}"
    return "refused" if refusals else "ignored"


def check(kind, walker, look, harmless):
    """Fails if a member is ignored and fits no pattern in `harmless`, or if a pattern fits no member that is ignored.
    Returns each path's class."""
    classes, look_once = {}, functools.cache(lambda text: look(json.loads(text)))
    for trial in walker.trials(kind):
        if classes.get(trial.path) != "honoured":
            classes[trial.path] = classify(trial, lambda request: look_once(json.dumps(request)))
    listed = {path for path in classes if any(fnmatch.fnmatchcase(path, pattern) for pattern in harmless)}
    wrong = {
        path: found
        for path, found in classes.items()
        if found not in ("honoured", "refused") and (found != "ignored" or path not in listed)
    }
    assert not wrong, json.dumps(wrong, indent=1)
    ignored = [path for path, found in classes.items() if found == "ignored"]
    stale = [pattern for pattern in harmless if not fnmatch.filter(ignored, pattern)]
    assert not stale, stale
    return classes


class OnceWalker(Walker):
    """The same types come in dozens of places. Each is gone through once in each member of the request, once for each
    role, and once more among the tools that a history brings."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.walked = set()

    def trials_of_members(self, kind, path, wrap, within):
        place = kind, re.match(r"\w*(<(user|assistant|system)>)?", path)[0], ".tool" in path
        if place not in self.walked:
            self.walked.add(place)
            yield from super().trials_of_members(kind, path, wrap, within)
