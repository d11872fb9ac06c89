import pytest
import torch

from fsdet.engine.checkpoint import Checkpointer
from fsdet.utils.errors import UserError
from fsdet.utils.io import write_atomically


def test_prune_keeps_best_and_latest_checkpoints(tmp_path):
    checkpointer = Checkpointer(tmp_path, "head", {})
    for step in range(1, 7):
        checkpointer.save(step, {}, weights={"w": torch.zeros(1)})
    assert checkpointer.select_step() == 6
    checkpointer.save_scores({1: 10, 2: 30, 3: 30, 4: 20, 5: 25, 6: 29})
    checkpointer.prune()
    assert (checkpointer.select_step(), checkpointer.list_steps()) == (3, [3, 5, 6])


def test_resume_rejects_checkpoint_of_another_base_model(tmp_path):
    Checkpointer(tmp_path, "head", {"base_sha256": "old"}).save(
        1, {}, weights={"w": torch.zeros(1)}
    )
    with pytest.raises(UserError, match="another base_sha256"):
        Checkpointer(tmp_path, "head", {"base_sha256": "new"}).find_resume_step()


def test_failed_atomic_write_keeps_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(tmp_path / "file") as temporary:
        temporary.write_text("half")
        raise OSError("the disk is full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
