"""One rank of `tests/c/lightgbm`: trains with each parallel learner of its C API, and writes the models to FOLDER.

lightgbm_rank.py FOLDER [ADAPTER]

Without the library that `c/examples/lightgbm.c` makes, LightGBM uses its own sockets.
"""

import ctypes
import os
import sys
from pathlib import Path

import lightgbm
import numpy as np

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LEARNERS = {
    "data": {"tree_learner": "data"},
    "quantised": {"tree_learner": "data", "use_quantized_grad": True},
    "voting": {"tree_learner": "voting", "top_k": 5},
}

folder, *adapter = sys.argv[1:]
if adapter:
    assert ctypes.CDLL(adapter[0]).lightgbm_join() == 0

random = np.random.default_rng(1)
features = random.normal(size=(12_000, 30))
labels = features[:, 0] * features[:, 1] + np.sin(3 * features[:, 2]) + features[:, 3:9].sum(axis=1) / 3 > 0

for index, (name, learner) in enumerate(LEARNERS.items()):
    settings = {"objective": "binary", "num_machines": SIZE, "pre_partition": True, "num_threads": 1, "verbose": -1}
    settings |= {"deterministic": True, "force_col_wise": True, **learner}
    if not adapter:
        ports = [12400 + 100 * index + rank for rank in range(SIZE)]
        settings |= {"machines": ",".join(f"127.0.0.1:{port}" for port in ports), "local_listen_port": ports[RANK]}
    model = lightgbm.train(
        settings, lightgbm.Dataset(features[RANK::SIZE], labels[RANK::SIZE]), 8, keep_training_booster=True
    )
    assert np.mean((model.predict(features) > 0.5) == labels) > 0.75
    trees, end, _ = model.model_to_string().partition("end of trees")
    assert end
    Path(folder, f"{name}-rank{RANK}.txt").write_text(trees)
    if not adapter:
        model.free_network()
