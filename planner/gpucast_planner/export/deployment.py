"""The files that deploy a plan, by their paths in the export's folder."""

import re
from collections.abc import Iterator, Sequence

import yaml

from gpucast_data.io.formatting import cell_text
from gpucast_planner.export.kubernetes import IN_FLIGHT_METRIC, manifests, node_selector, obstacle
from gpucast_planner.export.scripts import benchmark_script, launch_script
from gpucast_planner.export.servers import Servers
from gpucast_planner.export.words import replicas_words

_PLACEHOLDER = re.compile(r"(?<![\w/.-])(?:\w+_IMAGE|[A-Z0-9_]+_CHECKPOINT|DRAFT_MODEL|MODEL)(?![\w/.-])")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def deployment_files(fleet: Sequence[Servers]) -> dict[str, str]:
    files = {
        f"kubernetes/{it.name}.yaml": yaml.dump_all(manifests(it), Dumper=_Dumper, sort_keys=False, width=200)
        for it in fleet
        if not obstacle(it)
    }
    files |= {"launch.sh": launch_script(fleet), "benchmark.sh": benchmark_script(fleet)}
    placeholders = sorted(set(_PLACEHOLDER.findall("".join(files.values()))))
    return {"README.txt": "\n\n".join(_instructions(fleet, placeholders)) + "\n", **files}


def _instructions(fleet: Sequence[Servers], placeholders: Sequence[str]) -> Iterator[str]:
    yield "POOLS"
    yield from map(_pool_words, fleet)
    yield "DEPLOY"
    if placeholders:
        yield f"First replace these words in the files with your own: {', '.join(placeholders)}."
    yield (
        "    kubectl apply -f kubernetes/    # or, for one replica on this machine: sh launch.sh POOL\n\n"
        "Check the labels with `kubectl get nodes --show-labels`. A model in a folder needs a volume,\n"
        "and a gated one `kubectl create secret generic huggingface --from-literal=HF_TOKEN=...`."
    )
    if any(it.nodes > 1 for it in fleet):
        yield (
            "A replica that spans nodes needs LeaderWorkerSet 0.6 or later, and RDMA devices.\n"
            "By hand, give each node its NODE_RANK and FIRST_NODE, and vLLM's later nodes --headless."
        )
    if any(it.pool.phase != "both" for it in fleet):
        yield (
            "Split pools need RDMA, and llm-d's gateway with an InferencePool on llm-d.ai/model.\n"
            "TensorRT-LLM's need its own `trtllm-serve disaggregated` in front of them."
        )
    if any(it.pool.share < 1 - 1e-9 for it in fleet):
        yield "Route requests by their prompt's length, as `routing` in the plan's --json says."
    if any(it.row["router"] != "round_robin" and it.row["replicas"] > 1 for it in fleet):
        yield "A Service deals requests at random. The plan holds behind the router that its pool names."
    yield "SCALE"
    names = "|".join(sorted({name for it in fleet for name in it.engine.in_flight_metrics}))
    series = f'__name__=~"{names}"'
    rule = {
        "seriesQuery": f'{{{series},namespace!="",pod!=""}}',
        "resources": {"template": "<<.Resource>>"},
        "name": {"matches": ".*", "as": IN_FLIGHT_METRIC},
        "metricsQuery": f"sum by (<<.GroupBy>>) ({{{series},<<.LabelMatchers>>}})",
    }
    yield "The autoscalers add replicas, up to twice the plan's. They need this rule in prometheus-adapter:"
    yield yaml.safe_dump([rule], sort_keys=False, width=200).rstrip()
    yield "CHECK"
    yield (
        "    sh benchmark.sh POOL URL\n\n"
        "Its goodput is the rate of requests within the SLO. It saves a result for `gpucast calibrate`."
    )


def _pool_words(servers: Servers) -> str:
    row = servers.row
    labels = ",".join(f"{key}={value}" for key, value in node_selector(servers).items())
    lines = [f"{replicas_words(row)} on {servers.engine.name}, with the router {row['router']}."]
    reason = obstacle(servers)
    lines.append(f"It has no manifests, as {reason}." if reason else f"Nodes: {labels}")
    if servers.most_in_flight:
        lines.append(
            f"Its SLO breaks at {cell_text(servers.most_in_flight)} requests in flight in a replica."
        )
    else:
        lines.append("It holds its SLO at no load, so it has no autoscaler.")
    if row["power_limit_w"]:
        lines.append(f"Cap its GPUs on the nodes: nvidia-smi --power-limit={row['power_limit_w']:g}")
    if row["shared_by"] > 1:
        lines.append(f"Its nodes must time-slice each GPU among {row['shared_by']} pods.")
    return "\n    ".join([servers.name, *lines])
