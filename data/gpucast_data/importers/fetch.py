"""Download the public sources from pinned commits, checking each file against its SHA-256.

The digests are of the copy that the shipped models were trained on, without its gzip. Of the 362
AIConfigurator files, 309 are identical to those in the ``aiconfigurator-core`` 0.12.0 wheel, 18 differ and 35
are not in it.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from gpucast_data.schema.errors import GpucastError, InputError, shown

_GITHUB = "https://raw.githubusercontent.com"
UPSTREAM = {
    "aiconfigurator": f"{_GITHUB}/ai-dynamo/aiconfigurator/095f58a51c4ca8e61b66ec108d86f223f8d559ce"
    "/aic-core/src/aiconfigurator_core/systems",
    "neusight": f"{_GITHUB}/sitar-lab/NeuSight/6945927d9afcca2b9daf021f8395e53edc5b4eef/scripts/asplos",
    "pipeweave": f"{_GITHUB}/zksainx/pipeweave/55e03178d15a79ca3fa8385a399fbcfb48771719",
}


def registry(sources: Sequence[str] = ()) -> dict[str, str]:
    """The SHA-256 of each ``<source>/<upstream path>``, for the named sources or for all."""
    for source in sources:
        if source not in UPSTREAM:
            raise InputError("source", f"source must be one of {', '.join(UPSTREAM)}, got {shown(source)}.")
    listing = files("gpucast_data.importers").joinpath("registry.sha256").read_text(encoding="utf-8")
    entries = (line.split(maxsplit=1) for line in listing.splitlines())
    return {name: digest for digest, name in entries if name.partition("/")[0] in (sources or UPSTREAM)}


def address(name: str, base_url: str | None = None) -> str:
    """Where a file of the registry lies: upstream, or on a mirror laid out like the fetch folder."""
    if base_url is None:
        source, _, path = name.partition("/")
        return f"{UPSTREAM[source]}/{quote(path)}"
    if not base_url.lower().startswith(("http://", "https://")):
        raise InputError(
            "base_url", f"--base-url must start with http:// or https://, got {shown(base_url)}."
        )
    return f"{base_url.rstrip('/')}/{quote(name)}"


def fetch(
    folder: Path,
    digests: Mapping[str, str],
    *,
    base_url: str | None = None,
    on_file: Callable[[str], None] = lambda name: None,
) -> None:
    """Put each file of ``digests`` under ``folder``. One that is already there, and intact, is not asked for.

    A file appears only once it is whole and checked. ``on_file`` is told of each as it is dealt with.
    """
    import pooch

    pooch.get_logger().setLevel("WARNING")
    urls = {name: address(name, base_url) for name in digests}
    cache = pooch.Pooch(folder, base_url="", registry=dict(digests), urls=urls, retry_if_failed=1)
    changed = []
    for name in digests:
        try:
            cache.fetch(name)
        except OSError as error:  # The errors of requests are among these.
            raise GpucastError(
                f"Could not fetch {urls[name]} into {folder}: {error}\n"
                "Run the command again to go on from this file, or give a mirror with --base-url."
            ) from error
        except ValueError:
            changed.append(name)
        on_file(name)
    if changed:
        raise GpucastError(
            f"{len(changed)} of {len(digests)} files do not match their SHA-256 and were not kept, "
            f"the first being {urls[changed[0]]}. The others are in {folder}. "
            "Check the mirror or proxy, then run the command again."
        )
