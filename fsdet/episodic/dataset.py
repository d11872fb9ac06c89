"""PASCAL-5i as a PyTorch data set."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import Dataset, default_collate
from torchvision.transforms.functional import to_tensor

from fsdet.data.formats.conversion import build_sample
from fsdet.data.formats.voc_xml import read_voc_xml
from fsdet.data.image_io import read_image
from fsdet.data.transforms import ImageTransform
from fsdet.episodic.masks import read_mask, remap_mask
from fsdet.episodic.pascal import Example, PascalDirectory, build_sampler, get_split_classes
from fsdet.episodic.sampling import Episode, EpisodeSampler
from fsdet.structures.samples import Sample
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike
from fsdet.utils.progress import track


class Pascal5i(Dataset[dict[str, Any]]):
    """The examples of `split` in `fold`. `root`, `lists` and `small_objects` select the images.

    An integer index returns one example, and an episode from `episodes` its support and query sets.
    Images are resized to `size` × `size` and boxes are padded, so that episodes can be batched.
    """

    def __init__(
        self,
        root: PathLike,
        fold: int,
        split: str = "test",
        *,
        size: int = 448,
        lists: PathLike | None = None,
        small_objects: bool = True,
    ) -> None:
        self.classes = get_split_classes(fold, split)
        self.size = size
        voc = PascalDirectory(root, lists, small_objects)
        self.examples = voc.load_examples(fold, split)
        self._annotation_directory = voc.path / "Annotations"
        tracked_examples = track(self.examples, "Reading boxes", len(self))
        self._samples = [self._read_sample(example) for example in tracked_examples]

    def __len__(self) -> int:
        return len(self.examples)

    def episodes(
        self, ways: int, shots: int, queries: int = 1, episodes: int = 1000, seed: int = 0
    ) -> EpisodeSampler:
        """Return a DataLoader `sampler` over this data set. See `EpisodeSampler` for the rest."""
        return build_sampler(self.examples, ways, shots, queries, episodes, seed)

    def __getitem__(self, index: int | Episode) -> dict[str, Any]:
        if not isinstance(index, Episode):
            return self._load_example(index, list(self.classes))
        return {
            "classes": index.classes,
            "support": self._load_batch(index.support, index.classes),
            "query": self._load_batch(index.query, index.classes),
        }

    def _load_batch(self, indices: list[int], classes: list[str]) -> Any:
        return default_collate([self._load_example(index, classes) for index in indices])

    def _load_example(self, index: int, classes: list[str]) -> dict[str, Any]:
        example, sample = self.examples[index], self._samples[index]
        size = (self.size, self.size)
        transform = ImageTransform((0, 0, sample.width, sample.height), size)
        mask_image = Image.fromarray(read_mask(example.mask_path))
        mask = np.asarray(mask_image.resize(size, Image.Resampling.NEAREST))
        boxes = torch.from_numpy(transform.apply_sample(sample).boxes)
        return {
            "picture": to_tensor(transform.apply_image(read_image(example.image_path))),
            "mask": torch.from_numpy(remap_mask(mask, [example.label])).long(),
            "segments": torch.from_numpy(remap_mask(mask, classes)).long(),
            "boxes": functional.pad(boxes, (0, 0, 0, self._max_box_count - len(boxes))),
            "box_count": len(boxes),
            "label": classes.index(example.label),
            "name": example.label,
            "file": example.image_path.name,
            "size": torch.tensor([sample.width, sample.height]),
        }

    @cached_property
    def _max_box_count(self) -> int:
        return max(len(sample.labels) for sample in self._samples)

    def _read_sample(self, example: Example) -> Sample:
        path = self._annotation_directory / f"{example.image_path.stem}.xml"
        try:
            sample = build_sample(read_voc_xml(path), example.image_path, exists=True).sample
        except (UserError, OSError) as error:
            raise UserError(f"The boxes in {path} cannot be read. {error}") from error
        return sample.filter_boxes(sample.match_classes([example.label]))
