import json
import shutil

import pytest

from fsdet.utils.errors import UserError
from fsdet.video.data.class_splits import SPLITS, find_shared_classes, load_builtin_splits
from fsdet.video.data.dataset import ClipDataset, ClipVerifier, list_classes
from fsdet.video.data.layouts import DirectoryIndex, contains_clips
from fsdet.video.data.train_splits import build_train_splits
from fsdet.video.episodes import Protocol, load_or_create_episodes
from video_helpers import ORDERS, write_corner_order_clips


def create_empty_files(root, *relative_paths):
    for name in relative_paths:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def get_names(clips):
    return [clip.name for clip in clips]


def build_semi_supervised_splits(base, novel):
    verifier = ClipVerifier(decode_all_images=True)
    return build_train_splits(
        [ClipDataset(base)], ClipDataset(novel), verifier, needs_unlabelled=True
    )


def list_builtin_classes(dataset_name):
    return [name for split in SPLITS for name in load_builtin_splits()[dataset_name][split]]


def test_builtin_class_splits_match_published_splits(shared):
    published = json.loads((shared / "video" / "class_splits.json").read_text())
    for name in load_builtin_splits().keys() - {"ucf101_reduced"}:
        splits = load_builtin_splits()[name]
        assert all(splits[split] == published[name][split] for split in SPLITS)
    assert load_builtin_splits()["diving48"]["labels"] == published["diving48"]["vocab"]


@pytest.mark.parametrize(
    ("dataset_name", "pattern", "counts", "source"),
    [
        ("hmdb51", "{0}/{0}/A_[walk]&_{0}_u_nm_np1_fr_med_{1}.avi", [31, 10, 10], "A_[walk]&_{}"),
        ("ucf101", "UCF-101/{0}/v_{0}_g08_c0{1}.avi", [70, 10, 21], "v_{}_g08"),
    ],
)
def test_dataset_is_identified_by_class_directories(
    tmp_path, dataset_name, pattern, counts, source
):
    files = [
        pattern.format(name, n) for name in list_builtin_classes(dataset_name) for n in range(2)
    ]
    dataset = ClipDataset(
        create_empty_files(tmp_path, *files, "lists/classInd.txt", "docs/classes.png")
    )
    assert [len(list_classes(dataset.require_clips(split))) for split in SPLITS] == counts
    assert all(clip.source == source.format(clip.label) for clip in dataset.require_clips("all"))


@pytest.mark.parametrize("prefix", ["", "something-something-v2-"])
def test_ssv2_test_clips_come_from_validation_file(tmp_path, prefix):
    create_empty_files(tmp_path, *(f"20bn-something-something-v2/{n}.webm" for n in range(6)))
    templates = ["Closing [something]", "Digging [something] out of [something]", "Other"]
    for name, first_id in (("train", 0), ("validation", 3)):
        entries = [{"id": str(n), "template": text} for n, text in enumerate(templates, first_id)]
        (tmp_path / f"{prefix}{name}.json").write_text(json.dumps(entries), "utf-8-sig")
    dataset = ClipDataset(tmp_path)
    assert get_names(dataset.require_clips("train")) == ["Closing something/0.webm"]
    assert get_names(dataset.require_clips("test")) == ["Digging something out of something/4.webm"]


def test_diving48_pools_label_files_and_logs_missing_clips(tmp_path, capsys):
    create_empty_files(tmp_path, "rgb/-a_b_00001.mp4", "rgb/c_00002.mp4")
    for split, clip_names in (("train", ["-a_b_00001", "gone_00001"]), ("test", ["c_00002"])):
        entries = [{"vid_name": name, "label": 1} for name in clip_names]
        (tmp_path / f"Diving48_V2_{split}.json").write_text(json.dumps(entries))
    actual = [clip[1:] for clip in ClipDataset(tmp_path).require_clips("test")]
    assert actual == [("Back_15som_15Twis_FREE", "-a_b"), ("Back_15som_15Twis_FREE", "c")]
    assert "gone_00001" in capsys.readouterr().err
    (tmp_path / "Diving48_V2_test.json").write_text('[{"vid_name": "c_00002", "label": -1}]')
    with pytest.raises(UserError, match="V2_test"):
        ClipDataset(tmp_path)


def test_rocog_uses_real_aerial_clips(tmp_path):
    subsets = ["syn/air", "real/ground", "real/air"]
    create_empty_files(
        tmp_path,
        *(f"{subset}/{name}/S4_label3.mp4" for subset in subsets for name in ("Rally", "Halt")),
    )
    label_directory = tmp_path / "annotations"
    label_directory.mkdir()
    (label_directory / "real_air_train.txt").write_text("real/air/Rally/S4_label3.mp4 2\r\n\r\n")
    (label_directory / "real_air_test.txt").write_text("real/air/Halt/S4_label3.mp4 4")
    actual = [
        (clip.path.parent, clip.label) for clip in ClipDataset(tmp_path).require_clips("test")
    ]
    assert actual == [(tmp_path / "real/air" / name, name) for name in ("Rally", "Halt")]
    (label_directory / "real_air_test.txt").write_text("")
    with pytest.raises(UserError, match="lists no clip"):
        ClipDataset(tmp_path)


def test_unrelated_files_are_ignored(tmp_path):
    unrelated_files = [
        "cover.png",
        "a/._1.mp4",
        "a/1.jpg",
        "a/1/0.jpg",
        "__MACOSX/a/1.mp4",
        "a/notes.txt",
    ]
    create_empty_files(
        tmp_path / "custom", "a/1.MP4", "a/2/0.png", "cafe\u0301/1.mov", *unrelated_files
    )
    dataset = ClipDataset(tmp_path)
    assert (
        get_names(dataset.require_clips("test"))
        == get_names(dataset.require_clips("train"))
        == ["a/1.MP4", "a/2", "café/1.mov"]
    )
    assert not dataset.find_clips("val")


@pytest.mark.parametrize(
    "files",
    [
        ["1.mp4"],
        ["a/1.mp4", "2.mp4"],
        ["air/a/1.mp4", "ground/a/1.mp4"],
        ["train/a/1.mp4", "b/1.mp4"],
        ["a/1.jpg", "b/1.jpg"],
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, files):
    with pytest.raises(UserError, match="two or more classes"):
        ClipDataset(create_empty_files(tmp_path, *files))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["a/1", "a/2", "b/1", "b/2"], True),
        (["VOC2007/JPEGImages", "VOC2012/JPEGImages"], False),
        (["train/cat", "train/dog", "valid/cat", "valid/dog"], False),
        (["images/train", "images/val", "masks/train", "masks/val"], False),
        (["."], False),
    ],
)
def test_image_directories_are_distinguished_from_clips(tmp_path, directories, expected):
    create_empty_files(tmp_path, *(f"{directory}/0.jpg" for directory in directories))
    assert contains_clips(DirectoryIndex(tmp_path)) == expected


def test_custom_class_splits_match_normalized_directory_names(tmp_path):
    create_empty_files(tmp_path / "set", "pick_up/1.mp4", "No/1.mp4", "other/1.mp4")
    file = tmp_path / "splits.yaml"
    file.write_text("train: [Pick up]\ntest: [no]")
    dataset = ClipDataset(tmp_path / "set", str(file))
    assert [list_classes(dataset.find_clips(split)) for split in SPLITS] == [
        ["pick_up"],
        [],
        ["No"],
    ]
    for text, message in (("train: [a]\ntest: [A]", "in train and in test"), ("train: a", "lists")):
        file.write_text(text)
        with pytest.raises(UserError, match=message):
            ClipDataset(tmp_path / "set", str(file))


def test_shared_classes_of_hmdb51_and_ucf101():
    hmdb, ucf = load_builtin_splits()["hmdb51"], load_builtin_splits()["ucf101"]
    from_ucf = find_shared_classes([*ucf["train"], *ucf["val"]], hmdb["test"])
    assert from_ucf == ["Fencing", "PushUps", "SoccerPenalty"]
    from_hmdb = find_shared_classes([*hmdb["train"], *hmdb["val"]], ucf["test"])
    assert from_hmdb == ["climb", "dive", "golf", "punch"]


def test_novel_test_data_is_excluded_from_training_and_validation(clip_root, tmp_path):
    novel = write_corner_order_clips(tmp_path / "novel", [ORDERS[0], ORDERS[1], ORDERS[2]])
    shutil.copytree(clip_root / "base/train/acdb/0", novel / "acbd/copy")
    splits = build_semi_supervised_splits(clip_root / "base", novel)
    assert splits.removed_classes == ["abcd", "abdc"]
    used_names = [
        clip.name for subset in splits.training + splits.validation for clip in subset.clips
    ]
    assert len(used_names) == 9 * 6 - 1 and "acdb/0" not in used_names
    assert (
        list_classes(splits.unlabelled.clips) == [""] and len(splits.unlabelled_test_digests) == 19
    )


def test_unlabelled_clips_exclude_test_clips_if_novel_set_has_splits(clip_root, tmp_path):
    write_corner_order_clips(tmp_path / "train", ORDERS[2:3], 2)
    write_corner_order_clips(tmp_path / "test", ORDERS[5:6])
    splits = build_semi_supervised_splits(clip_root / "base", tmp_path)
    assert len(splits.unlabelled.clips) == 2 and not splits.unlabelled_test_digests


def test_support_and_query_share_no_duplicate_or_source_video(tmp_path):
    write_corner_order_clips(tmp_path, ORDERS[:2], 4)
    shutil.copytree(tmp_path / "abcd/0", tmp_path / "abcd/0 copy")
    clips = ClipDataset(tmp_path).require_clips("test")
    clips = [
        clip._replace(source="one") if clip.name in ("abdc/0", "abdc/1") else clip for clip in clips
    ]
    verified = ClipVerifier(decode_all_images=False).verify(clips)

    def collect_pairs(sources_apart):
        episodes = Protocol(2, 1, 1, 300, sources_apart=sources_apart).build_sampler(verified)
        return {
            frozenset([clips[support].name, clips[query].name])
            for episode in episodes
            for support, query in zip(episode.support, episode.query, strict=True)
        }

    assert collect_pairs(sources_apart=False) - collect_pairs(sources_apart=True) == {
        frozenset(["abdc/0", "abdc/1"])
    }
    assert frozenset(["abcd/0", "abcd/0 copy"]) not in collect_pairs(sources_apart=False)


def test_episode_file_is_loaded_and_validated(clip_root, tmp_path):
    verifier = ClipVerifier(decode_all_images=False)
    path = tmp_path / "episodes.json"
    protocol = Protocol(3, 2, 2, 20)
    clips = verifier.verify(ClipDataset(clip_root / "novel").require_clips("test"))
    episodes = load_or_create_episodes(path, clips, protocol)
    assert episodes == list(protocol.build_sampler(clips))
    document = json.loads(path.read_text())
    document["episodes"].reverse()
    path.write_text(json.dumps(document))
    assert load_or_create_episodes(path, clips, protocol) == episodes[::-1]
    with pytest.raises(UserError, match="shots=2"):
        load_or_create_episodes(path, clips, Protocol(3, 1, 2, 20))
    with pytest.raises(UserError, match="other clips"):
        load_or_create_episodes(path, verifier.verify(clips.clips[1:]), protocol)
    document["episodes"][0][-1] = document["episodes"][0][5]  # reuse a support clip as a query
    path.write_text(json.dumps(document))
    with pytest.raises(UserError, match="not a valid episode"):
        load_or_create_episodes(path, clips, protocol)
