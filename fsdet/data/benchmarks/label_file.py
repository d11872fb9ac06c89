"""One COCO JSON file of a benchmark, which is read without the label files beside it."""

from dataclasses import dataclass
from pathlib import Path

from fsdet.data.formats.dataset import Dataset, read_label_file
from fsdet.data.formats.json_files import explain_malformed
from fsdet.data.names import normalize_class_name
from fsdet.utils.io import read_json


@dataclass(frozen=True)
class LabelFile:
    """The labels at `path`, of images that lie in `image_directories`."""

    path: Path
    image_directories: tuple[Path, ...]

    def read(self, label_orientation: str) -> Dataset:
        """Return the samples that the file lists, with the problems of their labels."""
        return read_label_file(self.path, self.image_directories, label_orientation)

    def read_class_names(self) -> list[str]:
        """Return the declared categories, without the empty parent that Roboflow adds."""
        document = read_json(self.path)
        with explain_malformed(self.path):
            categories = document["categories"]
            parents = {category.get("supercategory") for category in categories}
            used_ids = {str(annotation["category_id"]) for annotation in document["annotations"]}
            names = {
                normalize_class_name(str(category["name"]))
                for category in categories
                if str(category["id"]) in used_ids
                or category["name"] not in parents
                or category["name"] == category.get("supercategory")
            }
        return sorted(names)
