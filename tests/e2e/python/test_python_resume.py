"""The Python package, with a daemon that crashes or restarts during a request."""

import itertools
import pickle
import shutil
from signal import SIGKILL, SIGTERM

import numpy as np
import pytest
from harness import DEMO_MODEL, PATIENCE
from restarts import Restarts, away, seeded_fates

TOKENS = list(range(5, 25))
salts = map(str, itertools.count())


@pytest.fixture
def restarts(start_daemon):
    return Restarts(start_daemon).start()


def reply(client, length=24):
    return client.generate(TOKENS, max_tokens=length, ignore_eos=True, seed=5, presence_penalty=1).finish()


def test_a_reply_goes_on_and_is_counted_whole(kmoe, restarts):
    def work():
        got = reply(kmoe.Client(restarts.endpoint, salt=next(salts), restart_wait=PATIENCE))
        return got.ids, got.finish_reason, got.usage.prompt_tokens, got.usage.cached_tokens, got.usage.generated_tokens

    expected = work()
    assert expected[1:] == ("length", len(TOKENS), 0, 24)
    for fate in seeded_fates("python", 24):
        assert restarts.through(work, fate) == expected, fate
    assert restarts.through(work, (8, SIGTERM), (10, SIGKILL)) == expected


def test_logits_and_scores_start_again(kmoe, restarts):
    client = pickle.loads(pickle.dumps(kmoe.Client(restarts.endpoint, restart_wait=PATIENCE)))
    for work in lambda: client.logits(TOKENS), lambda: client.score(TOKENS).logprobs:
        assert np.array_equal(work(), restarts.through(work, (2, SIGKILL)))


def test_a_new_request_waits_for_a_daemon_that_was_there(kmoe, restarts):
    client = kmoe.Client(restarts.endpoint, restart_wait=PATIENCE)
    expected = reply(client).ids
    assert restarts.daemon.stop() == 0
    with pytest.raises(kmoe.NoDaemon):
        reply(kmoe.Client(restarts.endpoint, restart_wait=10 * PATIENCE))
    restarts.start(wait=False)
    assert reply(client).ids == expected


def test_when_it_gives_up(kmoe, restarts, tmp_path):
    def fails(kind, words, *fates, then=None, **settings):
        client = kmoe.Client(restarts.endpoint, **{"restart_wait": 10 * PATIENCE, **settings})
        with pytest.raises(kind, match=words):
            restarts.through(lambda: reply(client), *fates, then=then)
        if restarts.daemon.ended:
            restarts.start()

    kill = (3, SIGKILL)
    fails(kmoe.DaemonLost, "went away|closed the connection", kill, restart_wait=0)
    fails(kmoe.Crashed, "crashed twice", kill, kill)
    fails(kmoe.DaemonLost, "not back within 0.1 s", kill, then=lambda: None, restart_wait=0.1)
    fails(kmoe.DaemonLost, "has been stopped", kill, then=lambda: restarts.daemon.kmoe("stop", check=True))
    other = shutil.copytree(DEMO_MODEL, tmp_path / "other")
    fails(kmoe.DaemonLost, "another model", kill, then=lambda: restarts.start(other))
    with pytest.raises(kmoe.InvalidArgument, match="restart_wait is -1"):
        kmoe.Client(restart_wait=-1)


def test_the_deadline_ends_the_wait(kmoe, scripted):
    """The scripted daemon heeds no deadline."""
    scripted.say("Hel", hold=True)
    generation = kmoe.Client(scripted.endpoint, restart_wait=10 * PATIENCE, deadline=0.2).generate(TOKENS)
    next(generation)
    with away(scripted), pytest.raises(kmoe.DeadlineExceeded, match="while it waited for the daemon"):
        generation.finish()
