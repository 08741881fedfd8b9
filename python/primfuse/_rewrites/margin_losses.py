"""The margin losses. PyTorch's own definitions read past the end of a list of labels, and let a NaN through."""

from collections.abc import Callable
from typing import Any

import torch

_EACH, _MEAN = 0, 1


def definitions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return {aten.multi_margin_loss.default: _one_label, aten.multilabel_margin_loss_forward.default: _many_labels}


def _one_label(
    scores: torch.Tensor,
    labels: torch.Tensor,
    p: int = 1,
    margin: float = 1,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    rows = _rows(scores, labels.dim() <= 1 and labels.numel() == torch.atleast_2d(scores).shape[0])
    if p not in (1, 2) or (weight is not None and (weight.dim() > 1 or weight.numel() != rows.shape[1])):
        raise RuntimeError("a margin loss takes a power of 1 or 2, and one weight for each class")
    label = labels.reshape(-1, 1)
    margins = margin - rows.gather(1, label) + rows
    margins = margins.where((margins > 0) & (torch.arange(rows.shape[1], device=rows.device) != label), 0) ** p
    if weight is not None:
        margins = margins * weight.reshape(-1).index_select(0, label[:, 0])[:, None]
    return _joined(margins.sum(1) / rows.shape[1], labels.shape, reduction).to(scores.dtype)


def _many_labels(scores: torch.Tensor, labels: torch.Tensor, reduction: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and which classes are among the labels. A sample's labels end at the first negative one."""
    rows = _rows(scores, torch.atleast_1d(scores).shape == torch.atleast_1d(labels).shape)
    listed = labels.reshape(rows.shape)
    is_listed = (listed < 0).cumsum(1) == 0
    listed = listed.where(is_listed, 0)
    classes = torch.arange(rows.shape[1], device=rows.device)
    is_label = ((listed[:, :, None] == classes) & is_listed[:, :, None]).any(1)
    margins = 1 - rows.gather(1, listed)[:, :, None] + rows[:, None]
    counted = is_listed[:, :, None] & ~is_label[:, None] & (margins > 0)
    losses = margins.where(counted, 0).sum((1, 2)) / rows.shape[1]
    return _joined(losses, scores.shape[:-1], reduction).to(scores.dtype), is_label.to(scores.dtype).view(labels.shape)


def _rows(scores: torch.Tensor, labels_fit: bool) -> torch.Tensor:
    """One row for each sample, of at least 32 bits. It is row-major, and so is the gradient, as in eager."""
    rows = torch.atleast_2d(scores)
    if rows.dim() > 2 or rows.shape[1] == 0 or not labels_fit:
        raise RuntimeError(f"the labels of a margin loss do not fit scores of shape {list(scores.shape)}")
    wide: torch.Tensor = rows.contiguous().to(torch.promote_types(rows.dtype, torch.float32))
    return wide


def _joined(losses: torch.Tensor, shape: torch.Size, reduction: int) -> torch.Tensor:
    if reduction == _EACH:
        return losses.view(shape)
    return losses.mean() if reduction == _MEAN else losses.sum()
