"""Serving, request by request. The policy (``scheduler``), a step's cost and the clock are kept apart."""
