"""Ray Train on a cluster of its own. It knows nothing of allhands."""

import json
import tempfile
from pathlib import Path

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_model

import regression


def train(config):
    model, losses = prepare_model(regression.model()), []
    optimizer, rank = regression.optimizer(model), torch.distributed.get_rank()
    for inputs, targets in regression.own_batches(rank):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
        optimizer.step()
        losses.append(loss.item())
    Path(config["directory"], f"{rank}.json").write_text(json.dumps(losses))


ray.cloudpickle.register_pickle_by_value(regression)
with tempfile.TemporaryDirectory() as directory:
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=200 << 20, _temp_dir=directory)
    scaling, run = ScalingConfig(num_workers=2), RunConfig(storage_path=directory)
    TorchTrainer(train, train_loop_config={"directory": directory}, scaling_config=scaling, run_config=run).fit()
    regression.report("Ray Train", json.loads(Path(directory, "0.json").read_text()), rank=0)
    ray.shutdown()
