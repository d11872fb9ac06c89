import pytest

from fsdet.config.loader import load_config
from fsdet.config.solver import Schedule
from fsdet.data.folds import Fold
from fsdet.experiments.reporting import describe_planned_run
from fsdet.experiments.results import describe_protocol
from fsdet.experiments.splits import Splits
from fsdet.utils.errors import UserError


@pytest.mark.parametrize("fold", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("shots", "steps"), [(1, 1000), (2, 1500), (3, 2000), (5, 2500), (10, 4000)]
)
def test_each_bundled_split(fold, shots, steps):
    config = load_config(f"split{fold}_{shots}shot")
    assert (config.fold, config.shots, config.model.depth) == (fold, shots, 101)
    assert config.finetune.get_schedule(shots).steps == steps
    assert config.finetune.learning_rate == config.base.learning_rate / 10
    assert (config.checkpoint_every, config.batch_size, config.validation_size) == (500, 16, 500)


def test_file_values_overrule_changed_groups():
    config = load_config("cpu", ["recipe=tfa", "model=r18_c4", "validation=none"])
    assert (config.recipe, config.model.depth, config.model.test_size) == ("tfa", 18, 352)
    assert config.finetune.get_schedule(5) == Schedule(20000, 10, [18000])
    assert (config.batch_size, config.validation_size) == (4, 0)


def test_values_as_users_type_them():
    path = "/data/照片 [a=1], ${x} #2"
    overrides = [
        f"data.root={path}",
        "model.pretrained=null",
        "data.years=[2007]",
        "finetune.cache=false",
    ]
    config = load_config("cpu", [*overrides, "novel_classes=café,no", "base.learning_rate=1e-3"])
    assert (config.data.root, config.data.years, config.model.pretrained) == (path, [2007], None)
    assert (config.novel_classes, config.base.learning_rate) == (["café", "no"], 0.001)
    assert config.finetune.cache is False


@pytest.mark.parametrize(
    "text",
    [
        "defaults:\n  - model: r50_c4\n  - recipe: tfa\n  - _self_\nshots: 3\n",
        "defaults:\n  - split1_3shot\n  - override model: r50_c4\n  - override recipe: tfa\n",
        "\ufeffmodel: r50_c4\r\nrecipe: tfa\r\nshots: 3\r\n",
    ],
)
@pytest.mark.parametrize("name", ["mine.yaml", "my run (v1.2).yml"])
def test_user_file_finds_the_bundled_groups(tmp_path, text, name):
    (tmp_path / name).write_text(text, encoding="utf-8")
    config = load_config(tmp_path / name)
    assert (config.model.depth, config.base.classifier, config.shots) == (50, "linear", 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("finetune.step=3", "Did you mean finetune.steps"),
        ("bach_size=3", "Did you mean batch_size"),
        ("recipe=tfaa", "tfa"),
        ("shots=many", "shots"),
        ("shots=0", "above 0"),
        ("shots=null", "shots"),
        ("folds=other", "standard, tvmonitor, alphabetical"),
        ("validation=some", "or none"),
        ("model.train_sizes=[]", "empty"),
        ("fold", "key=value"),
        ("model.pyramid=true", "model.engine=detectron2"),
        ("finetune.frozen_through=res3", "forget the base classes"),
        ("finetune.dropout=1", "below 1"),
    ],
)
def test_a_mistake_names_its_remedy(override, message):
    with pytest.raises(UserError, match=message):
        load_config("split1_5shot", [override])


def test_a_misspelt_key_in_a_file_is_an_error(tmp_path):
    (tmp_path / "mine.yaml").write_text("base:\n  stepz: 3\n")
    with pytest.raises(UserError, match=r"mine\.yaml has no setting base\.stepz.*base\.steps"):
        load_config(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("overrides", "learning_rate", "drop", "warmup"),
    [
        (["fold=1"], 0.001, 18000, 10),
        (["fold=2"], 0.005, 17500, 0),
        (["fold=2", "finetune.learning_rate=0.001"], 0.001, 17500, 0),
        (["fold=2", "folds=alphabetical"], 0.001, 18000, 10),
    ],
)
def test_tfa_has_its_published_schedule_on_each_fold(overrides, learning_rate, drop, warmup):
    config = load_config("split1_5shot", ["recipe=tfa", *overrides])
    schedule = config.finetune.get_schedule(5)
    assert (config.recipe, config.finetune.learning_rate) == ("tfa", learning_rate)
    assert (schedule.steps, schedule.drops, schedule.warmup) == (20000, [drop], warmup)


def test_folds_of_one_recipe_share_a_table_row():
    def get_row_settings(*overrides):
        config = load_config("split1_5shot", ["recipe=tfa", *overrides])
        splits = Splits([], Fold(("a",), ("b",)), [], [], [], [], {})
        return describe_planned_run(describe_protocol(config, splits), None)["settings"]

    assert get_row_settings("fold=1") == get_row_settings("fold=2")
    assert get_row_settings("fold=2") != get_row_settings("fold=2", "finetune.learning_rate=0.001")
