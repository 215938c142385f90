"""As much of W&B's service as its real client needs, on loopback, keeping all in memory.

It answers the queries that the client sends. It knows nothing else of the real service.
"""

import gzip
import json
import re
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

ENTITY, NOW = "team", "2026-01-01T00:00:00"


class StandIn(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(lambda: {"history": [], "summary": {}, "endings": []})
        self.files, self.views, self.artifacts, self.trials = {}, {}, {}, []
        self.sweep, self.stops = None, []
        self.refuses_rows = False
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self):
        return {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": self.url}

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # clients are killed in mid-request
            super().handle_error(*request)

    def stream(self, name, body):
        """History is appended, never written over, so that a doubled row would show."""
        run, files = self.runs[name], body.get("files", {})
        run["history"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summary"] = json.loads(line)
        run["endings"] += ["preempting"] * bool(body.get("preempting"))
        run["endings"] += [body["exitcode"]] if body.get("complete") else []

    def answer(self, operation, given):
        method = getattr(self, f"on_{operation}", None)
        return method(given) if method else {}

    def project(self, name):
        return {"id": "p", "internalId": "p", "name": name, "entity": {"id": "e", "name": ENTITY}}

    def on_Viewer(self, _):
        viewer = {"id": "u", "entity": ENTITY, "username": ENTITY, "flags": "{}", "name": ENTITY}
        return {"viewer": viewer | {"teams": {"edges": []}, "apiKeys": {"edges": []}}}

    on_GetViewer = on_GetDefaultEntity = on_Viewer

    def on_UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        run = self.runs[name]
        run.update({key: value for key, value in given.items() if value is not None})
        bucket = {"id": name, "name": name, "displayName": run.get("displayName")}
        bucket |= {"project": self.project(run["project"]), "config": run.get("config")}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run["history"])}}}

    def on_RunResumeStatus(self, given):
        bucket = None
        if run := self.runs.get(given["name"]):
            bucket = {
                "id": given["name"],
                "name": given["name"],
                "config": run.get("config", "{}"),
                "wandbConfig": json.dumps({"t": 1}),
                "summaryMetrics": json.dumps(run["summary"]),
                "historyLineCount": len(run["history"]),
                "historyTail": json.dumps([json.dumps(row) for row in run["history"][-1:]]),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
                "tags": run.get("tags", []),
            }
        return {"model": self.project(given["project"]) | {"bucket": bucket}}

    def on_CreateRunFiles(self, given):
        files = [{"name": n, "uploadUrl": f"{self.url}/store/{n}"} for n in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def on_ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def on_CreateProject(self, given):
        project = self.project(given["input"]["name"]) | {"entityName": ENTITY}
        return {"result": {"project": project, "model": project, "inserted": True}}

    def on_CreateArtifact(self, given):
        given = given["input"]
        number = f"a{len(self.artifacts)}"
        self.artifacts[number] = given
        artifact = {"id": number, "state": "PENDING", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def on_CreateArtifactManifest(self, given):
        number = given["artifactID"]
        file = {"id": number, "uploadUrl": f"{self.url}/store/{number}", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": number, "file": file}}}

    def on_CreateArtifactFiles(self, given):
        nodes = [
            {
                "uploadUrl": f"{self.url}/store/{file['artifactID']}/{file['name']}",
                "uploadHeaders": [],
                "artifact": {"id": file["artifactID"]},
            }
            for file in given["input"]["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}

    def on_CommitArtifact(self, given):
        self.artifacts[given["artifactID"]]["committed"] = True
        return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": "d"}}}

    def find_artifact(self, name, alias):
        """The newest whole version with that alias."""
        for number, artifact in reversed(self.artifacts.items()):
            aliases = [entry["alias"] for entry in artifact["aliases"]] + [f"v{number[1:]}"]
            is_named = artifact["artifactCollectionName"] == name and alias in aliases
            if is_named and artifact.get("committed"):
                return number
        return None

    def on_ArtifactMembershipByName(self, given):
        name, _, alias = given["name"].partition(":")
        if not (number := self.find_artifact(name, alias)):
            return {"project": {"artifactCollectionMembership": None}}
        artifact = self.on_ArtifactByID({"id": number})["artifact"]
        membership = {key: artifact[key] for key in ("id", "versionIndex", "createdAt", "aliases")}
        membership |= {"artifactCollection": artifact["artifactSequence"], "artifact": artifact}
        membership["__typename"] = "ArtifactCollectionMembership"
        return {"project": {"artifactCollectionMembership": membership}}

    def on_ArtifactByID(self, given):
        stored = self.artifacts[given["id"]]
        place = {"__typename": "ArtifactSequence", "name": stored["artifactCollectionName"]}
        artifact = {
            **dict.fromkeys(("description", "historyStep", "commitHash", "updatedAt")),
            **{"id": given["id"], "versionIndex": int(given["id"][1:]), "createdAt": NOW},
            **{"aliases": [], "tags": [], "ttlDurationSeconds": 0, "ttlIsInherited": True},
            **{"__typename": "Artifact", "state": "COMMITTED", "size": 1, "fileCount": 3},
            **{key: stored[key] for key in ("metadata", "digest")},
            "artifactSequence": place | {"project": self.project(stored["projectName"])},
            "artifactType": {"name": stored["artifactTypeName"]},
        }
        return {"artifact": artifact}

    def on_FetchArtifactManifest(self, given):
        file = {"directUrl": f"{self.url}/store/{given['id']}"}
        return {"artifact": {"currentManifest": {"file": file}}}

    def on_GetArtifactMembershipFileUrls(self, given):
        start = f"/store/{self.find_artifact(given['collection'], given['alias'])}/"
        nodes = [
            {"__typename": "File", "name": path.removeprefix(start), "directUrl": self.url + path}
            for path in self.files
            if path.startswith(start)
        ]
        page = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
        files = {"pageInfo": page, "edges": [{"node": node} for node in nodes]}
        collection = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
        return {"project": {"artifactCollection": collection}}

    def on_View(self, given):
        view = self.views.get(given["viewName"])
        return {"project": {"allViews": {"edges": [{"node": view}] if view else []}}}

    def on_UpsertView2(self, given):
        view = self.views[given["name"]] = given | {"id": given["name"], "updatedAt": NOW}
        return {"upsertView": {"view": view, "inserted": True}}

    def on_SweepWithRuns(self, given):
        sweep = {"id": "s", "name": given["sweep"], "state": "RUNNING", "config": self.sweep}
        return {"project": {"sweep": sweep | {"runs": {"edges": []}}}}

    def on_CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def on_Heartbeat(self, given):
        is_idle = not any(json.loads(given.get("runState") or "{}").values())
        commands = [self.trials.pop(0)] if is_idle and self.trials else []
        commands, self.stops = commands + self.stops, []
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Quiet."""

    def body(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content

    def reply(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        body, server = json.loads(self.body()), self.server
        with server.lock:
            if not self.path.endswith("/file_stream"):
                operation = re.search(r"(?:query|mutation)\s*(\w*)", body["query"])[1]
                try:
                    data = server.answer(operation, body.get("variables") or {})
                except Exception:
                    self.reply(b"{}", 400)  # the client would try anything else again for hours
                    raise
                self.reply(json.dumps({"data": data}).encode())
            elif server.refuses_rows:
                self.reply(b"{}", 503)
            else:
                server.stream(self.path.split("/")[-2], body)
                self.reply(b"{}")

    def do_PUT(self):
        self.server.files[unquote(self.path)] = self.body()
        self.reply(b"")

    def do_GET(self):
        content = self.server.files.get(unquote(self.path))
        self.reply(content or b"", 404 if content is None else 200)
