"""Joins concurrent calls along axis 0, once that is shown to change no result.

`batcher` queues calls and runs batches. `forms` decides which calls can be joined, and joins them.
`proof` compares a function's graphs at several batch sizes, by following the `rows` through each.
"""

from repertory.runtime.batching.batcher import Batcher, BatcherStatistics

__all__ = ["Batcher", "BatcherStatistics"]
