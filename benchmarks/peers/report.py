"""This module turns the measurements into a Markdown table of medians and of handfast's ratios to each peer."""

import statistics

from plan import SYSTEMS, WORKLOADS, equivalent_workload

HEADINGS = ["workload", "system", "runs/s under load", "handfast's ratio", "p50 ms alone", "handfast's ratio"]
TEXT_COLUMNS = 2
RATIO_NOTE = (
    "A ratio is handfast's figure divided by the peer's in the same round. Each cell is the median of the rounds.\n"
    "handfast is ahead where the ratio of runs/s is above 1, and where the ratio of p50 is below 1."
)
TEMPORAL_NOTE = "Temporal ran as its development server on SQLite, which is not its production set-up."


def format_table(measurements: list[dict], workloads: list[str]) -> str:
    """Return the table, with a row for each workload and system, and the notes that explain it."""
    rows = [HEADINGS]
    for workload in dict.fromkeys(workloads):
        concurrency = WORKLOADS[workload].concurrency
        for system in SYSTEMS:
            throughput = _cells(measurements, system, workload, concurrency, "runs_per_s")
            latency = _cells(measurements, system, workload, 1, "p50_ms")
            if any(throughput) or any(latency):
                rows.append([workload, system, *throughput, *latency])

    lines = [*_markdown(rows), "", RATIO_NOTE]
    if any(measurement["system"] == "temporal" for measurement in measurements):
        lines.append(TEMPORAL_NOTE)
    return "\n".join(lines)


def _cells(measurements: list[dict], system: str, workload: str, concurrency: int, field: str) -> tuple[str, str]:
    """Return a system's median figure and handfast's median ratio to it. A cell with no data is empty.

    A machine's speed drifts, so each ratio is taken within one round, and the median is taken afterwards.
    """

    def by_round(name: str) -> dict[int, float]:
        wanted = (name, equivalent_workload(name, workload), concurrency)
        return {
            measurement["round"]: measurement[field]
            for measurement in measurements
            if (measurement["system"], measurement["workload"], measurement["concurrency"]) == wanted
        }

    figures = by_round(system)
    median = f"{statistics.median(figures.values()):.1f}" if figures else ""
    ratios = [figure / figures[number] for number, figure in by_round("handfast").items() if number in figures]
    if system == "handfast" or not ratios:
        return median, ""
    return median, f"{statistics.median(ratios):.2f}"


def _markdown(rows: list[list[str]]) -> list[str]:
    """Lay out the rows in columns, with text on the left and numbers on the right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = []
    for row in [rows[0], rule, *rows[1:]]:
        cells = [
            cell.ljust(widths[column]) if column < TEXT_COLUMNS else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines
