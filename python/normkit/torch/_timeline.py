"""Knows which frames of a tensor are valid, as a padded batch goes through a model.

Tensors of one padded length nearly always share one mask, so the first to have a length gives it.
But 41 of 64 frames, halved and doubled, are 40 of 64. Such a tensor is marked with its own mask,
and only from then on must each operation be watched, to pass the mark on.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ._frames import Axis, Span, mask_after
from ._private import has_storage


def storages_in(values: Iterable[Any]) -> Iterator[tuple[Tensor, Any]]:
    """Marks go on storages, so that views and a checkpoint's detached inputs have them too."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from storages_in(value)
        elif isinstance(value, Tensor) and has_storage(value):
            yield value, value.untyped_storage()


class Timeline:
    def __init__(self, mask: Tensor) -> None:
        self.masks = {mask.shape[1]: mask}
        self.marks: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
        self.has_marks = False

    def mask_of(self, x: Tensor, dim: int) -> Tensor | None:
        for _, storage in storages_in([x] if self.has_marks else []):
            if (mask := self.marks.get(storage)) is not None and mask.shape[1] == x.shape[dim]:
                return mask
        return self.masks.get(x.shape[dim])

    def follow(self, x: Tensor, y: Tensor, dim: int, rule: Callable[[Axis], Span]) -> None:
        """Gives y the mask that the rule makes of x's."""
        if (mask := self.mask_of(x, dim)) is None:
            return
        length = y.shape[dim]
        mask = mask if length == x.shape[dim] else mask_after(mask, length, dim, rule)
        usual = self.masks.setdefault(length, mask)
        if usual is not mask and not torch.equal(usual, mask):
            self.marks.update((storage, mask) for _, storage in storages_in([y]))
            self.has_marks = True

    def pass_on(self, arguments: Iterable[Any], result: Any) -> None:
        """For an operation that keeps the frames, wherever it may put their axis."""
        marks = [self.marks[each] for _, each in storages_in(arguments) if each in self.marks]
        for y, storage in storages_in([result] if marks else []):
            if marks[0].shape[1] in y.shape:
                self.marks.setdefault(storage, marks[0])
