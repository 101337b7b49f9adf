"""Given fleets that between them need every kind of manifest."""

import yaml

SMALL = {
    "model": "meta-llama/Llama-3.1-8B",
    "traffic": {"rate_rps": 6, "input_tokens": 600, "output_tokens": 40},
    "slo": {"ttft_ms": 500, "tpot_ms": 40},
    "prices": {"h100-sxm": 3, "mi300x": 2, "l40s": 1},
    "pools": [{"gpu": "l40s", "replicas": 2}],
}
EXPORTED_PLANS = {
    "small": SMALL,
    "sglang on amd": SMALL | {"pools": [{"gpu": "mi300x", "replicas": 1, "backend": "sglang"}]},
    "trtllm": SMALL | {"pools": [{"gpu": "h100-sxm", "replicas": 1, "backend": "trtllm"}]},
    "split": SMALL | {"pools": [{"gpu": "h100-sxm", "replicas": 1, "prefill": {"replicas": 2}}]},
    "two nodes": SMALL | {"pools": [{"gpu": "h100-sxm", "replicas": 1, "tp": 8, "pp": 2}]},
}


def manifests_in(folder):
    return [it for path in sorted(folder.glob("kubernetes/*")) for it in yaml.safe_load_all(path.read_text())]
