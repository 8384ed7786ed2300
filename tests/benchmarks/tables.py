"""Markdown output."""


def table(title, rows):
    """Print a heading and a table, from dicts that share their keys."""
    if not rows:
        return
    print(f"\n### {title}\n")
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(_cell, cells)), "|", flush=True)


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value


def ratio(part, whole):
    return part / whole if whole else "-"
