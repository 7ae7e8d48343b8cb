import asyncio
import base64
import datetime
import json
import logging
import shutil
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import uvloop

from async_rlhf.environments.rewards import http, replica
from async_rlhf.errors import OptionsError
from async_rlhf.types import Reward, Sample
from tests.environments.rewards.support import configure, grader, rewards, samples

OK = (200, '{"rewards": [1.0]}')


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append((self.path, self.headers, self.body, self.client_address))
        answer = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        if answer == "silence":
            server.closing.wait()
        if answer in ("silence", "hang up"):
            self.close_connection = True
            return
        if isinstance(answer, bytes):
            self.wfile.write(answer)
            self.close_connection = True
            return
        status, text, *headers = answer(self) if callable(answer) else answer
        self.send_response(status)
        for header in [("content-length", len(text)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(monkeypatch):
    """`serve(*answers)` starts a server that gives these answers in turn, and then repeats the last."""
    monkeypatch.setattr(http, "FIRST_PAUSE", 0.01)
    servers = []

    def start(*script, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.script, server.requests, server.closing = list(script), [], threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/get_reward"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


async def judge_one(url, **options):
    async with grader(remote_url=url, **options) as client:
        (outcome,) = await client.compute_rewards(samples("a"))
    return outcome


async def test_the_protocol(serve):
    server = serve((200, '{"rewards": [2], "scores": [0.5], "extra_logs": {"length": [3]}}'))
    label = {"ids": np.array([1, 2]), "day": datetime.date(2020, 1, 2), "text": "é"}
    async with grader(remote_url=server.url, max_concurrency=1) as client:
        outcomes = await client.compute_rewards([Sample("q:", "a", label, raw_response="a</s>"), Sample("q:", "b")])
    assert client.name == "http"
    assert outcomes == [Reward(2.0, 0.5, {"length": 3.0})] * 2
    assert [body for _, _, body, _ in server.requests] == [
        {"query": ["q:a</s>"], "prompts": ["q:"], "labels": [{"ids": [1, 2], "day": "2020-01-02", "text": "é"}]},
        {"query": ["q:b"], "prompts": ["q:"], "labels": [""]},
    ]


@pytest.mark.parametrize(
    "answer",
    [
        b'HTTP/1.0 200 OK\r\n\r\n{"rewards": 1}',
        b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{"\r\nc\r\nrewards": 1}\r\n0\r\n\r\n',
        b'HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 14\r\n\r\n{"rewards": 1}',
    ],
)
async def test_every_way_to_frame_an_answer(serve, answer):
    server = serve(answer, OK)
    async with grader(remote_url=server.url) as client:
        assert rewards(await client.compute_rewards(samples("a")) + await client.compute_rewards(samples("b"))) == [
            1.0,
            1.0,
        ]
    assert len(server.requests) == 2


@pytest.mark.parametrize(("longest_idle", "connections"), [(60, 1), (-1, 3)])
async def test_a_connection_is_reused_unless_it_was_idle_for_long(serve, monkeypatch, longest_idle, connections):
    monkeypatch.setattr(http, "LONGEST_IDLE", longest_idle)
    server = serve(OK)
    async with grader(remote_url=server.url, max_concurrency=1, retries=0) as client:
        assert rewards(await client.compute_rewards(samples(*"abc"))) == [1.0] * 3
    assert len({address for *_, address in server.requests}) == connections


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_https_needs_a_trusted_certificate(serve, tmp_path, monkeypatch, run):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*make.split(), *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = serve(OK, tls=tls)
    assert "CERTIFICATE_VERIFY_FAILED" in run(judge_one(server.url, retries=0)).cause
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert run(judge_one(server.url, retries=0)) == Reward(1.0, 1.0)


@pytest.mark.parametrize("host", ["a..invalid", "", "127.0.0.1:65536", "127.0.0.1:port", "[::1"])
def test_a_host_name_that_cannot_be_looked_up_is_refused(host):
    with pytest.raises(OptionsError, match="URL 1") as caught:
        http.HttpGrader([f"http://me:hunter2@{host}/"], timeout=1, retries=0, max_concurrency=1)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "setback",
    [(503, "busy"), (429, ""), "hang up", b"not HTTP\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"],
)
async def test_passing_trouble_is_retried(serve, setback):
    server = serve(setback, setback, OK)
    assert await judge_one(server.url) == Reward(1.0, 1.0)
    assert len(server.requests) == 3


async def test_retries_are_bounded_and_wait_as_long_as_the_server_asks(serve):
    server = serve((503, "busy", ("retry-after", "1")), (503, "still busy"))
    start = time.monotonic()
    outcome = await judge_one(server.url, retries=2)
    assert time.monotonic() - start > 0.99
    assert len(server.requests) == 3
    assert "503: 'still busy' (the last of 3 attempts" in outcome.cause


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, "no such task"), "400: 'no such task'"),
        ((200, "<html>\x1b[2J"), r"JSON: '<html>\x1b[2J'"),
        ((200, '{"rewards": [NaN]}'), "NaN"),
        ((200, '{"rewards": [1, 0]}'), "[1, 0]"),
        ((200, '{"rewards": ["1"]}'), "one finite number"),
        ((200, '{"error": "out of memory"}'), "out of memory"),
        (lambda _: (200, " " * (replica.MAX_ANSWER_BYTES + 1)), "more than 4 MiB"),
        ("silence", "within 0.5 s"),
    ],
)
async def test_what_another_attempt_would_not_cure_fails_at_once(serve, answer, cause):
    server = serve(answer, OK)
    async with grader(remote_url=server.url, timeout=0.5 if answer == "silence" else 60) as client:
        assert cause in (await client.compute_rewards(samples("a")))[0].cause
        assert len(server.requests) == 1
        assert rewards(await client.compute_rewards(samples("a"))) == [1.0]


async def test_a_retry_moves_to_another_replica(serve, caplog):
    silent, broken, good = serve("silence"), serve((500, "")), serve(OK)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{closed.getsockname()[1]}", silent.url, broken.url, good.url]
        assert await judge_one(",".join(urls), retries=3, timeout=0.5) == Reward(1.0, 1.0)
    assert [len(server.requests) for server in (silent, broken, good)] == [1, 1, 1]
    assert f"Reward server 1 ({urls[0]}) cannot be reached" in caplog.text


async def test_replicas_share_the_work_over_a_bounded_pool_of_connections(serve):
    barrier = threading.Barrier(4, timeout=30)

    def echo(request):
        barrier.wait()
        return 200, json.dumps({"rewards": int(request.body["query"][0][2:])})

    servers = serve(echo), serve(echo)
    async with grader(remote_url=",".join(server.url for server in servers), max_concurrency=4) as client:
        halves = await asyncio.gather(*(client.compute_rewards(samples(*map(str, range(n, n + 20)))) for n in (0, 20)))
    assert rewards(halves[0] + halves[1]) == list(range(40))
    for server in servers:
        assert len(server.requests) >= 10
        assert len({address for *_, address in server.requests}) <= 4


async def test_redirects_are_followed_within_the_server_only(serve):
    other = serve(OK)
    server = serve((307, "", ("location", "/get_reward/")), OK, (307, "", ("location", other.url)))
    assert await judge_one(server.url) == Reward(1.0, 1.0)
    assert server.requests[1][0] == "/get_reward/"
    assert "307" in (await judge_one(server.url)).cause
    assert not other.requests


async def test_credentials_reach_the_server_and_nothing_else(serve, caplog):
    caplog.set_level(logging.DEBUG)
    server = serve(lambda request: (403, f"{request.path} is closed to {request.headers['authorization']}"))
    outcome = await judge_one(server.url.replace("//", "//me:pass%40word@") + "?key=open-sesame")
    token = base64.b64encode(b"me:pass@word").decode()
    ((path, headers, _, _),) = server.requests
    assert (path, headers["authorization"]) == ("/get_reward?key=open-sesame", f"Basic {token}")
    assert "403" in outcome.cause
    for secret in ("pass%40word", "pass@word", "open-sesame", token):
        assert secret not in outcome.cause + caplog.text


@pytest.mark.parametrize(
    "answer",
    [
        "hang up",
        b"not HTTP\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nno size\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
    ],
)
async def test_a_broken_answer_shows_no_more_of_the_url_than_its_host(serve, caplog, answer):
    caplog.set_level(logging.DEBUG)
    outcome = await judge_one(serve(answer).url + "/open-sesame?k=1234", retries=0)
    assert outcome.cause.startswith("Reward server 1 (http://127.0.0.1:")
    for secret in ("open-sesame", "k=1234"):
        assert secret not in outcome.cause + caplog.text


async def test_a_signed_url_arrives_as_it_was_written(serve):
    query = "?credential=a%2Fb%3A%7e&signature=c%2Bd%3D&words=e+f"
    server = serve((307, "", ("location", f"/get_reward/%7E/{query}")), OK)
    assert await judge_one(f"{server.url}/%7E/é{query}") == Reward(1.0, 1.0)
    assert [path for path, *_ in server.requests] == [f"/get_reward/%7E/%C3%A9{query}", f"/get_reward/%7E/{query}"]


async def test_no_proxy_is_used_and_no_cookie_is_kept(serve, monkeypatch):
    proxy, server = serve(OK), serve((*OK, ("set-cookie", "server=" + "a" * 20_000)))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    async with grader(remote_url=server.url.replace("127.0.0.1", "localhost"), max_concurrency=1) as client:
        assert rewards(await client.compute_rewards(samples(*"ab"))) == [1.0, 1.0]
    assert [headers["cookie"] for _, headers, _, _ in server.requests] == [None, None]


@pytest.mark.parametrize("given", ["${JUDGE}", "{origin}/hook/${KEY}/score?key=${KEY}"])
async def test_a_secret_from_the_environment_is_sent_and_neither_saved_nor_shown(given, serve, monkeypatch, caplog):
    server = serve(lambda request: (404, f"No {request.path}, and no key {key}"))
    origin, key = f"http://127.0.0.1:{server.server_port}", "s3cret-t0ken"
    monkeypatch.setenv("KEY", key)
    monkeypatch.setenv("JUDGE", f"{origin}/hook/{key}/score?key={key}")
    given = given.replace("{origin}", origin)
    async with grader(remote_url=given) as remote:
        [failure] = await remote.compute_rewards(samples("a"))
    assert server.requests[0][0] == f"/hook/{key}/score?key={key}"
    config = configure(reward={"remote_url": given})
    assert key not in f"{failure.cause} {caplog.text} {config!r}" and "404" in failure.cause
    assert config.to_dict()["reward"]["remote_url"] == given


async def test_a_key_in_the_path_is_hidden_in_an_answer_that_quotes_it(serve):
    server = serve(lambda request: (404, f"No {request.path}"))
    failure = await judge_one(f"http://127.0.0.1:{server.server_port}/made-up-4f9a1c7e/score", retries=0)
    assert "No /***/score" in failure.cause


@pytest.mark.parametrize(("value", "message"), [("", "JUDGE, which is not set"), ("ftp://h/s3cret", "not valid")])
async def test_a_variable_that_holds_no_url_is_refused_without_its_value(value, message, monkeypatch):
    monkeypatch.setenv("JUDGE", value)
    with pytest.raises(OptionsError, match=message) as caught:
        async with grader(remote_url="${JUDGE}"):
            pass
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ("http://${USER}:${KEY}@h:${PORT}/x?a=${A}&b=${B},${OTHER}", None),
        ("http://token:${KEY}@h/x?a=${A}&b=literal,${OTHER}", "http://***@h/x?***,${OTHER}"),
        ("${BASE}/x?key=literal", "${BASE}/x?***"),
    ],
)
def test_what_is_written_out_beside_a_variable_is_still_hidden(given, saved):
    assert configure(reward={"remote_url": given}).to_dict()["reward"]["remote_url"] == (saved or given)
