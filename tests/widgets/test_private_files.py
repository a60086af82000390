"""Without the token, a running server gives out none of the user's files."""

import re
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.helpers import ROOT
from tests.widgets.conftest import served

# Binder starts Jupyter by itself, so the launcher's own option must be of no help there.
WITHOUT_OUR_OPTION = "import sys, qworkbench.launch as ours; ours.NO_FILES = '--no-browser'; exec(sys.argv[2])"
HOSTS = {
    "lab": {"app": False},
    "app": {"app": True},
    "binder": {"app": False, "python": (ROOT / "binder" / "start", sys.executable, "-c", WITHOUT_OUR_OPTION)},
}
ROUTES = (
    *("", "files/", "view/", "api/contents/", "static/", "static/lab/", "lab/extensions/", "lab/api/themes/"),
    *("voila/files/", "voila/render/", "voila/tree/", "voila/api/contents/", "voila/static/", "voila/api/themes/"),
    *("voila/templates/lab/static/", "voila/labextensions/"),
)


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", int(port))) as connection:
        connection.request("GET", f"/{path}")
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_no_file_is_served_without_the_token(host, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "scan.jpg").write_text("private matter")
    with served(tmp_path, **HOSTS[host]):
        port, token = re.search(r"127\.0\.0\.1:(\d+)/\S*token=(\w+)", (tmp_path / ".server.log").read_text()).groups()
        for route in ROUTES:
            assert b"private matter" not in get(port, f"{route}photos/scan.jpg")[1], route
        assert get(port, "voila/files/photos/scan.jpg")[0] == 403
        if host != "app":
            assert get(port, f"files/photos/scan.jpg?token={token}") == (200, b"private matter")
