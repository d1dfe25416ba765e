"""zuko's neural spline flow, as a scientist would train it on a table."""

import math
import time

import numpy as np
import torch
import zuko

ROWS, RATE = 256, 5e-3


def spline_flow_samples(table: np.ndarray, count: int, cpu_seconds: float, seed: int) -> np.ndarray:
    """`table` is already preprocessed. Adam's rate falls along a cosine, to 0 when the time is up."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    x = torch.from_numpy(table)
    flow = zuko.flows.NSF(x.shape[1], transforms=3, hidden_features=(128, 128))
    optimizer = torch.optim.Adam(flow.parameters(), RATE, fused=True)
    start = time.process_time()
    while (spent := (time.process_time() - start) / cpu_seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * spent)) / 2
        optimizer.zero_grad()
        (-flow().log_prob(x[torch.randint(len(x), [ROWS])]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
        optimizer.step()
    with torch.no_grad():
        return flow().sample([count]).numpy()
