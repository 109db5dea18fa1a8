"""DeepSpeed's three stages of ZeRO. It knows nothing of allhands."""

import deepspeed
import torch

import regression

deepspeed.init_distributed("gloo")
for stage in 1, 2, 3:
    model, losses = regression.model(), []
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=regression.optimizer(model), config=config)
    for inputs, targets in regression.own_batches(torch.distributed.get_rank()):
        engine.backward(loss := torch.nn.functional.mse_loss(engine(inputs), targets))
        engine.step()
        losses.append(loss.item())
    regression.report(f"ZeRO {stage}", losses)
