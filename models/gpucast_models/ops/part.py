"""The part of a bundle that holds what whole PyTorch programs taught. MLIR graphs share its factors."""

from gpucast_models.bundle.parts import PartSpec

PART = PartSpec("pytorch", method=2, ops=("torch", "job", "mlir"))
