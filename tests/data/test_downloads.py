"""What an image's server, and a proxy on the way, get to see."""

import http.server
import ssl
import threading

import pytest

from async_rlhf.data.downloads import download
from async_rlhf.data.rows import BadRow

SIGNED = "/a%3Ab%2f//%7Ec(1).png?name=x%3B+y%2A%27&type=image%2Fpng&keys=[a|b]"


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Its address, and the target and headers of each request. It also acts as a proxy."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers))
            moves = {"/relative": SIGNED, "/absolute": address + SIGNED, "/loop": "/loop", "/file": "file:///a"}
            self.send_response(302 if self.path in moves else 200)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(b"image")

        def log_message(self, *_):
            pass

    (netrc := tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        address = f"http://127.0.0.1:{serving.server_port}"
        threading.Thread(target=serving.serve_forever, args=(0.01,)).start()
        yield address, asked
        serving.shutdown()


def fetch(url):
    return download(url, 100, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))


@pytest.mark.parametrize("path", [SIGNED, "/relative", "/absolute"])
def test_a_url_is_requested_as_written_and_without_a_login_from_netrc(server, path):
    address, asked = server
    assert fetch(address + path) == b"image"
    assert asked[-1][0] == SIGNED and not any("Authorization" in headers for _, headers in asked)


def test_what_cannot_stand_in_a_request_is_escaped_and_a_urls_own_login_is_sent(server):
    address, asked = server
    fetch(address.replace("//", "//a:b@") + "/é 1.png#part")
    assert (asked[0][0], asked[0][1]["Authorization"]) == ("/%C3%A9%201.png", "Basic YTpi")


@pytest.mark.parametrize("path", ["/loop", "/file"])
def test_a_redirect_that_leads_nowhere_is_refused(server, path):
    with pytest.raises(BadRow, match="cannot be fetched"):
        fetch(server[0] + path)


def test_the_environments_proxy_is_used_unless_it_exempts_the_host(server, monkeypatch):
    address, asked = server
    monkeypatch.setenv("http_proxy", address.replace("//", "//a:b@"))
    fetch(address + SIGNED)
    monkeypatch.setenv("no_proxy", "other.invalid")
    fetch(address + SIGNED)
    (direct, _), (proxied, headers) = asked
    assert (direct, proxied) == (SIGNED, address + SIGNED)
    assert headers["Proxy-Authorization"] == "Basic YTpi" and "Authorization" not in headers
