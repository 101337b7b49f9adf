"""vLLM's metrics, as ``vllm/v1/metrics/loggers.py`` names them."""

from gpucast_data.readers.cluster.prometheus import Exporter

VLLM_EXPORTER = Exporter(
    signs=("vllm:num_requests_running",), samples=50_000, means=("vllm:num_requests_running",)
)
