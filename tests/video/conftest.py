import pytest

from video_helpers import ORDERS, write_corner_order_clips


@pytest.fixture(scope="session")
def clip_root(tmp_path_factory):
    """A directory with the data sets `base` (train and val) and `novel`, with disjoint classes."""
    root = tmp_path_factory.mktemp("clips") / "片 [a=1]"
    write_corner_order_clips(root / "base" / "train", ORDERS[::3])
    write_corner_order_clips(root / "base" / "val", ORDERS[1::9])
    write_corner_order_clips(root / "novel", ORDERS[2:18:3])
    return root
