#!/usr/bin/env python3
"""Plots each type's KL divergence against its bits per weight, and prints the same as a table.

The type holds the feed-forward matrices, and Q8_0 the rest. The store is that of
compare_quants.py --low-bit, whose files and scores it uses and adds to.
"""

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
