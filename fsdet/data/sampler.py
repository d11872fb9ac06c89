"""Which sample, transform and RoIs come at each position of a training stream.

All three follow from the seeds and the position alone. No generator has a state to save, so a
resumed run, any number of ranks and any number of workers see the same stream.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np


def derive_seed(*numbers: int) -> int:
    """Return a 32-bit seed that depends on all of `numbers`."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class SampleRequest(NamedTuple):
    sample: int  # its index
    transform_seed: int = 0
    sampling_seed: int = 0
    position: int = 0  # in the stream


@dataclass(frozen=True)
class Seeds:
    sampling: int  # anchors and RoIs
    shuffle: int  # the order of the images
    worker: int  # sizes, flips and crops
    weights: int  # new layers

    @classmethod
    def derive(cls, seed: int, stage: int) -> "Seeds":
        """Return the seeds of the training `stage` with that index, in a run with `seed`."""
        return cls(*(derive_seed(seed, stage, purpose) for purpose in range(4)))

    def get_request(self, position: int, sample_count: int) -> SampleRequest:
        """Return the request at `position` of a stream that reshuffles its samples each epoch."""
        epoch, offset = divmod(position, sample_count)
        index = int(_shuffle_epoch(self.shuffle, epoch, sample_count)[offset])
        seeds = derive_seed(self.worker, position), derive_seed(self.sampling, position)
        return SampleRequest(index, *seeds, position)


@lru_cache(maxsize=2)
def _shuffle_epoch(seed: int, epoch: int, sample_count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(sample_count)
