"""A Hugging Face Hub on loopback that stores uploads in memory."""

import json
import threading
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

TOKEN = "hf_mock_token"


@contextmanager
def run_mock_hub():
    """Yields a hub whose `repositories` map each name to its `is_private` flag and its `files`."""
    hub = SimpleNamespace(repositories={})

    def route_request(path, body):
        match path.split("/")[2:]:
            case ["validate-yaml"]:
                return 200, {}
            case ["repos", "create"]:
                request = json.loads(body)
                name = f"{request['organization']}/{request['name']}"
                if name in hub.repositories:
                    return 409, {"error": "The repository exists."}
                is_private = request.get("private") or request.get("visibility") == "private"
                hub.repositories[name] = SimpleNamespace(is_private=is_private, files={})
                return 200, {"url": f"{hub.endpoint}/{name}"}
            case ["models", owner, name, *action]:
                return 200, handle_repository_request(f"{owner}/{name}", action[:1], body)
        return 404, {"error": f"Unknown path {path}."}

    def handle_repository_request(name, action, body):
        files = hub.repositories[name].files
        match action:
            case ["preupload"]:
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return {"files": [mode | {"path": file["path"]} for file in json.loads(body)["files"]]}
            case ["tree"]:
                return [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            case ["commit"]:
                for operation in map(json.loads, body.splitlines()):
                    if operation["key"] == "file":
                        files[operation["value"]["path"]] = b64decode(operation["value"]["content"])
                    elif operation["key"] == "deletedFile":
                        del files[operation["value"]["path"]]
                return {"commitUrl": f"{hub.endpoint}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return {"id": name, "private": hub.repositories[name].is_private}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Authorization"] == f"Bearer {TOKEN}":
                status, content = route_request(urlsplit(self.path).path, body)
            else:
                status, content = 401, {"error": "Invalid token."}
            response = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(response)))
            self.end_headers()
            self.wfile.write(response)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        hub.endpoint = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            listener.shutdown()
