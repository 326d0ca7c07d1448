"""Format the benchmark's results as a Markdown table and a chart."""

from typing import NamedTuple

from workloads import WORKLOADS

LOOPWRIGHT_VARIANTS = ["loopwright", "loopwright_chat"]
PEERS = ["bare_sdk", "tool_runner", "pydantic_ai", "openai_agents", "langgraph", "strands", "agno"]

TABLE_HEADER = (
    "| Workload | Metric | loopwright | Best peer | Ratio | Target "
    "| ×10: loopwright | Best peer | Ratio |\n" + "|---" * 9 + "|"
)


class Comparison(NamedTuple):
    loopwright_value: float
    peer_value: float
    peer_name: str

    @property
    def ratio(self):
        return self.peer_value / self.loopwright_value


def compare_with_best_peer(values):
    """Compare the worst loopwright variant with the best peer. Return None if either is absent."""
    loopwright_values = [values[name] for name in LOOPWRIGHT_VARIANTS if name in values]
    peers = [(values[name], name) for name in PEERS if name in values]
    return Comparison(max(loopwright_values), *min(peers)) if loopwright_values and peers else None


def format_rows(workload_name, results_by_size):
    for metric, target in WORKLOADS[workload_name].targets.items():
        cells = []
        for size in "default", "large":
            values = results_by_size.get(size, {}).get(metric, {})
            if comparison := compare_with_best_peer(values):
                is_below_target = size == "default" and comparison.ratio < target
                cells += [
                    format_number(comparison.loopwright_value),
                    f"{format_number(comparison.peer_value)} {comparison.peer_name}",
                    f"{comparison.ratio:.1f}×{' (below target)' if is_below_target else ''}",
                ]
            else:
                cells += [" / ".join(map(format_number, values.values())), "", ""]
        yield f"| {' | '.join([workload_name, metric, *cells[:3], f'{target}×', *cells[3:]])} |"


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def save_chart(results, path):
    import matplotlib.pyplot as plt

    chart_rows = [
        (f"{workload_name}: {metric}", comparison.ratio, target)
        for workload_name, results_by_size in results.items()
        for metric, target in WORKLOADS[workload_name].targets.items()
        if (comparison := compare_with_best_peer(results_by_size["default"][metric]))
    ]
    if not chart_rows:
        return
    labels, ratios, targets = zip(*reversed(chart_rows), strict=True)
    _, axes = plt.subplots(figsize=(8, 1 + len(chart_rows) * 0.28), layout="constrained")
    colors = [
        "#2f7d6d" if ratio >= target else "#c8742b" for _, ratio, target in reversed(chart_rows)
    ]
    axes.bar_label(axes.barh(labels, ratios, color=colors), fmt="%.1f×", padding=6, fontsize=9)
    axes.scatter(targets, labels, marker="|", s=170, color="black", label="target", zorder=3)
    axes.set_xlabel("The best peer's value divided by loopwright's. Higher is better.")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.08, y=0.01)
    axes.legend(loc="lower right", frameon=False)
    plt.savefig(path, dpi=120)
