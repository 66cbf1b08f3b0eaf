#!/usr/bin/env python3
"""Plots each type's KL divergence against its bits per weight, and prints the same as a table.

The type holds the feed-forward matrices, and Q8_0 the rest. The store is that of
compare_quants.py --low-bit, whose files and scores it uses and adds to.
"""

import json
import math
from pathlib import Path

from compare_quants import LOW_BIT, Comparison, common_parser
from matplotlib import pyplot
from programs import TILEQ, print_headings, print_row, run

FAMILIES = {
    "llama.cpp's IQ types": "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS",
    "K-quants": "Q2_K Q3_K Q4_K Q5_K Q6_K",
    "IQK and KS": "IQ2_KS IQ2_K IQ2_KL IQ3_KS IQ3_K IQ4_KSS IQ4_KS IQ4_K IQ5_KS IQ5_K IQ6_K",
    "Trellises": "IQ1_KT IQ2_KT IQ3_KT IQ4_KT",
    "Blocks of 32": "IQ1_S_R4 IQ1_M_R4 MXFP4 IQ4_NL Q4_0 Q4_1 Q5_0 Q5_1 Q6_0 Q8_0",
}

LABEL_BITS, LABEL_DECADES = 0.62, 0.068  # The room that a label takes.

Point = tuple[float, float, str]  # Bits per weight, KL divergence and type.


def bits_per_weight(quant: Path) -> float:
    tensors = json.loads(run(TILEQ, "inspect", "--json", quant).stdout)["tensors"]
    return float(next(each for each in tensors if "ffn_down" in each["name"])["bits_per_weight"])


def label_heights(points: list[Point]) -> dict[str, float]:
    """Pushes apart the labels that would overlap. Heights are logarithms, and go downwards."""
    placed: list[tuple[float, float]] = []
    heights = {}
    for bits, divergence, name in sorted(points, key=lambda point: -point[1]):
        above = [other for at, other in placed if abs(at - bits) < LABEL_BITS]
        heights[name] = min([math.log10(divergence), *(other - LABEL_DECADES for other in above)])
        placed.append((bits, heights[name]))
    return heights


def plot(points: list[Point], title: str, path: Path) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tileq"})
    figure, axes = pyplot.subplots(figsize=(9, 8), layout="constrained")
    # The best for their size have free room on their left.
    on_left = f"{FAMILIES['IQK and KS']} {FAMILIES['Trellises']}".split()
    heights = label_heights([point for point in points if point[2] in on_left])
    heights |= label_heights([point for point in points if point[2] not in on_left])
    for index, (family, names) in enumerate(FAMILIES.items()):
        own = [point for point in points if point[2] in names.split()]
        colour = f"C{index}"
        xs, ys, _ = zip(*own, strict=True)
        axes.scatter(xs, ys, s=24, color=colour, marker="osD^v"[index], label=family, zorder=3)
        for bits, divergence, name in own:
            is_left = name in on_left
            place = (bits + (-0.15 if is_left else 0.15), 10 ** heights[name])
            line = {"arrowstyle": "-", "color": colour, "linewidth": 0.4}
            style = {
                "fontsize": 8,
                "color": colour,
                "va": "center",
                "ha": "right" if is_left else "left",
            }
            axes.annotate(name, (bits, divergence), place, arrowprops=line, **style)
    axes.set(xlabel="Bits per weight", ylabel="KL divergence", yscale="log", title=title)
    axes.set_xlim(0.9, 9.2)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--plot", type=Path, required=True, help="the picture to write")
    parser.set_defaults(suite=LOW_BIT, types=" ".join(FAMILIES.values()).split())
    arguments = parser.parse_args()

    comparison = Comparison(arguments)
    quants = [comparison.quant("imatrix", name) for name in comparison.types]
    sizes = map(bits_per_weight, quants)
    points = sorted(zip(sizes, comparison.divergences(quants), comparison.types, strict=True))
    print_headings("type", "bits per weight", "KL divergence")
    for bits, divergence, name in points:
        print_row(name, f"{bits:.2f}", f"{divergence:.4f}")
    plot(points, "Feed-forward matrices in each type, with an imatrix", arguments.plot)


if __name__ == "__main__":
    main()
