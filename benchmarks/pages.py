"""Rewriting the generated parts of the README and of docs/performance.md."""

import re
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README, PERFORMANCE = ROOT / "README.md", ROOT / "docs/performance.md"


def write_section(page: Path, name: str, text: str) -> None:
    before, after = f"<!-- {name} -->", "<!-- end -->"
    section = re.compile(f"{before}.*?{after}", re.DOTALL)
    page.write_text(section.sub(lambda _: f"{before}\n{text}\n{after}", page.read_text()))


def table(head: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    first, *rest = head
    rows = [[first, *rest], ["---", *["--:"] * len(rest)], *lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
