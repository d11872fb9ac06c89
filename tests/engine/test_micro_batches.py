import torch
from hypothesis import given, strategies

from fsdet.engine.micro_batches import map_micro_batches


@given(strategies.integers(0, 40), strategies.integers(1, 16), strategies.integers(1, 16))
def test_map_yields_each_result_once_under_any_memory_limit(count, batch_size, limit):
    def process(batches):
        for batch in batches:
            if len(batch) > limit and batch[0] > 0:
                raise torch.OutOfMemoryError
            yield [-item for item in batch]

    assert list(map_micro_batches(process, range(count), batch_size)) == [-n for n in range(count)]
