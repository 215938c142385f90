"""Run a benchmark, and put its tables into docs/results.md with this machine's description.

python benchmarks/record.py series.py accuracy
"""

import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from running import ROOT

from common.core.environment import usable_cores

PAGE = ROOT / "docs" / "results.md"


def machine() -> str:
    about = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", about.read_text()) if about.exists() else None
    return f"{usable_cores()} cores of {name[1] if name else platform.processor()}"


def as_markdown(output: str) -> str:
    """Return the table rows of a benchmark's output. A row of another width starts a new table."""
    lines, width = [], 0
    for row in (line for line in output.splitlines() if line.startswith("| ")):
        if row.count(" | ") + 1 != width:
            width = row.count(" | ") + 1
            lines += ["", row, "| --- " * width + "|"]
        elif not row.startswith("| ---"):
            lines.append(row)
    return "\n".join(lines).strip()


def with_output(page: str, command: str, output: str) -> str:
    """Replace what stands between a command's mark and its line of provenance."""
    block = re.compile(rf"(<!-- {re.escape(command)} -->\n).*?^\*`[^\n]*\*$", re.S | re.M)
    if not block.search(page):
        raise SystemExit(f"{PAGE.name} has no place marked <!-- {command} -->.")
    source = (
        f"*`benchmarks/{command}`, Lockstep {metadata.version('lockstep-recipes')}, {machine()}.*"
    )
    return block.sub(lambda found: f"{found[1]}{as_markdown(output)}\n\n{source}", page)


if __name__ == "__main__":
    script, *arguments = sys.argv[1:]
    command = " ".join(sys.argv[1:])
    with_output(PAGE.read_text(encoding="utf-8"), command, "")  # fail before the wait
    line = [sys.executable, str(ROOT / "benchmarks" / script), *arguments]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    if as_markdown(done.stdout):
        page = with_output(PAGE.read_text(encoding="utf-8"), command, done.stdout)
        PAGE.write_text(page, encoding="utf-8")
    sys.exit(done.returncode)
