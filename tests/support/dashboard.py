"""The Grafana dashboard's queries, and the Prometheus that a Compose stack publishes."""

import json
import re
import urllib.parse
import urllib.request

from tests.support.docker import ROOT

_NEEDS_REPLICAS = re.compile(r"embedps_(replica_|replicas_in_step|failovers)")


def dashboard_queries(need_replicas):
    """Those that have an answer only with several replicas, or the others."""
    dashboard = json.loads((ROOT / "deploy" / "monitoring" / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    return [query for query in queries if bool(_NEEDS_REPLICAS.search(query)) == need_replicas]


def ask_prometheus(query):
    query = query.replace("$__rate_interval", "1m")
    url = "http://127.0.0.1:9090/api/v1/query?" + urllib.parse.urlencode({"query": query})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return [each for each in json.load(reply)["data"]["result"] if each["value"][1] != "NaN"]
