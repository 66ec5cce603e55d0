"""Write the tables of docs/reference/options.md from the schema: python scripts/options.py"""

import re
from pathlib import Path

from ipusim.cli.flags import LOAD, PLAN, SET
from ipusim.compiler.options import SCHEMA
from ipusim.compiler.schema import Flag

PAGE = Path(__file__).parents[1] / "docs/reference/options.md"
HEADING = "| Keyword | Flag | Default | Meaning |\n|---|---|---|---|\n"
TABLE = re.compile(rf"^## (.*)\n((?:(?!## ).*\n)*?){re.escape(HEADING)}(?:\|.*\n)*", re.MULTILINE)
OTHERS = {"Files and fields": [("", SET), ("plan", PLAN), ("", LOAD)]}


def row(keyword: str, flag: Flag) -> str:
    usage = f"`{flag} {flag.metavar}`".replace(" `", "`").replace("|", r"\|")
    return f"| {keyword and f'`{keyword}`'} | {usage} | {flag.default} | {flag.meaning} |\n".replace(
        "|  |", "| |"
    )


def with_tables(page: str) -> str:
    """Each section has its table in the place of the old one."""
    sections: dict[str, list[tuple[str, Flag]]] = {}
    for name, option in SCHEMA.items():
        rows = [(name, option.flag), *(("", flag) for flag in option.kind.companions)]
        sections.setdefault(option.section, []).extend(rows)
    sections |= OTHERS
    if missing := sections.keys() - {found[1] for found in TABLE.finditer(page)}:
        raise SystemExit(f"{PAGE} has no table under the headings {sorted(missing)}")
    return TABLE.sub(lambda x: f"## {x[1]}\n{x[2]}{HEADING}{''.join(row(*r) for r in sections[x[1]])}", page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
