"""A real S3 server on the loopback, rclone's, behind a relay that can fail as a network does."""

import http.client
import socket
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

KEY, SECRET = "made-up-key-2718", "made-up-secret-31415"
HANG_SECONDS = 30


class Relay(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.lock = port, threading.Lock()
        self.fails_every, self.faults = 0, ["503", "cut", "reset"]
        """One request in so many meets the next of these faults, or of `hang`."""
        self.counts = Counter[str]()

    @property
    def environment(self) -> dict[str, str]:
        """For a client that talks to this server and to nothing else."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "",
            "AWS_SHARED_CREDENTIALS_FILE": "",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def next_fault(self) -> str:
        with self.lock:
            self.counts["requests"] += 1
            if not self.fails_every or self.counts["requests"] % self.fails_every:
                return ""
            self.counts["faults"] += 1
            return self.faults[self.counts["faults"] % len(self.faults)]

    def handle_error(self, *_: Any) -> None:
        """Say nothing of a client that has given up or been killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Relay

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.next_fault()
        self.close_connection = bool(fault)
        if fault in ("hang", "reset"):
            return time.sleep(HANG_SECONDS if fault == "hang" else 0)
        if fault == "503":
            return self.send_error(503)
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port)
        connection.request(self.command, self.path, body, dict(self.headers))
        answer = connection.getresponse()
        content = answer.read()
        connection.close()
        with self.server.lock:
            self.server.counts["bytes"] += len(content)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        if answer.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_: Any) -> None:
        """Keep quiet."""


@contextmanager
def serving(folder: Path) -> Iterator[Relay]:
    """Serve each sub-folder as a bucket."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["rclone", "serve", "s3", str(folder), f"--addr=127.0.0.1:{port}", "--config="]
    command += [f"--auth-key={KEY},{SECRET}", "--dir-cache-time=0", "--quiet"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, Relay(port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            while not _answers(port):
                assert server.poll() is None, "rclone 1.65 or newer is needed"
                time.sleep(0.05)
            yield relay
        finally:
            server.kill()
            relay.shutdown()


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
