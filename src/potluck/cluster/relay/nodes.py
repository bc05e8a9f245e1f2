"""Connecting to a cluster, and looking at it. These calls block for as long as its head is gone."""

import logging
import os
from collections import Counter, defaultdict
from typing import NamedTuple

import ray

_NAMESPACE = "potluck"


class ClusterNode(NamedTuple):
    """A live node of the cluster."""

    label: str
    cpus: int
    jobs: Counter[str]  # With the actors that each has there, or is waiting for.


def connect(address: str) -> str:
    """Connect to a running cluster, and return the id of this machine's node."""
    if address == "auto" and os.environ.get("RAY_ADDRESS") == "local":
        raise ValueError("RAY_ADDRESS=local would start a cluster, and Potluck only connects to one")
    try:
        ray.init(address, namespace=_NAMESPACE, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise ConnectionError(
            "no running cluster was found. This machine must be one of its nodes: see `ray start --help`"
        ) from error
    return str(ray.get_runtime_context().get_node_id())


def actor_name(node: str, job: str, serial: int) -> str:
    return f"{node}/{job}/{serial}"


def list_nodes() -> dict[str, ClusterNode]:
    """Return the live nodes, by their ids."""
    jobs: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name in ray.util.list_named_actors():
        node, _, rest = str(name).partition("/")
        jobs[node][rest.partition("/")[0]] += 1
    return {
        node["NodeID"]: ClusterNode(
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            int(node["Resources"].get("CPU", 0)),
            jobs[node["NodeID"]],
        )
        for node in ray.nodes()
        if node["Alive"]
    }
