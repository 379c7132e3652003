"""A model's weights after any batch, rebuilt where no checkpoint is kept."""

from typing import Any

from trialog._coordinator.runtime import open_runtime
from trialog._core.placement import Sole
from trialog._store.branch import At
from trialog._store.config import StrPath


async def weights_at(path: StrPath, at: At, model: str | None) -> dict[str, Any]:
    async with open_runtime(Sole()) as runtime, runtime._rebuild(path, at) as checkpoint:
        from trialog.pytorch._weights import read_weights

        return await runtime._world.offload(lambda: read_weights(checkpoint, model))
