"""Moved to the readers."""

from gpucast_data.readers.cluster.node_labels import described, described_node

__all__ = ["described", "described_node"]
