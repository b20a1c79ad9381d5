"""The outcome of a comparison, and its table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

Row = tuple[str, str]


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    bound: float
    place: str = ""

    @property
    def passed(self) -> bool:
        return self.value <= self.bound

    def __str__(self) -> str:
        place = f"; {self.place}" if self.place else ""
        return f"{self.value:.3g} (at most {self.bound:.3g}{place}) {verdict(self.passed)}"


@dataclass(frozen=True)
class Report:
    """Near-ties are looked for only at full precision; otherwise their counts are None."""

    measures: tuple[Measure, ...]
    positions: int
    near_ties: int | None = None
    flipped_ties: int | None = None

    @property
    def passed(self) -> bool:
        return all(measure.passed for measure in self.measures)

    def rows(self) -> list[Row]:
        rows = [("positions", str(self.positions))]
        if self.near_ties is not None:
            rows.append(("near-ties", f"{self.near_ties}, of which {self.flipped_ties} flipped"))
        return rows + [(measure.name, str(measure)) for measure in self.measures]

    def __str__(self) -> str:
        return format_table(self.rows())


class Outcome(NamedTuple):
    rows: list[Row]
    passed: bool


def verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def format_table(rows: Sequence[Row]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)
