"""An OpenAI-compatible server on loopback, which answers from a script."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Response(NamedTuple):
    status: int
    body: str
    headers: tuple = (("retry-after-ms", "1"),)
    trickles: bool = False  # a byte at a time, so that no single read waits for long


def completion(text, finish_reason="stop", tokens=100):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": text}}
    return Response(200, json.dumps({"choices": [choice], "usage": tokens and {"total_tokens": tokens}}))


class ScriptedServer(ThreadingHTTPServer):
    """Each item of `script` is a Response, a reply's text, or a function from the prompt to one of those."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests, self.headers, self.closing = [], [], [], threading.Event()
        self.trickled_bytes = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def prompts(self):
        return [request["messages"][-1]["content"] for request in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        server.headers.append({name.lower(): value for name, value in self.headers.items()})
        item = server.script.pop(0) if server.script else "I have no more ideas."
        item = item(server.prompts[-1]) if callable(item) else item
        response = item if isinstance(item, Response) else completion(item)
        body = response.body.encode()
        with suppress(ConnectionError):
            self.send_response(response.status)
            for header in (("content-type", "application/json"), ("content-length", len(body)), *response.headers):
                self.send_header(*header)
            self.end_headers()
            while response.trickles and body and not server.closing.wait(0.05):
                self.wfile.write(body[:1])
                body = body[1:]
                server.trickled_bytes += 1
            self.wfile.write(body)

    def log_message(self, *_):
        pass
