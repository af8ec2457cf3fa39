"""How much faster a model fills in schemas and calls tools with speculative decoding than without.

Two daemons take turns, each with a gateway. For each task it prints the forward passes per token, the decode rates, and
their median ratio. Replies are greedy, so the two must be the same. The baseline is this build with --speculation off,
or with --before the programs in that folder at their defaults.

Usage: structured.py MODEL [--before FOLDER] [--rounds N] [--tasks NAME...] [-- KMOED'S FLAGS]
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e/support"))

from gateway import CHAT, Gateway
from harness import BIN, Daemon

Json = dict[str, Any]
STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**members: Json) -> Json:
    return {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}


def one_of(*values: str) -> Json:
    return {"enum": list(values)}


def filling(question: str, schema: Json) -> Json:
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}
    return {"messages": [{"role": "user", "content": question}], "response_format": form}


def calling(question: str, name: str, schema: Json) -> Json:
    tools = [{"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}]
    choice = {"tool_choice": "required", "parallel_tool_calls": False}
    return {"messages": [{"role": "user", "content": question}], "tools": tools, **choice}


TASKS = {
    "person": filling(
        "As JSON: Maria Lopez is a married nurse of 34 who lives in Madrid, Spain, has two children and drives.",
        record(
            first_name=STRING,
            last_name=STRING,
            age_in_years=INTEGER,
            occupation=STRING,
            city_of_residence=STRING,
            country_of_residence=STRING,
            marital_status=one_of("single", "married", "divorced"),
            number_of_children=INTEGER,
            has_driving_licence=BOOLEAN,
        ),
    ),
    "review": filling(
        "Classify this review as JSON: 'The kettle came two days late and leaks. I want my money back.'",
        record(
            overall_sentiment=one_of("positive", "neutral", "negative"),
            mentions_delivery_delay=BOOLEAN,
            mentions_product_defect=BOOLEAN,
            mentions_price=BOOLEAN,
            customer_requests_refund=BOOLEAN,
            requires_human_follow_up=BOOLEAN,
            estimated_star_rating=INTEGER,
            product_category=STRING,
        ),
    ),
    "server": filling(
        "Write the JSON settings of a small web server with TLS, a PostgreSQL database and logging.",
        record(
            listener=record(portNumber=INTEGER, enableTls=BOOLEAN, maxConnections=INTEGER),
            database=record(engineName=STRING, connectionPoolSize=INTEGER, readOnlyReplica=BOOLEAN),
            logging=record(minimumLevel=one_of("debug", "info", "error"), rotateDaily=BOOLEAN),
        ),
    ),
    "planets": filling(
        "List the four inner planets as JSON.",
        record(
            planets={
                "type": "array",
                "items": record(name=STRING, position_from_sun=INTEGER, number_of_moons=INTEGER, has_rings=BOOLEAN),
                "maxItems": 4,
            }
        ),
    ),
    "flight": calling(
        "Book two economy seats from Paris to Rome, one way, with no luggage.",
        "search_available_flights",
        record(
            departure_city=STRING,
            arrival_city=STRING,
            number_of_passengers=INTEGER,
            cabin_class=one_of("economy", "business"),
            is_round_trip=BOOLEAN,
            include_checked_luggage=BOOLEAN,
        ),
    ),
    # Mostly free text, where there is nothing to gain.
    "essay": filling("Explain tides in three sentences, as JSON.", record(title=STRING, text=STRING)),
}


@dataclass
class Run:
    message: str
    tokens: int
    passes: int
    rate: float


class Side:
    def __init__(self, stack: contextlib.ExitStack, model: str, programs: Path, flags: list[str]) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.daemon = Daemon(folder, model, "--ctx", 2048, *flags, bin_dir=programs)
        stack.callback(self.daemon.stop)
        self.daemon.wait_ready()
        self.gateway = stack.enter_context(Gateway(self.daemon.endpoint, bin_dir=programs))

    def run(self, request: Json) -> Run:
        """The daemon's time from the first token to the last, which includes its waits for masks."""
        before = self.daemon.client.status().rates
        answer = self.gateway.ask(CHAT, {**request, "temperature": 0, "max_tokens": 200}).json
        after = self.daemon.client.status().rates
        message, tokens = answer["choices"][0]["message"], after.decode_tokens - before.decode_tokens
        text = str(message["content"] or [call["function"] for call in message["tool_calls"]])
        passes = tokens - (after.accepted_tokens - before.accepted_tokens)
        return Run(text, tokens, passes, tokens / answer["timings"]["predicted_ms"] * 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--before", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, flags = parser.parse_args(sys.argv[1:cut]), sys.argv[cut + 1 :]
    with contextlib.ExitStack() as stack:
        off = [] if options.before else ["--speculation", "off"]
        sides = Side(stack, options.model, options.before or BIN, flags + off), Side(stack, options.model, BIN, flags)
        print("task     tokens  passes/token  tokens/s before  tokens/s  ratio")
        for name in options.tasks:
            rounds = [[side.run(TASKS[name]) for side in sides] for _ in range(options.rounds)]
            if not options.before and len({run.message for pair in rounds for run in pair}) > 1:
                sys.exit(f"{name}: the replies differ")
            ratio = statistics.median(new.rate / old.rate for old, new in rounds)
            old, new = (statistics.median(run.rate for run in runs) for runs in zip(*rounds, strict=True))
            passes = statistics.median(pair[1].passes / pair[1].tokens for pair in rounds)
            print(f"{name:8} {rounds[0][1].tokens:6} {passes:13.2f} {old:16.1f} {new:9.1f} {ratio:6.2f}", flush=True)


if __name__ == "__main__":
    main()
