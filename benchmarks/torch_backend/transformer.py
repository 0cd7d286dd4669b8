"""A training step of a small language model, whose gradients are large beside its batch."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH, HEADS, LAYERS = 4096, 256, 4, 4  # 5.3 million weights
BATCH, LENGTH = 2, 64  # of each rank


def _model() -> nn.Sequential:
    torch.manual_seed(0)
    layers = (
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        for _ in range(LAYERS)
    )
    head = nn.Sequential(nn.Flatten(0, 1), nn.Linear(WIDTH, WORDS))
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, head)


def with_ddp(group: dist.ProcessGroup) -> nn.Module:
    return DistributedDataParallel(_model(), process_group=group, gradient_as_bucket_view=True)


def with_fsdp(group: dist.ProcessGroup) -> nn.Module:
    model, mesh = _model(), DeviceMesh.from_group(group, "cpu")
    for part in (*model[1:-1], model):
        fully_shard(part, mesh=mesh)
    return model


class TransformerStep:
    def __init__(self, wrap: Callable[[dist.ProcessGroup], nn.Module], group: dist.ProcessGroup):
        self._model = wrap(group)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01)
        self._random = torch.Generator().manual_seed(dist.get_rank())

    def rewrite(self) -> None:
        self._words = torch.randint(WORDS, (BATCH, LENGTH), generator=self._random)

    def call(self) -> None:
        self._optimizer.zero_grad()
        scores = self._model(self._words)
        nn.functional.cross_entropy(scores, self._words.flip(1).flatten()).backward()
        self._optimizer.step()

    def weights(self) -> list[torch.Tensor]:
        return [it.to_local() if isinstance(it, DTensor) else it for it in self._model.parameters()]
