"""Slurm's lists of hosts, such as ``gpu[01-04,7],rack[1-2]n[1-8]``."""

import re
from itertools import product
from math import prod

from gpucast_data.schema.errors import InputError, shown

MAX_HOSTS = 200_000
_HOSTS = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_RANGES = re.compile(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]", re.ASCII)
_FIRST_OF_RANGES = re.compile(r"\[(\d+)[^\]]*\]")


def expand_hosts(text: str) -> list[str]:
    hosts: list[str] = []
    for pattern in _HOSTS.findall(text):
        parts = _RANGES.split(pattern)
        spans = [[_span(item) for item in ranges.split(",")] for ranges in parts[1::2]]
        if len(hosts) + prod(sum(len(numbers) for numbers, _ in group) for group in spans) > MAX_HOSTS:
            raise InputError("nodes", f"{shown(text)} names more than {MAX_HOSTS:,} nodes.", "too_large")
        choices = [[part] for part in parts]
        choices[1::2] = [[f"{n:0{width}}" for numbers, width in group for n in numbers] for group in spans]
        hosts += map("".join, product(*choices))
    return hosts


def first_host(text: str) -> str:
    return _FIRST_OF_RANGES.sub(r"\1", text).partition(",")[0]


def _span(item: str) -> tuple[range, int]:
    low, _, high = item.partition("-")
    return range(int(low), int(high or low) + 1), len(low)
