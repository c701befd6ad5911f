"""An HTTP proxy that records a node's requests, and forwards them or injects faults."""

import contextlib
import http.server
import threading

import urllib3


class _ProxyHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        request_body = self.rfile.read(int(self.headers.get("content-length", 0)))
        proxy.requests.append((self.requestline, dict(self.headers), request_body))
        action = proxy.script.pop(0) if proxy.script else proxy.default_action
        if action == "hang":
            proxy.closing.wait()
        if action in ("hang", "drop"):
            return
        if not isinstance(action, tuple):
            response = urllib3.request(
                self.command,
                proxy.target_url + self.path,
                body=request_body,
                headers=dict(self.headers),
                retries=False,
                timeout=120,
            )
            action = response.status, dict(response.headers), (action or bytes)(response.data)
        status, headers, body = action
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class FaultProxy(http.server.ThreadingHTTPServer):
    """Handles each request with the next action of `script`, or else with `default_action`.

    An action is None to forward the request, a function that edits the response body, "hang",
    "drop", or a (status, headers, body) response.
    """

    def __init__(self, target_url):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target_url = target_url
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (request line, headers, body)
        self.script = []
        self.default_action = None
        self.closing = threading.Event()

    @property
    def posts(self):
        """The (headers, body) of each POST request."""
        return [(headers, body) for line, headers, body in self.requests if line.startswith("POST")]

    def handle_error(self, *_):
        pass  # the client timed out or was killed


@contextlib.contextmanager
def start_fault_proxy(target_url):
    """Run a `FaultProxy` on a thread."""
    with FaultProxy(target_url) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=[0.01])
        thread.start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()
            thread.join()
