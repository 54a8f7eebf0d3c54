"""The GPU benchmark's results as a Markdown table and as a chart."""

from pathlib import Path

from workloads import WORKLOADS

DIRECTIONS = {"forward": 1, "backward": 2.5}  # with their shares of the forward pass's FLOPs


def _cells(row: dict, show) -> str:
    return " / ".join(show(row[direction], direction) for direction in DIRECTIONS if direction in row)


def _is_peer(contestant: str) -> bool:
    return not contestant.startswith("pliant")


def _ratio(entries: dict, against=_is_peer) -> float | None:
    """pliant's speed over that of the fastest of some contestants."""
    times = [entry["ms"] for contestant, entry in entries.items() if against(contestant)]
    return min(times) / entries["pliant"]["ms"] if times and "pliant" in entries else None


def _line(name: str, row: dict, contestants: list[str]) -> list[str]:
    targets = dict(zip(DIRECTIONS, WORKLOADS[name].targets, strict=False))

    def of(contestant, show):
        if contestant not in row.get("forward", {}):
            return "fails" if contestant in row["failures"] else ""
        return _cells(row, lambda entries, direction: show(entries[contestant], direction))

    def against_target(entries, direction):
        ratio = _ratio(entries)
        return "" if ratio is None else f"{ratio:.2f}" + ("" if round(ratio, 2) >= targets[direction] else "†")

    return [
        name,
        *(of(contestant, lambda entry, _: f"{entry['ms']:.3g}") for contestant in contestants),
        of("pliant", lambda entry, direction: f"{row['flops'] * DIRECTIONS[direction] / entry['ms'] / 1e9:.0f}"),
        of("pliant", lambda entry, _: f"{entry['mib']:.0f}"),
        _cells(row, against_target),
        " / ".join(map(str, targets.values())),
    ]


def table(results: dict) -> str:
    rows = results["rows"]
    contestants = list(dict.fromkeys(name for row in rows.values() for name in row.get("forward", ())))
    header = ["ms, forward / backward", *contestants, "TFLOP/s", "peak MiB", "over fastest peer", "target"]
    lines = [header, ["---"] * len(header), *(_line(name, row, contestants) for name, row in rows.items())]
    notes = [f"{name}, {who}: {why}" for name, row in rows.items() for who, why in row["failures"].items()]
    title = f"{results['card']}, torch {results['torch']}, {results['dtype']}. † marks a missed target."
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines), "", *notes])


def draw_chart(results: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rivals = {
        "over compiled FlexAttention": lambda contestant: contestant in ("flex", "flex-tuned"),
        "over the fastest peer": _is_peer,
    }
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), DIRECTIONS, strict=True):
        for offset, (label, against) in zip((-0.2, 0.2), rivals.items(), strict=True):
            ratios = [_ratio(row.get(direction, {}), against) or 0 for row in results["rows"].values()]
            bars = axes.barh([i + offset for i in range(len(ratios))], [min(x, 4) for x in ratios], 0.4, label=label)
            axes.bar_label(bars, [f"{x:.2f}" if x else "" for x in ratios], padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=direction, xlim=(0, 4.5), xlabel="pliant's speed (bars end at 4)")
        axes.set_yticks(range(len(results["rows"])), list(results["rows"]))
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(f"{results['card']}, {results['dtype']}")
    figure.savefig(path, dpi=110)
