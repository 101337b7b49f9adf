"""Which catalogue entry each GPU is. A site's word is narrowed by the user, the driver and the node."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from gpucast_data.gpus import gpus_named
from gpucast_data.gpus.names import taken_as
from gpucast_data.gpus.variants import narrowed
from gpucast_data.io.formatting import first_few
from gpucast_data.readers.cluster.dcgm import Device
from gpucast_data.readers.cluster.hostlists import first_host
from gpucast_data.readers.cluster.inventory import Node, gpus_meant
from gpucast_data.schema.errors import shown
from gpucast_data.schema.notices import Notice

# A MIG slice, which does not name its card.
_SLICE = re.compile(r"(?:mig-)?(\dg\.\d+gb)")


@lru_cache(maxsize=2**16)
def short_host(name: str) -> str:
    """Slurm leaves out the domain that an exporter has."""
    host = name.lower()
    return host if host[:1].isdigit() else host.partition(".")[0]


class GpuNamer:
    """``given`` is the user's: a name for GPUs that have none, and pairs such as ``rtx30=rtx-3090``.

    ``words`` are all the site's names for its GPUs.
    """

    def __init__(self, given: str | None, devices: Iterable[Device], words: Iterable[str]) -> None:
        self._meanings = {frozenset(meant) for word in set(words) if (meant := gpus_meant(word))}
        pairs = (item.rpartition("=") for item in (given or "").split(",") if item.strip())
        self._given = {word.strip().lower(): gpus_named(name.strip()) for word, _, name in pairs}
        self._on_host: dict[str, dict[str, None]] = {}
        self._nodes: dict[str, list[tuple[str, Node]]] = {}
        self._unknown: dict[str, None] = {}
        self._notices: list[Notice] = []
        for device in devices:
            self._on_host.setdefault(short_host(device.host), {})[device.gpu] = None

    def notices(self) -> list[Notice]:
        words = first_few(shown(word) for word in self._unknown if word)
        texts = [
            f"The catalogue lacks {words}, so it has no price or power. Name it in gpu, as rtx30=rtx-3090."
        ] * bool(words)
        texts += [
            "Some GPUs have no type, so they have no price or power. Name it in gpu, or give the nodes."
        ] * ("" in self._unknown)
        return [*self._notices, *(Notice("unknown_gpu", text) for text in texts)]

    def nodes(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        named = []
        for node in nodes:
            host = short_host(node.name)
            gpu = self.name(node.gpu, self._on_host.get(host, ()), node.features, is_from_driver=True)
            named.append(replace(node, gpu=gpu))
            self._nodes.setdefault(host, []).append((node.gpu, named[-1]))
        return tuple(named)

    def jobs(self, jobs: pd.DataFrame) -> pd.DataFrame:
        """A job has the GPUs of its first node, unless it names another type: the node may have changed."""
        every = [entry for entries in self._nodes.values() for entry in entries]
        hosts = pd.Categorical([short_host(first_host(text)) for text in jobs.node_list.cat.categories])
        is_known = [host in self._nodes or host in self._on_host for host in hosts.categories]
        host_codes = np.where(is_known, np.arange(len(is_known)), -1)[hosts.codes][jobs.node_list.cat.codes]
        words = jobs.gpu.cat.categories
        cases = np.where(jobs.gpus > 0, (host_codes + 1) * len(words) + jobs.gpu.cat.codes.to_numpy(), -1)
        places, distinct = pd.factorize(cases)
        names, shares = [], []
        anywhere = list(dict.fromkeys(node.gpu for _, node in every))
        for case in distinct:
            host_code, word = case // len(words) - 1, words[case % len(words)]
            host = hosts.categories[host_code] if host_code >= 0 else None
            entries = self._nodes.get(host or "", every if host is None else [])
            same = {node.gpu for written, node in entries if word and written == word}
            seen = [node.gpu for _, node in entries] if host else anywhere
            seen = seen or [gpu for at, gpus in self._on_host.items() if host in (at, None) for gpu in gpus]
            names.append("" if case < 0 else same.pop() if len(same) == 1 else self.name(word, seen))
            shares.append(1 / max((node.shared_by for _, node in entries if host), default=1))
        return jobs.assign(gpu=pd.Categorical(names).take(places), gpu_share=np.array(shares)[places])

    def name(
        self, word: str, seen: Iterable[str] = (), features: str = "", *, is_from_driver: bool = False
    ) -> str:
        """``seen`` are the GPUs that were found there. The driver's name replaces an unknown one."""
        stated = self._given.get("", ())
        there = tuple(dict.fromkeys(gpu for it in seen for gpu in gpus_meant(it)[:1]))
        meant = (self._given.get(word.lower()) if word else ()) or gpus_meant(word)
        if not meant and (profile := _SLICE.fullmatch(word)):
            meant = tuple(gpu for gpu in there if gpu.name.endswith(profile[1]))
        elif not meant and len(whole := tuple(gpu for gpu in there if not gpu.parent) or there) == 1:
            meant = whole if not word or is_from_driver else ()
        if not meant and not word:
            meant = stated or min(filter(None, map(gpus_meant, features.split(","))), key=len, default=())
        if not meant:
            self._unknown[word] = None
            return word
        # Beside a site's "a100_80", its "a100" is another card.
        others = tuple(set(meant).difference(*(it for it in self._meanings if it < set(meant))))
        for evidence in (there, stated, others if word else ()):
            meant = tuple(gpu for gpu in meant if gpu in evidence) or meant
        usual, *rivals = narrowed(meant, features)
        if rivals:
            written, rest = word or usual.name.partition("-")[0], first_few(gpu.name for gpu in rivals)
            self._notices.append(Notice("gpu_assumed", f"GPU {taken_as(written, usual.name, rest)}"))
        return usual.name
