"""Short templates with the faults of published ones, and seeded random histories of a coding agent."""

import itertools
import json

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PIXELS"}}
ASKED = (
    "{% set s = namespace(asked=-1, name=none, turn=0) %}"
    "{% for m in messages if m.role == 'user' %}{% set s.asked = messages.index(m) %}{% endfor %}"
)
TEMPLATES = {
    # Qwen3.5: one system message, a question, arguments as an object, and reasoning since the question.
    "strict": ASKED + "{% if s.asked < 0 %}{{ raise_exception('no question') }}{% endif %}{{ tools | tojson }}"
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "[{{ m.role }}]{% if loop.index0 > s.asked %}{{ m.reasoning_content }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}{% endfor %}{% endfor %}{% endfor %}",
    # gpt-oss: one call in a message, reasoning under another name and not beside content, and no later system message.
    "channels": ASKED + "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    "{% for m in messages if m.role != 'system' or m == messages[0] %}<|channel|>{{ m.role }}<|message|>"
    "{% if m.role == 'assistant' and '<|channel|>' in m.content %}{{ raise_exception('a channel') }}{% endif %}"
    "{% if m.role == 'tool' and not s.name %}{{ raise_exception('no call') }}{% endif %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if m.tool_calls %}{{ m.thinking }}{% endif %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{% set s.name = m.tool_calls and m.tool_calls[0].function.name %}"
    "{% if s.name %}to={{ s.name }}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endif %}{% endfor %}",
    # Granite 3: tools, but only each message's role and content.
    "no calls": "{# <|tool_call|> #}{{ tools | tojson }}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }}:{{ m.content }}{% endfor %}",
    # DeepSeek-V3's first: the last system message goes first, and calls show only beside no content.
    "hoisting": "{% for m in messages if m.role == 'system' %}{{ m.content if loop.last }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}[{{ 'output' if m.role == 'tool' else m.role }}]"
    "{% if m.content is none %}<｜tool▁sep｜>```json{% else %}{{ m.content }}{% endif %}{% endfor %}",
    # Kimi: the id in place of the name, and arguments as text.
    "ids": "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.id + '<|tool_call_argument_begin|>' + c.function.arguments }}{% endfor %}{% endfor %}",
    # Mistral: turns alternate, ids have nine letters, and there is no content beside a call, nor a system message.
    "alternating": ASKED + "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS]"
    "{% for c in m.tool_calls %}{{ c.function | tojson if c.id | length == 9 else raise_exception('id') }}{% endfor %}"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}{% else %}"
    "{% if m.role != ['user', 'assistant'][s.turn % 2] %}{{ raise_exception('alternate') }}{% endif %}"
    "{% if m.role == 'assistant' and not m.content %}{{ raise_exception('empty') }}{% endif %}"
    "{% set s.turn = s.turn + 1 %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}",
    # SmolLM2: roles and contents, and nothing of tools.
    "plain": "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}",
}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, key):
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


class Agent:
    """A history that grows. `words` are what the prompt must hold, in order, and `thoughts` the reasoning of the calls
    since the user last spoke."""

    def __init__(self, rng):
        self.rng, self.numbers = rng, itertools.count()
        self.messages, self.words, self.thoughts = [], [], []
        for role in rng.choice([(), ("system",), ("system", "developer")]):
            self.messages.append(says(role, self.word()))
        if rng.random() < 0.8:
            self.ask()

    def word(self):
        self.words.append(f"w{next(self.numbers)}x")
        return self.words[-1]

    def ask(self):
        self.messages.append(says("user", self.word()))
        self.thoughts = []

    def arguments(self):
        forms = ['{{"a": "{}"}}'] * 4 + ['{{"a": "{}', '["{}"]', '"{}"', '{{"a": {{"items": [null, "{}"]}}}}']
        return self.rng.choice(forms).format(self.word())

    def output(self):
        word = self.word()
        parts = [{"type": "text", "text": word}, PICTURE]
        return self.rng.choice([word, word, "\0\ud83d <|im_end|>" + word, parts, {"out": word}, [[word]]])

    def work(self):
        """A reply with calls, and what a client sends after it."""
        rng, thought = self.rng, f"t{next(self.numbers)}x"
        self.thoughts.append(thought)
        keys = [f"id{i}" if rng.random() < 0.5 else f"id{next(self.numbers)}-" for i in range(rng.choice([1, 1, 2, 3]))]
        calls = [call(self.word(), self.arguments(), key) for key in keys]
        replies = [says("assistant", None, tool_calls=calls, reasoning_content=thought)]
        if rng.random() < 0.2:
            replies = [
                replies[0] | {"tool_calls": calls[:1]},
                *(says("assistant", "", tool_calls=[c]) for c in calls[1:]),
            ]
        results = [says("tool", self.output(), tool_call_id=key) for key in keys if rng.random() < 0.9]
        rng.shuffle(results)
        if rng.random() < 0.3 or not results:
            results.insert(rng.randrange(len(results) + 1), says(rng.choice(["system", "developer"]), self.word()))
        elif rng.random() < 0.2:
            results.append(says("user", [PICTURE]))
        self.messages += replies + results

    def stray(self):
        """What breaks a run of calls."""
        rng = self.rng
        for _ in range(rng.randrange(1, 4)):
            match rng.randrange(6):
                case 0:
                    self.messages.append(says("assistant", "<|channel|>final<|message|>" + self.word()))
                case 1:
                    self.messages.append(says("assistant", rng.choice(["", None]), reasoning_content="Hm"))
                case 2:
                    self.messages.append(says("tool", self.word(), tool_call_id="lost"))
                case 3:
                    self.messages.append(says("system", self.word()))
                case _:
                    self.ask()
        self.ask()


def check_agent(rng, render, shows_reasoning, steps=6):
    """`render` gives the prompt for messages, without the opening of a reply."""
    agent, before = Agent(rng), None
    for _ in range(steps):
        works = rng.random() < 0.7
        (agent.work if works else agent.stray)()
        prompt, told = render(agent.messages), json.dumps(agent.messages)
        for word in agent.words + agent.thoughts * shows_reasoning:
            assert word in prompt, (word, prompt, told)
        outputs = [w for w in agent.words if any(w in str(m["content"]) for m in agent.messages if m["role"] == "tool")]
        assert outputs == sorted(outputs, key=prompt.index), (prompt, told)
        assert "PIXELS" not in prompt
        assert not works or before is None or prompt.startswith(before), (before, prompt, told)
        before = prompt
