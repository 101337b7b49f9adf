"""The command that exports each kind of file. Each only reads."""

SACCT_FIELDS = (
    "JobID,User,Account,Partition,QOS,State,Submit,Eligible,Start,End,ElapsedRaw,Timelimit,NNodes,"
    "AllocTRES,ReqTRES,Priority,NodeList,JobName"
)
SACCT = f"SLURM_TIME_FORMAT=%s sacct -a -X -D -P -S now-90days -E now -o {SACCT_FIELDS} > jobs.txt"
PODS = "kubectl get pods -A -o json > pods.json"
SCONTROL = "scontrol -a show nodes > nodes.txt"
SINFO = "sinfo -a -N -o '%N|%P|%l|%T|%G|%f|%E' > nodes.txt"
KUBERNETES_NODES = "kubectl get nodes -o json > nodes.json"
# An exporter does not say when it was read, so each line is given the time.
_WATCH = 'while sleep 30; do curl -s http://{}/metrics | sed "s/$/ $(date +%s)000/"; done > {}.prom'
DCGM = _WATCH.format("NODE:9400", "dcgm")
VLLM = _WATCH.format("SERVER:8000", "vllm")

EXPORTS = {
    "jobs": {"Slurm": SACCT, "Kubernetes": PODS},
    "nodes": {"Slurm": SCONTROL, "Slurm, by sinfo": SINFO, "Kubernetes": KUBERNETES_NODES},
    "metrics": {"dcgm-exporter": DCGM, "vLLM": VLLM},
}


def how_to_export(field: str) -> str:
    """The end of a message about ``jobs``, ``nodes`` or ``metrics``."""
    lines = (f"\n  {system}: {command}" for system, command in EXPORTS[field].items())
    return f"Export the {field} with:{''.join(lines)}"
