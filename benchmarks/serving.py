"""`qworkbench serve` beside `llama-server` with eight slots, on one GGUF file, in one run.

    python benchmarks/serving.py FILE --llama-cpp BIN

BIN holds a llama.cpp that was built for this CPU. Clients ask for greedy replies of a fixed length, and the time
includes reading their prompts. The servers take turns, since a machine's speed drifts. Leave it alone meanwhile.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from itertools import pairwise
from pathlib import Path
from statistics import median

CLIENTS, NEW, LONG_PROMPT = 8, 128, 900
TOPICS = ["tides", "bread", "prime numbers", "glaciers", "the violin", "vaccines", "chess", "volcanoes"]
PROMPTS = [f"{topic.capitalize()}: here is an explanation for a curious child, with an example." for topic in TOPICS]


@contextmanager
def started(command: list[object], threads: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words, env = [*map(str, command), "--port", str(port)], os.environ | {"OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(words, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    sys.exit(f"This ended before it served: {' '.join(words)}")
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


def is_ready(port: int) -> bool:
    with suppress(OSError):
        (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def ask(port: int, prompt: str | list[int], stream: bool, new: int = NEW) -> HTTPResponse:
    body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": True, "stream": stream}
    (connection := HTTPConnection("127.0.0.1", port)).request("POST", "/v1/completions", json.dumps(body))
    response = connection.getresponse()
    assert response.status == 200, response.read()
    return response


def rate(port: int, prompts: list[str], stream: bool) -> tuple[float, list[str]]:
    """Tokens a second for all these at once, and their replies."""
    with ThreadPoolExecutor(len(prompts)) as clients:
        began = time.perf_counter()
        bodies = list(clients.map(lambda prompt: ask(port, prompt, stream).read(), prompts))
        seconds = time.perf_counter() - began
    if stream:
        records = [
            [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")] for body in bodies
        ]
    else:
        records = [[json.loads(body)] for body in bodies]
        assert all(record["usage"]["completion_tokens"] == NEW for (record,) in records)
    return NEW * len(prompts) / seconds, ["".join(each["choices"][0]["text"] for each in own) for own in records]


def longest_pause(port: int, seed: int) -> tuple[float, float]:
    """Seconds: the longest between a stream's tokens while another client's long prompt is read, and that reading."""
    response, times = ask(port, PROMPTS[0], stream=True), [time.perf_counter()]

    def long() -> float:
        ask(port, list(range(100 + seed, 100 + seed + LONG_PROMPT)), stream=False, new=1).read()
        return time.perf_counter() - times[0]

    with ThreadPoolExecutor(1) as other:
        reading = other.submit(long)
        times += [time.perf_counter() for line in response if line.strip()]
    return max(b - a for a, b in pairwise(times)), reading.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    slots = ["-np", CLIENTS, "-c", 1024 * CLIENTS, "-t", args.threads]
    commands = {
        "qworkbench serve": [sys.executable, "-m", "qworkbench", "serve", args.file, "--device", "cpu"],
        "llama-server": [args.llama_cpp / "llama-server", "-m", args.file, *slots],
    }
    print("| Server | Streamed | One client, tokens/s | Eight | Eight over one | Replies as alone |")
    print("|---|---|--:|--:|--:|--:|")
    with ExitStack() as servers:
        ports = {name: servers.enter_context(started(command, args.threads)) for name, command in commands.items()}
        alone = {name: [rate(port, [prompt], False)[1][0] for prompt in PROMPTS] for name, port in ports.items()}
        for stream in (False, True):
            rounds: dict[str, list[tuple[float, float, int]]] = {name: [] for name in ports}
            for _ in range(args.rounds):
                for name, port in ports.items():
                    (one, _), (eight, replies) = rate(port, PROMPTS[:1], stream), rate(port, PROMPTS, stream)
                    rounds[name].append((one, eight, sum(map(str.__eq__, replies, alone[name]))))
            for name, own in rounds.items():
                ones, eights, same = zip(*own, strict=True)
                one, eight, matches = median(ones), median(eights), f"{sum(same)} of {CLIENTS * args.rounds}"
                cells = [name, "yes" if stream else "no", f"{one:.0f}", f"{eight:.0f}", f"{eight / one:.2f}", matches]
                print(f"| {' | '.join(cells)} |", flush=True)
        print()
        for name, port in ports.items():
            pause, reading = map(median, zip(*(longest_pause(port, seed) for seed in range(args.rounds)), strict=True))
            print(f"{name} reads {LONG_PROMPT} tokens in {reading:.2f} s, and pauses a stream for {pause:.2f} s.")


if __name__ == "__main__":
    main()
