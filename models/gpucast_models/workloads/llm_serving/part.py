"""The part of a bundle that holds what is learned about ``llm_inference``."""

from gpucast_models.bundle.parts import PartSpec

PART = PartSpec("llm_inference", method=3)
