"""The part of a bundle that holds what is learned about ``llm_training``."""

from gpucast_models.bundle.parts import PartSpec

PART = PartSpec("llm_training", method=3)
