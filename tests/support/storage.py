"""A Cloud Storage emulator on loopback, behind a proxy that records requests and injects faults."""

import http.client
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

BUCKET = "snapshots"


class StorageServer:
    def __init__(self):
        self.requests = []
        self.fault = lambda method, path: None
        """May return an HTTP status, "drop" to close the connection, or "cut" to send half of the response."""
        storage = Storage(use_memory_fs=True)
        create_bucket(BUCKET, storage)
        # The emulator's own server class polls for shutdown only every 0.5 seconds.
        emulator = HTTPServer(("127.0.0.1", 0), partial(RequestHandler, storage))
        proxy = ThreadingHTTPServer(("127.0.0.1", 0), type("Proxy", (_ProxyHandler,), {"owner": self}))
        self.emulator_port = emulator.server_port
        self.host = f"127.0.0.1:{proxy.server_port}"
        self._servers = (proxy, emulator)
        for server in self._servers:
            threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def stop(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.owner.requests.append((self.command, self.path))
        fault = self.owner.fault(self.command, self.path)
        self.close_connection = fault in ("drop", "cut")
        if isinstance(fault, int):
            self._send(fault, [], json.dumps({"error": {"code": fault, "message": "Refused"}}).encode())
        elif fault != "drop":
            self._send(*self._forward_request(body), is_truncated=fault == "cut")

    do_POST = do_PUT = do_DELETE = do_GET

    def _forward_request(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.owner.emulator_port)
        connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = connection.getresponse()
        # A resumable upload continues at the URL in the Location header, which must point to the proxy.
        emulator_host = f"127.0.0.1:{self.owner.emulator_port}"
        headers = [(name, value.replace(emulator_host, self.owner.host)) for name, value in response.getheaders()]
        return response.status, headers, response.read()

    def _send(self, status, headers, data, is_truncated=False):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if is_truncated else data)
