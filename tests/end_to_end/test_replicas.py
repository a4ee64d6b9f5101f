"""Two replicas behind nginx, with the config from deploy/."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest

from tests.support.commands import Server, attempt, wait_until
from tests.support.environments import ROOT
from tests.support.hosting import hosting, open_stream

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(not NGINX and not os.environ.get("CI"), reason="nginx is not installed")


@contextlib.contextmanager
def balancing(replicas, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        front = Server(f"http://127.0.0.1:{free.getsockname()[1]}")
    site = (ROOT / "deploy/nginx.conf").read_text()
    for port, server in zip((8080, 8001, 8002), (front, *replicas), strict=True):
        site = site.replace(f"127.0.0.1:{port}", server.url.removeprefix("http://"))
    paths = "".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths}\n{site}}}"
    (folder / "nginx.conf").write_text(main)
    with subprocess.Popen([NGINX, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_until(lambda: (folder / "pid").exists() or process.poll())
            yield front
        finally:
            process.kill()


def test_streams_pass_line_by_line_and_a_full_replica_is_passed_over(bundle, tmp_path):
    with (
        hosting(bundle, max_running=1, max_waiting=0) as (one, first_app, first_gate),
        hosting(bundle) as (two, second_app, second_gate),
        balancing([one, two], tmp_path) as front,
    ):
        streams = [open_stream(front, prompt="a", max_new_tokens=3) for _ in range(4)]
        assert [stream.status for stream in streams] == [200] * 4
        assert (first_app.admission.taken, second_app.admission.taken) == (1, 3)
        assert [streams[0].readline()[9:13] for _ in range(2)] == [b"meta", b"prom"]
        for position in range(3):
            first_gate.allow_one()
            assert streams[0].readline().startswith(b'{"kind":"token","position":%d' % position)
        first_gate.open()
        second_gate.open()
        assert all(b'"kind":"done"' in stream.read() for stream in streams)
        outcome = attempt("check", front.url)
        assert outcome.status == 0, outcome.out
        assert front.get("/v1/lens/manifest").json()["execution"]["public_runtime_url"] == front.url
