"""A server on a thread of this process, on a free loopback port, and a client for it."""

import contextlib
import threading
import time

import urllib3

from bcsdk import wire
from bcsdk.loading import LoadOptions
from bcsdk.server.app import ServerApp
from bcsdk.server.settings import ServerSettings
from bcsdk.server.transport import ConnectionLimits, bind_socket, create_server


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {timeout_seconds} s"
        time.sleep(0.01)
    return value


class ServerClient:
    """An HTTP client. `app` is the ServerApp, if the server runs in this process."""

    def __init__(self, url, app=None, **pool_options):
        self.url, self.app = url, app
        self.port = int(url.rpartition(":")[2])
        self.http = urllib3.PoolManager(retries=False, timeout=120, maxsize=16, **pool_options)

    def get(self, path, **headers):
        return self.http.request("GET", self.url + path, headers=headers)

    def post(self, model_name, body, headers=None):
        url = f"{self.url}/v2/models/{model_name}/infer"
        return self.http.request("POST", url, body=body, headers=headers)

    def infer(self, model_name, inputs, headers=(), **parameters):
        body, body_headers = wire.encode_request(
            inputs, wire.RequestParameters(**parameters), pack=True
        )
        return self.post(model_name, body, body_headers | dict(headers))

    def get_results(self, model_name, inputs, headers=(), **parameters):
        response = self.infer(model_name, inputs, headers, **parameters)
        assert response.status == 200, response.data
        json_length = response.headers.get(wire.JSON_LENGTH_HEADER)
        return wire.decode_response(response.data, json_length).decode_results()

    def get_metric(self, prefix):
        """Return the sum of the samples whose line starts with `prefix`."""
        lines = self.get("/metrics").data.decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(prefix))


@contextlib.contextmanager
def start_server(*bundle_paths, threads=1, profile=None, limits=None, **settings):
    """Yield a ServerClient. `settings` are fields of ServerSettings."""
    paths = [*map(str, bundle_paths)]
    app = ServerApp(
        ServerSettings(paths, LoadOptions(threads=threads, profile=profile), **settings)
    )
    server = create_server(app, None, limits or ConnectionLimits())
    with bind_socket("127.0.0.1", 0) as listener:
        client = ServerClient(f"http://127.0.0.1:{listener.getsockname()[1]}", app)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            with client.http:
                yield client
        finally:
            server.should_exit = True
            thread.join()
