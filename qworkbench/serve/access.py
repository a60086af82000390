"""Who may ask the server.

Any web page can make a browser send a request to 127.0.0.1, and can read the answer if it points its own name there.
The browser names that page in the Origin or the Host header. Starlette's middleware would not do: its CORS answers
such a request and only hides the reply, and its list of hosts has no way to say "any loopback address".
"""

import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from qworkbench.serve.request_queue import Refusal


@dataclass(frozen=True)
class Access:
    """loopback: whether it listens for this machine alone. name: what `--host` called that address."""

    loopback: bool = True
    name: str = "localhost"
    key: str | None = field(default=None, repr=False)

    def check(self, headers: Mapping[str, str], *, needs_key: bool) -> None:
        if self.loopback and "host" in headers and not self._is_local(f"//{headers['host']}"):
            raise Refusal(
                403,
                "The Host header names another machine, and this server is only for its own. "
                "Ask it at 127.0.0.1 or localhost, or start it with --host 0.0.0.0 and --api-key.",
            )
        if self.loopback and "origin" in headers and not self._is_local(headers["origin"]):
            raise Refusal(403, "The Origin header names a web page from elsewhere. Ask from a program on this machine.")
        if self.key is not None and needs_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), self.key.encode()):
                raise Refusal(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    def _is_local(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
            return name in ("localhost", self.name.lower()) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False
