"""Runs a trialog command beside a stand-in for W&B's server, which has one run.

Every row that arrives is appended to `history.jsonl`, so one that is sent twice shows twice. While
the file `refuse` exists, rows are refused.
"""

import gzip
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HISTORY = Path("history.jsonl")
PROJECT = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}


def stored_run():
    if not HISTORY.exists():
        return None
    rows = HISTORY.read_text().splitlines()
    return {
        "id": "r",
        "historyLineCount": len(rows),
        "historyTail": json.dumps(rows[-1:]),
        "eventsLineCount": 0,
        "eventsTail": "[]",
        "logLineCount": 0,
        "summaryMetrics": "{}",
        "config": "{}",
        "wandbConfig": '{"t": 1}',
    }


def answer(request):
    if "query" not in request:
        with HISTORY.open("a") as file:
            for row in request.get("files", {}).get("wandb-history.jsonl", {}).get("content", []):
                print(row.strip(), file=file)
        return {}
    if "RunResumeStatus" in request["query"]:
        return {"data": {"model": PROJECT | {"bucket": stored_run()}}}
    if "query Run" in request["query"]:
        rows = HISTORY.read_text().splitlines() if HISTORY.exists() else []
        keys = {"lastStep": json.loads(rows[-1])["_step"]} if rows else None
        return {
            "data": {"project": {"run": {"name": "r", "state": "finished", "historyKeys": keys}}}
        }
    if "upsertBucket" in request["query"]:
        run = {"id": "r", "name": request["variables"].get("name"), "project": PROJECT}
        return {"data": {"upsertBucket": {"bucket": run}}}
    if "createRunFiles" in request["query"]:
        return {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
    return {"data": {"viewer": {"id": "v", "entity": "team", "username": "me"}}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            data = gzip.decompress(data)
        is_refused = self.path.endswith("file_stream") and Path("refuse").exists()
        body = json.dumps({} if is_refused else answer(json.loads(data))).encode()
        self.send_response(403 if is_refused else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        sys.exit(subprocess.call([sys.executable, "-m", "trialog", *sys.argv[1:]], env=env))
