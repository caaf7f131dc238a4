"""Writes every pair of integers below 32, and their sums. Usage: make_data.py FILE.safetensors."""

import itertools
import json
import struct
import sys
from pathlib import Path

pairs = list(itertools.product(range(32), repeat=2))
pair_count = len(pairs)
header = json.dumps(
    {
        "pair": {"dtype": "I64", "shape": [pair_count, 2], "data_offsets": [0, 16 * pair_count]},
        "sum": {"dtype": "I64", "shape": [pair_count], "data_offsets": [16 * pair_count, 24 * pair_count]},
    }
).encode()
data = struct.pack(f"<{3 * pair_count}q", *itertools.chain(*pairs), *map(sum, pairs))
Path(sys.argv[1]).write_bytes(struct.pack("<Q", len(header)) + header + data)
