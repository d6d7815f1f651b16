"""A W&B server on the loopback address, with just enough of the protocol for the real client to upload runs."""

import gzip
import json
import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote

import wandb

ENTITY = "me"  # the account's default


@dataclass
class Run:
    lines: dict = field(default_factory=dict)  # of the history, by offset: writing to one again replaces it
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)

    @property
    def history(self):
        """The rows, without the columns that W&B adds."""
        rows = (json.loads(self.lines[offset]) for offset in sorted(self.lines))
        return [{name: value for name, value in row.items() if not name.startswith("_")} for row in rows]


class Server(ThreadingHTTPServer):
    """`runs` holds each run by its entity, its project and its id. `files` holds the names that were uploaded."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.runs, self.files, self.url = defaultdict(Run), [], f"http://127.0.0.1:{self.server_port}"
        self.is_down, self.deleted = False, set()
        self.variables = {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "k" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def handle_error(self, request, client_address):
        """Say nothing about a client that was killed."""

    def stream(self, key, files):
        if chunk := files.get("wandb-history.jsonl"):
            self.runs[key].lines.update(enumerate(chunk["content"], chunk["offset"]))
        if chunk := files.get("wandb-summary.json"):
            self.runs[key].summary = json.loads(chunk["content"][-1])
        return {}

    def graphql(self, query, given):
        if "upsertBucket" in query:
            return {"upsertBucket": self.upsert(given)}
        if "RunResumeStatus" in query:
            key = (given.get("entity") or ENTITY, given["project"], given["name"])
            return {"model": project_of(key) | {"bucket": self.status(key) if key in self.runs else None}}
        if "createRunFiles" in query:
            self.files += given["files"]
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "flags": "{}", "teams": {"edges": []}}}
        return {"serverInfo": {"features": []}}

    def upsert(self, given):
        if given.get("id"):
            key = tuple(json.loads(given["id"]))
        else:
            key = (given.get("entity") or ENTITY, given["project"], given["name"])
        is_new, run = key not in self.runs, self.runs[key]
        if given.get("config"):
            run.config = {name: entry["value"] for name, entry in json.loads(given["config"]).items()}
        return {"bucket": self.status(key) | {"project": project_of(key)}, "inserted": is_new}

    def status(self, key):
        run = self.runs[key]
        return {
            "id": json.dumps(key),
            "name": key[2],
            "displayName": key[2],
            "config": json.dumps({name: {"value": value} for name, value in run.config.items()}),
            "wandbConfig": '{"t": {}}',  # the client takes a run without this key for one that never began
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps([run.lines[max(run.lines)]] if run.lines else []),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, answer = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        if self.server.is_down:
            return self.send_error(503)
        if b"upsertBucket" in body and any(f'"{key[2]}"'.encode() in body for key in self.server.deleted):
            return self.send_error(410)
        if self.path.endswith("/file_stream"):  # /files/ENTITY/PROJECT/ID/file_stream
            answer = self.server.stream(tuple(unquote(self.path).split("/")[2:5]), json.loads(body).get("files", {}))
        elif self.path == "/graphql":
            request = json.loads(body)
            answer = {"data": self.server.graphql(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


def project_of(key):
    return {"id": key[1], "name": key[1], "entity": {"id": key[0], "name": key[0]}}


@contextmanager
def connected():
    """Serve, and point this process and those that it starts at the server."""
    with Server() as server, patch.dict(os.environ, server.variables):
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        wandb.teardown()  # the client reads its variables once
        try:
            yield server
        finally:
            wandb.teardown()  # while the server is there, since the client would try to reach it for hours
            server.shutdown()
