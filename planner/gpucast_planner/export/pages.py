"""What the reports share, each of which is one HTML page that needs nothing else."""

import io
from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, FileSystemLoader
from matplotlib.figure import Figure

from gpucast_data.io.flattening import columns_of
from gpucast_data.io.formatting import cell_text


def rendered(template: Path, **values: object) -> str:
    """The template extends ``page.html``. Every value is escaped."""
    loader = FileSystemLoader([template.parent, Path(__file__).parent])
    pages = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {"cell": cell_text, "columns": columns_of}
    return pages.get_template(template.name).render(values)


def new_figure() -> Figure:
    return Figure((6.4, 3.6), layout="constrained")


def data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
