"""Logits of a prompt that is read while a reply goes on."""

import numpy as np


def beside_a_reply(client, silent_chunks=0, **request):
    """The logits, and the reply. None unless some layer reported progress, as chunks without rows do."""
    greedy = {"ignore_eos": True, "sampling": {"temperature": 0}}
    reply = client.send(generate={"tokens": [5, 6, 7], **greedy})
    rows, bodies = client.send(logits=request), []
    while not bodies or not bodies[-1].last:
        bodies.append(client.receive(rows))
    generated = client.collect_generated(reply)
    assert not bodies[-1].HasField("error"), bodies[-1].error.message
    parts = [body.logits for body in bodies if body.HasField("logits")]
    progress = sum(body.HasField("progress") and not body.progress.queued for body in bodies)
    values = np.concatenate([np.frombuffer(part.values, "<f4").reshape(part.rows, -1) for part in parts])
    return (values, generated) if progress > silent_chunks else None
