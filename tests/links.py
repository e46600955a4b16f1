"""Find the links that lead nowhere. `.ci/wheel` runs this file in a workspace made from the wheel."""

import json
import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit


def prose(path):
    """A page's text, or a notebook's Markdown cells and Markdown outputs, without code."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        parts = []
        for cell in json.loads(text)["cells"]:
            if cell["cell_type"] == "markdown":
                parts.append("".join(cell["source"]))
            parts += [
                "".join(output.get("data", {}).get("text/markdown", "")) for output in cell.get("outputs", [])
            ]
        text = "\n\n".join(parts)
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(path):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(path)):
        parts = urlsplit(link)
        target = path.parent / unquote(parts.path) if parts.path else path
        if parts.scheme or "work" in Path(parts.path).parts:  # a tutorial makes those files when it runs
            continue
        if not target.exists() or (parts.fragment and parts.fragment.lower() not in anchors(target)):
            yield f"{path}: {link}"


if __name__ == "__main__":
    notebooks = list(Path("nbs").rglob("*.ipynb"))
    assert len(notebooks) > 100
    sys.exit("\n".join(link for path in notebooks for link in broken_links(path)) or None)
