"""A stand-in for kmoed whose replies a test dictates. Each byte is a token, and so is each marker."""

import collections
import hashlib
import math
import re
import tempfile
import threading
import time
from dataclasses import dataclass, field

import zmq
from harness import pb, run

TEMPLATE = """\
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""
CONTROL = ("<|im_end|>", "<|im_start|>")  # the first is the EOS
LITERAL = ("<think>", "</think>", "<tool_call>", "</tool_call>")


@dataclass
class Script:
    ids: list
    prefill: float = 0
    delay: float = 0
    hold: bool = False
    error: dict | None = None


@dataclass
class Call:
    request: pb.GenerateRequest
    script: Script
    due: float
    mask: bytes
    heard: float = field(default_factory=time.monotonic)
    sent: int = 0
    drafts: list = field(default_factory=list)


class ScriptedDaemon:
    """A request with no reply queued gets "OK". A guided one whose mask forbids the script's next token fails."""

    def __init__(self, template=TEMPLATE, control=CONTROL, literal=LITERAL, context=32768, sampling=None, **tokenizer):
        self.folder = tempfile.TemporaryDirectory(prefix="kmoe-")
        self.endpoint = f"ipc://{self.folder.name}/kmoed.sock"
        self.context, self.sampling = context, sampling
        self.scripts = collections.deque()
        self.requests, self.prompts, self.cancelled = [], [], 0
        self.salts, self.tenants = [], []  # beside `requests`
        self.thread = None
        self.load(template, control, literal, **tokenizer)

    def load(self, template=TEMPLATE, control=CONTROL, literal=LITERAL, **tokenizer):
        """Becomes another model."""
        self.fault = ""
        # With guided_drafts it takes so many from a client, and proposes its script's next `proposed` tokens.
        self.guided_drafts, self.proposed, self.passes, self.masks = 0, 0, 0, []
        self.pieces = [bytes([byte]) for byte in range(256)] + [name.encode() for name in (*control, *literal)]
        self.tokenizer = pb.Tokenizer(
            pieces=b"".join(self.pieces),
            piece_lengths=map(len, self.pieces),
            kinds=bytes(256) + bytes([pb.TOKEN_KIND_CONTROL] * len(control) + [pb.TOKEN_KIND_LITERAL] * len(literal)),
            added_tokens=[{"id": i, "content": self.pieces[i]} for i in range(256, len(self.pieces))],
            chat_templates=[{"name": "default", "source": template}] if template else [],
            **{"byte_level": True, "unknown_id": -1, "eos_token": control[0], **tokenizer},
        )
        self.model = pb.Model(
            name="scripted",
            vocabulary=len(self.pieces),
            context_limit=self.context,
            eos_ids=[256],
            tokenizer_hash=hashlib.sha256(self.tokenizer.SerializeToString()).hexdigest()[:32],
            sampling=self.sampling,
        )

    def encode(self, text):
        markers = b"|".join(map(re.escape, sorted(self.pieces[256:], key=len, reverse=True)))
        ids = {piece: i for i, piece in enumerate(self.pieces)}
        return [ids[piece] for piece in re.findall(b"(?s)" + markers + b"|.", text.encode())]

    def say(self, text, prefill=0, delay=0, hold=False, error=None):
        """Queues a reply: a text or ids. The times are seconds. One that is held never ends, or `error` may end it."""
        ids = self.encode(text) if isinstance(text, str) else list(text)
        self.scripts.append(Script(ids, prefill, delay, hold, error))

    def kmoe(self, *arguments, **keywords):
        return run("kmoe", "--connect", self.endpoint, *arguments, **keywords)

    def start(self):
        self.zmq = zmq.Context()
        self.socket = self.zmq.socket(zmq.ROUTER)
        self.socket.router_mandatory, self.socket.sndhwm, self.socket.linger = 1, 0, 0
        self.socket.bind(self.endpoint)
        self.calls, self.stopping = {}, False
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()

    def stop(self):
        if self.thread:
            self.stopping = True
            self.thread.join()
            self.zmq.destroy()
        self.thread = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        self.folder.cleanup()

    def serve(self):
        while not self.stopping:
            now = time.monotonic()
            wait = min([0.05, *(call.due - now for call in self.calls.values())])
            if self.socket.poll(math.ceil(max(wait, 0) * 1000)):
                peer, message = self.socket.recv_multipart()
                self.answer(peer, pb.Request.FromString(message))
            for key, call in list(self.calls.items()):
                if now >= call.due:
                    self.advance(key, call)
                elif now - call.heard > 0.25:
                    call.heard = now
                    self.reply(key, False, progress={})

    def reply(self, key, last, **body):
        reply = pb.Reply(version=pb.VERSION_CURRENT, id=key[1], last=last, **body)
        try:
            self.socket.send_multipart([key[0], reply.SerializeToString()])
        except zmq.ZMQError:
            self.cancelled += key in self.calls
            last = True
        if last:
            self.calls.pop(key, None)

    def answer(self, peer, request):
        key = (peer, request.id)
        match request.WhichOneof("body"):
            case "status":
                status = {
                    "state": "READY",
                    "model": self.model,
                    "cache": {"context": self.context, "wants_branch_points": True},
                    "fault": self.fault,
                    "kernels": {"guided_drafts": self.guided_drafts},
                }
                self.reply(key, True, status=status)
            case "describe":
                self.reply(key, True, description={"model": self.model, "tokenizer": self.tokenizer})
            case "cancel":
                found = self.calls.pop((peer, request.cancel.id), None) is not None
                self.cancelled += found
                self.reply(key, True, cancelled={"found": found})
            case "guide":
                if call := self.calls.get((peer, request.guide.id)):
                    call.mask, call.due = request.guide.mask, time.monotonic() + call.script.delay
                    call.drafts = list(request.guide.drafts)
                self.reply(key, True, guided={"found": call is not None})
            case "generate":
                self.salts.append(request.cache_salt)
                self.tenants.append(request.tenant)
                self.begin(key, request.generate)

    def begin(self, key, request):
        self.requests.append(request)
        self.prompts.append(
            b"".join(self.pieces[i] for i in request.tokens if i < len(self.pieces)).decode("utf-8", "replace")
        )
        if len(request.tokens) > self.context:
            message = (
                f"the prompt has {len(request.tokens)} tokens, and the context length is {self.context}; shorten it"
            )
            self.reply(key, True, error={"code": "CONTEXT_EXCEEDED", "message": message})
            return
        script = self.scripts.popleft() if self.scripts else Script(list(b"OK"))
        self.calls[key] = Call(
            request, script, time.monotonic() + script.prefill, request.mask, sent=request.reply_tokens
        )

    def advance(self, key, call):
        request, ids = call.request, call.script.ids
        call.due = math.inf
        if call.sent == len(ids) and call.script.hold:
            return
        if call.sent == len(ids) and call.script.error:
            self.reply(key, True, error=call.script.error)
            return
        token = {"id": ids[call.sent] if call.sent < len(ids) else 256}
        if call.mask:
            self.masks.append(call.mask)
        if call.mask and not call.mask[token["id"] // 8] >> token["id"] % 8 & 1:
            said = b"".join(self.pieces[i] for i in ids[: call.sent])
            message = f"the mask forbids {self.pieces[token['id']]!r} after {said!r}"
            self.reply(key, True, error={"code": "INTERNAL", "message": message})
            return
        if request.logprobs or request.top_logprobs:
            top = [
                {"id": (token["id"] + i) % len(self.pieces), "logprob": -0.25 - i} for i in range(request.top_logprobs)
            ]
            token |= {"logprob": -0.25, "top": top}
        stops = call.sent == len(ids) or token["id"] in (256, *request.stop_ids)
        call.sent += not stops
        body = {"finish_reason": "STOP", "stop_token": token} if stops else {"tokens": [token]}
        if not stops and call.sent == (request.max_tokens or self.context):
            body["finish_reason"] = "LENGTH"
        if "finish_reason" in body:
            counts = {"prompt_tokens": len(request.tokens) - request.reply_tokens, "generated_tokens": call.sent}
            body["usage"] = {**counts, "prefill_seconds": 0.5, "decode_seconds": 0.25}
        elif not call.mask:
            call.due = time.monotonic() + call.script.delay
        self.reply(key, "usage" in body, generated=body)
        if request.guide_drafts and "usage" not in body:
            self.verify_draft(key, call, token["id"])

    def verify_draft(self, key, call, token):
        if call.drafts and (draft := call.drafts.pop(0)).id == token:
            call.mask, call.due = draft.mask, 0
            return
        self.passes += 1
        ids = call.script.ids[call.sent :][: self.proposed]
        proposal = {"ids": ids, "chances": [0.99] * len(ids), "max_drafts": self.guided_drafts, "min_chance": 0.3}
        self.reply(key, False, generated={"proposal": proposal})


# A template decides whether the model sees names and ids. This one shows them.
SHOWS_ALL = "{{ reasoning_effort }}" + TEMPLATE.replace(
    "{{ m.role }}\n",
    "{{ m.role }}{{ m.name }}{{ m.tool_call_id }}{{ (m.tool_calls or []) | map(attribute='id') | join }}\n",
)
