import csv
import shutil
from types import SimpleNamespace

import pytest
import yaml

from fsdet import video
from fsdet.cli.main import main
from fsdet.utils.errors import UserError
from fsdet.video.data.dataset import VerifiedClips
from fsdet.video.data.train_splits import TrainSplits
from fsdet.video.methods import METHODS
from fsdet.video.methods.protonet import ProtoNet
from fsdet.video.models import build_settings
from fsdet.video.study.config import load_study_config
from fsdet.video.training import TrainingJob
from video_helpers import ORDERS, TINY, write_corner_order_clips

METHOD_NAMES = ["protonet", "cdfsl_v", "dinov2_prototypes"]


@pytest.fixture(scope="module")
def study(clip_root, tmp_path_factory):
    """The command and the output directory of a finished study."""
    directory = tmp_path_factory.mktemp("study")
    other = write_corner_order_clips(directory / "other", [ORDERS[n] for n in (2, 4, 7, 13)], 3)
    config = {
        "sets": {"A": {"folder": "base"}, "B": {"folder": str(other)}, "N": {"folder": "novel"}},
        "bases": ["A", "B", "B+A", "untrained"],
        "novels": ["N"],
        "methods": METHOD_NAMES,
        "settings": TINY,
        "distance": {"pretrained": None, "depth": 18, "width": 8, "size": 32},
        "ways": 3,
        "shots": [1, 2],
        "episodes": 20,
        "precision": "fp32",
        "device": "cpu",
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(config))
    argv = ["video", "study", "--config-file", str(directory / "study.yaml"), f"root={clip_root}"]
    assert main([*argv, f"output_dir={directory / 'out'}"]) == 0
    return SimpleNamespace(argv=argv, output_directory=directory / "out")


def read_csv_rows(directory):
    return list(csv.DictReader((directory / "table.csv").read_text().splitlines()))


def test_study_run_matches_train_and_evaluate(study, clip_root, tmp_path):
    rows = read_csv_rows(study.output_directory)
    runtime_options = {"precision": "fp32", "device": "cpu"}
    assert len(rows) == 4 * 3 * 2 and all(row["accuracy"] for row in rows)
    model = video.train(
        clip_root / "base", "protonet", tmp_path, settings=TINY["protonet"], **runtime_options
    )
    (episode_file,) = (study.output_directory / "episodes").glob("N_1shot*")
    scores = video.evaluate(
        clip_root / "novel",
        model=model,
        ways=3,
        shots=1,
        episodes=20,
        episode_file=episode_file,
        **runtime_options,
    )
    assert float(rows[0]["accuracy"]) == scores["accuracy"]
    assert {row["base"] for row in rows if row["distance"]} == {"A", "B", "B+A"}


def test_report_has_tables_and_charts_and_is_reproducible(fsdet, study, tmp_path):
    html = (study.output_directory / "report.html").read_text("utf-8")
    tables = (study.output_directory / "table.md").read_text("utf-8")
    assert html.count("<figure>") == 2 + 1 + 3 + 3
    assert "| B | N | acbd |" in tables and "Domain distance" in tables and "†" in tables
    copy = shutil.copytree(
        study.output_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("models", "*.html")
    )
    fsdet("report", copy)
    assert (copy / "report.html").read_text("utf-8") == html


def test_rerun_runs_only_missing_jobs_and_isolates_failures(fsdet, study, tmp_path, monkeypatch):
    copy = shutil.copytree(study.output_directory, tmp_path / "copy")
    argv = [*study.argv, f"output_dir={copy}"]
    assert "0 jobs left" in fsdet(*argv).err
    for pattern in ("scores/protonet_A-*/N_1shot*", "scores/cdfsl_v_A-*/N_2shot*"):
        next(copy.glob(pattern)).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(ProtoNet, "forward", lambda *_: 1 / 0)
        assert "protonet_A" in fsdet(*argv, code=1).err
    assert [row["method"] for row in read_csv_rows(copy) if not row["accuracy"]] == ["protonet"]
    assert "1 jobs left" in fsdet(*argv).err
    assert read_csv_rows(copy) == read_csv_rows(study.output_directory)


@pytest.mark.parametrize(
    ("name", "expected"),  # computed by the code of 0.1.0
    [
        ("cdfsl_v", "111fca3c1a"),
        ("dinov2_prototypes", "bb44cd23f8"),
        ("molo", "47078d179d"),
        ("protonet", "c2ea820740"),
        ("strm", "b5821524ac"),
        ("trajectory", "352ec4eb32"),
        ("transfer", "27c9ffc071"),
    ],
)
def test_model_keeps_its_first_digest(name, expected):
    overrides = {"validation_episodes": 3, "hold_out": False, **METHODS[name].first_values}
    settings = build_settings(METHODS[name], TINY[name] | overrides)
    splits = TrainSplits([], [], [], VerifiedClips([], []), [], [])
    assert TrainingJob(METHODS[name], settings, splits, "fp32").compute_digest()[:10] == expected


def test_jobs_run_in_separate_processes(fsdet, study, tmp_path):
    overrides = [f"output_dir={tmp_path}", "bases=A", "methods=protonet", "shots=1"]
    fsdet(*study.argv, *overrides, "--num-gpus", 2)
    assert len(list((tmp_path / "logs").iterdir())) == 2
    (row,) = read_csv_rows(tmp_path)
    assert float(row["distance"]) == pytest.approx(
        float(read_csv_rows(study.output_directory)[0]["distance"]), 1e-4
    )
    assert row["accuracy"]


def test_bundled_configs_have_published_values():
    config = load_study_config("study", ["settings.molo.period=7"])
    assert (len(config.bases) - 1) * len(config.novels) == 25
    strm = config.resolve_settings(METHODS["strm"], "Diving48+UCF101")
    molo = config.resolve_settings(METHODS["molo"], "Diving48+UCF101")
    assert (strm.learning_rate, strm.episodes, molo.episodes, molo.period) == (1e-4, 94000, 6000, 7)
    reduced = load_study_config("reduced", [])
    sizes = {reduced.resolve_settings(method, "SSv2").size for method in METHODS.values()}
    assert sizes == {64, 112}
    assert reduced.resolve_settings(METHODS["strm"], "random_weights").pretrained is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("novel=SSv2", "mean novels"),
        ("bases=HMDB+UCF101", "mean HMDB51"),
        ("methods=protonets", "mean protonet"),
        ("settings.all.sise=3", "mean size"),
        ("shots=1,1", "no duplicates"),
        ("ways=five", "Correct ways"),
    ],
)
def test_invalid_override_is_reported(override, message):
    with pytest.raises(UserError, match=message):
        load_study_config("study", [override])
