"""A stand-in for ClearML's server, with the rules of version 2.3.0 that fnloop depends on."""

import base64
import copy
import email
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

STATUSES = {"started": "in_progress", **{s: s for s in ("completed", "stopped", "failed")}}


def token():
    parts = [{"alg": "HS256"}, {"exp": 2**32, "api_version": "2.23", "server_version": "2.3.0"}, {}]
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
    return ".".join(part.decode().rstrip("=") for part in encoded)


class ClearMLServer(ThreadingHTTPServer):
    """The API and the file server, on one port."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tasks, self.files, self.events = {}, {}, []
        self.gone = False
        self.batches_to_fail = 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def clone(self, task):
        """As an agent finds it: without output artifacts or the tag `development`."""
        fields = copy.deepcopy(task) | {"system_tags": [], "execution": {"artifacts": []}}
        return self.tasks[self.answer("tasks.create", fields)["id"]]

    def answer(self, endpoint, body):
        """The response's data, or `None` for a task whose status forbids the call."""
        service, _, action = endpoint.partition(".")
        if service == "auth":
            return {"token": token()}
        if service == "projects":
            project = {"id": "p", "name": "tests"}
            return {"project": project} if action == "get_by_id" else {"projects": [project]}
        if endpoint == "tasks.create":
            new = {"id": uuid.uuid4().hex, "status": "created", "runtime": {}, "output": {}}
            self.tasks[new["id"]] = {"execution": {"artifacts": []}, **body, **new}
            return {"id": new["id"]}
        if endpoint == "tasks.get_all":
            tasks = [t for t in self.tasks.values() if t["id"] in body.get("id", self.tasks)]
            return {"tasks": [t for t in tasks if re.search(body.get("name", ""), t["name"])]}
        task = self.tasks.get(body.get("task"))
        if action == "get_by_id":
            return {"task": task}
        if action in STATUSES:
            task["status"] = STATUSES[action]
        if action.endswith("_artifacts"):
            if task["status"] not in ("created", "queued", "in_progress"):
                return None
            keys = [each["key"] for each in body["artifacts"]]
            kept = [each for each in task["execution"]["artifacts"] if each["key"] not in keys]
            if action == "delete_artifacts":
                task["execution"]["artifacts"] = kept
                return {"deleted": 1}
            task["execution"]["artifacts"] = kept + body["artifacts"]
        return {"updated": 1}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        server, path = self.server, unquote(self.path)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.gone:
            return self.send(503, b"")
        if found := re.fullmatch(r"(?:/v[\d.]+)?/(\w+\.\w+)", path):
            return self.call(found[1], content)
        if self.command == "POST":
            head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            for part in email.message_from_bytes(head + content).get_payload():
                server.files["/" + part.get_filename().lstrip("/")] = part.get_payload(decode=True)
            return self.send(200, b"[]")
        file = (server.files.pop if self.command == "DELETE" else server.files.get)(path, None)
        return self.send(404 if file is None else 200, file or b"")

    do_GET = do_POST = do_HEAD = do_DELETE = respond

    def call(self, endpoint, content):
        server = self.server
        if endpoint != "events.add_batch":
            data = server.answer(endpoint, json.loads(content or b"{}"))
            code = 400 if data is None else 200
        elif server.batches_to_fail and b"scalar" in content:
            server.batches_to_fail -= 1
            data, code = None, 500
        else:
            server.events += map(json.loads, content.splitlines())
            data, code = {"added": 1}, 200
        versions = {"name": endpoint, "requested_version": "2.23", "actual_version": "2.23"}
        meta = {"id": "", "trx": "", "endpoint": versions, "result_code": code, "result_msg": ""}
        meta["result_subcode"] = 110 if code == 400 else 0
        self.send(code, json.dumps({"meta": meta, "data": data or {}}).encode())

    def send(self, code, content):
        self.send_response(code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *args):
        """The requests are not printed."""
