"""The rows of a file that were left out, by their line and their fault."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpucast_data.io.formatting import counted, first_few
from gpucast_data.schema.notices import Notice


@dataclass
class BadRows:
    """No cell is quoted, as it could hold a name that is to be hidden."""

    subject: str
    place: str = "line"
    lines: dict[str, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.lines.values()))

    def add(self, lines: Sequence[int], fault: str) -> None:
        if lines:
            self.lines.setdefault(fault, []).extend(lines)

    def notices(self) -> list[Notice]:
        return [
            Notice(
                "rows_left_out",
                f"Left out {counted(len(lines), 'row')} of the {self.subject} with {fault}: "
                f"{self.place}{'s' * (len(lines) > 1)} {first_few(sorted(lines), 8)}.",
            )
            for fault, lines in self.lines.items()
        ]
