"""Train and evaluate models on tokakit's token stores. The names below are the public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokacore.errors import UserError

if TYPE_CHECKING:
    from tokatrain.batches import Batch
    from tokatrain.dataset import Score, WindowDataset, score
    from tokatrain.inference import Trained, load

__all__ = ["Batch", "Score", "Trained", "UserError", "WindowDataset", "load", "score"]


def __getattr__(name: str) -> Any:
    """Each is imported when first used, so that `--help` needs no torch, and training no xarray."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'inference' if name in ('Trained', 'load') else 'dataset'}"), name)
