"""A step's time from its terms and the learned factors. The same formula runs on numbers and on columns."""

from collections.abc import Mapping

from gpucast_data.kernels.base import Value
from gpucast_models.workloads.llm_training.terms import ACTIVATION_TRAFFIC, COMPUTE, MATMUL, SMALL_KERNELS

# Where fitting starts from. Those of kernels scale their time, and those of traffic are its exposed share.
FACTORS = {
    **dict.fromkeys(COMPUTE, 1.0),
    "optimizer": 1.0,
    # Our attention kernels were measured going forward, so the time at the roof has a say as well.
    "attention": 0.5,
    "attention_roof": 1.5,
    "tensor": 0.7,
    "remote_tensor": 1.5,
    "context": 0.3,
    "expert": 1.0,
    "remote_expert": 1.0,
    "pipeline": 1.0,
    "interleaved": 0.2,
    "sharding": 0.1,
    "gradients": 0.3,
    # Traffic that shares the GPU and the fabric with other work, against the same traffic alone.
    "contention": 1.2,
    # The host's ms to launch a block's passes, and the further ms of one that tp splits or that has experts.
    "blocks": 0.7,
    "split_blocks": 0.7,
    "routed_blocks": 2.0,
    "stalled_blocks": 0.5,
    # A grouped product is launched expert by expert.
    "local_experts": 0.15,
    # In a rack, Megatron replays CUDA graphs and has its own kernels to send tokens. What each leaves.
    "rack_host": 0.4,
    "rack_expert": 0.7,
    # The latency of a block's collectives, for each GPU of a tp that spans nodes.
    "remote_blocks": 0.1,
    # Eager PyTorch's ms for a launch, and for bitsandbytes' Python around a product.
    "launches": 0.02,
    "unpackings": 0.08,
    # And for FSDP's hooks around each of its units.
    "wrapped_modules": 4.0,
    # The small collectives of a step across nodes go round all the GPUs, and take this long at each.
    "ranks": 0.2,
    # Waiting for the slowest GPU, for each doubling of their number.
    "doublings": 0.005,
}
_HOST = (
    *(f"{kind}blocks" for kind in ("", "split_", "routed_", "stalled_", "remote_")),
    *("local_experts", "launches", "unpackings", "wrapped_modules"),
)
_SHARPNESS = 4


def _larger(first: Value, second: Value) -> Value:
    """Two things that run side by side take a little more than the longer one."""
    return (first**_SHARPNESS + second**_SHARPNESS) ** (1 / _SHARPNESS)


def step_parts_ms(terms: Mapping[str, Value], factors: Mapping[str, Value]) -> dict[str, Value]:
    """The parts that add up to a step. Traffic and the host count only for what compute does not hide."""
    scaled = {name: terms[name] * factors[name] for name in FACTORS if name in terms}
    scaled["attention"] = scaled["attention"] + scaled["attention_roof"]
    scaled["expert"] = scaled["expert"] * factors["rack_expert"] ** terms["in_rack"]
    host = sum(scaled[name] for name in _HOST) * factors["rack_host"] ** terms["in_rack"]
    compute = sum(scaled[name] for name in COMPUTE)
    working = compute + sum(scaled[name] for name in (*ACTIVATION_TRAFFIC, "sharding"))
    launched = _larger(working, host)
    # However well traffic is overlapped, a micro batch cannot end before it has been sent.
    sent = _larger(launched, sum(terms[name] for name in ACTIVATION_TRAFFIC))
    micro_batch = _larger(sent, terms["sharding"] * factors["contention"])
    # Gradients are reduced behind the last backward pass, and weights gathered behind the next forward one.
    syncing = _larger(micro_batch, terms["gradients"] * factors["contention"]) - micro_batch

    count = terms["micro_batches"]
    parts = {
        "matmul": count * sum(scaled[name] for name in MATMUL),
        "attention": count * scaled["attention"],
        "other_kernels": count * sum(scaled[name] for name in SMALL_KERNELS),
        "communication": count * (micro_batch - launched + working - compute) + syncing + scaled["gradients"],
        "host": count * (launched - working),
        "pipeline_bubble": terms["bubble"] * micro_batch,
        "optimizer": scaled["optimizer"] + terms["offload"],
    }
    return parts | {"stragglers": sum(parts.values()) * scaled["doublings"] + scaled["ranks"]}


def step_ms(terms: Mapping[str, Value], factors: Mapping[str, Value]) -> Value:
    return sum(step_parts_ms(terms, factors).values())
