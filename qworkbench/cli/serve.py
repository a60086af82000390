"""`qworkbench serve`: one model over HTTP, in LightLLM's shapes and OpenAI's."""

import ipaddress
import re
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Argument, Option

from qworkbench.cli.foreign_flags import Foreign
from qworkbench.cli.options import Device, Dtype, Json, Trust, print_json
from qworkbench.core.errors import NumericalError, SettingError, warn

USUAL_TOKENS = 16384
KEY_VARIABLE = "QWORKBENCH_API_KEY"
SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_QUANTIZE_FIRST = "Make the checkpoint with `qworkbench quantize`, and serve that."
LIGHTLLM = {
    "--running-max-req-size": Foreign("--max-requests"),
    "--max-req-total-len": Foreign("--max-tokens"),
    "--data-type": Foreign("--dtype"),
    **dict.fromkeys(["--tp", "--dp"], Foreign(remedy="A model is served from one device.", harmless=["1"])),
    **dict.fromkeys(["--quant-type", "--quant-cfg", "--mode"], Foreign(remedy=_QUANTIZE_FIRST, harmless=["none"])),
    "--eos-id": Foreign(remedy="Set eos_token_id in the model's generation_config.json."),
    "--tokenizer-mode": Foreign(harmless=["fast", "auto"]),
    **dict.fromkeys(["--max-total-token-num", "--mem-fraction", "--batch-max-tokens", "--nccl-port"], Foreign()),
}


def serve(
    model: Annotated[str | None, Argument(help="A hub id or a folder, quantized or not.")] = None,
    model_dir: Annotated[str | None, Option(hidden=True)] = None,
    host: Annotated[str, Option(help="The address to listen on. The default serves only this machine.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar=KEY_VARIABLE, help="Answer only those who send this key.")] = None,
    model_name: Annotated[str | None, Option(help="What clients see. By default, the id or the folder's name.")] = None,
    max_requests: Annotated[int, Option(min=1, help="Running and waiting. Any more are told it is busy.")] = 32,
    max_tokens: Annotated[
        int | None, Option(min=2, help=f"In a prompt and its reply. By default the context, up to {USUAL_TOKENS}.")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Answer LightLLM's and OpenAI's HTTP requests, until Ctrl-C."""
    if not (where := model or model_dir) or (model and model_dir):
        raise SettingError("The server needs one model.", "Write `qworkbench serve MODEL`.")
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise SettingError(
            "The API key is empty, or has characters that a header cannot carry.",
            f"In --api-key or {KEY_VARIABLE}, use ASCII letters, digits and punctuation, with no spaces.",
        )
    if missing := [name for name in ("fastapi", "uvicorn") if find_spec(name) is None]:
        raise SettingError(f"Serving needs {' and '.join(missing)}.", "Run `pip install fastapi uvicorn`.")

    # A port that is taken should stop us before the model is loaded. Clients that come early wait to be accepted.
    with _listen(host, port) as listener:
        from qworkbench.serve.access import Access
        from qworkbench.serve.app import Server
        from qworkbench.serve.model import Limits, Served
        from qworkbench.study.variant import load

        dtype = dtype and SHORT_DTYPES.get(dtype, dtype)
        loaded = load(where, device=device, dtype=dtype, trust_remote_code=trust_remote_code).loaded
        if max_tokens and loaded.context and max_tokens > loaded.context:
            warn([f"{loaded.name} reads at most {loaded.context:,} tokens, so that is the limit."])
        limits = Limits(max_requests, min(max_tokens or USUAL_TOKENS, loaded.context or sys.maxsize))
        served = Served(loaded, model_name or loaded.name, limits)
        _warm_up(loaded)

        address, port = listener.getsockname()[:2]
        access = Access(ipaddress.ip_address(address).is_loopback, host, api_key)
        if not access.loopback and api_key is None:
            warn([f"Anyone who can reach this address can use the model. To ask for a key, set {KEY_VARIABLE}."])
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(
            f"Serving {served.name} at {url}. Ctrl-C stops it.\nLimits: {limits.requests} requests at once, "
            f"{limits.tokens:,} tokens in a prompt and its reply, {limits.body_bytes:,} bytes in a body.",
            file=sys.stderr,
        )
        if as_json:
            print_json({"url": url, "model": served.name, "limits": asdict(limits)})
            sys.stdout.flush()
        with suppress(KeyboardInterrupt):
            Server(served, access).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not host.strip():  # to a socket, that means every address
        raise SettingError("--host is empty.", "Leave it out to serve only this machine.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (")[0]
        raise SettingError(f"Cannot listen on {host}:{port}: {reason}.", "Give another --port or --host.") from error


def _warm_up(loaded: Any) -> None:
    """Kernels are compiled and checked now, so that the first client does not wait for that."""
    from qworkbench.inference.engine import Engine
    from qworkbench.inference.generation import Sampling
    from qworkbench.inference.request import Request

    prompt = loaded.tokenizer("Hello there").input_ids
    with Engine(loaded) as engine:
        # They end one after another, so that every size of batch is met.
        counts = range(1, 2 if engine.decoder.path == "stock" else 9)
        requests = [engine.add(Request(prompt, Sampling(1 + count))) for count in counts]
        while engine:
            engine.step()
    if isinstance(error := requests[-1].error, NumericalError):
        warn([str(error)])
    elif error:
        raise error
