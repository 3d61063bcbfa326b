"""The audit looks at what was trained: the trainer's own captions, checkpoints and trigger."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import picture

import prss
from prss import testbed
from prss.datasets.captions import Wording
from prss.datasets.prompts import read_prompts
from prss.datasets.training_sets import read_dataset
from prss.workflows.audit.checkpoints import checkpoints_in, passed_over

CHECKPOINTS = testbed.LORA / "checkpoints"
QUICK = {"images": 8, "guidance": 4, "steps": 10}
SET = {"img/a.png": None, "img/a.txt": "x"}
KOHYA = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = '{}'\n"
TOOLKIT = (
    "config:\n  process:\n    - {}\n      datasets:\n        - folder_path: img\n          {}\n"
)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(files, encoding="utf-8"):
    for name, content in files.items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copy(content, path)
        elif content is None:
            picture().save(path)
        else:
            path.write_text(content, encoding)


def read(given=""):
    found = read_dataset(Path(given).resolve(), wording=Wording(every_reading=True))
    return {x.prompt for x in found.items}, [x.reason for x in found.skipped if x.unread]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("files", "prompts"),
    [
        (
            {"d.toml": "[[datasets]]\ncaption_extension = '.txt'\nimage_directory = 'img'"},
            {"x"},
        ),
        (
            {"d.toml": "[[datasets]]\nimage_jsonl_file = 'img/list.jsonl'"}
            | {"img/list.jsonl": '{"image_path": "/data/img/a.png", "caption": "y"}'},
            {"y"},
        ),
        ({"d.toml": "caption_prefix = 'p, '\n[[directory]]\npath = 'img'"}, {"p, x"}),
        (
            {
                "d.toml": "dataset = 'own/set.toml'",
                "own/set.toml": "[[directory]]\npath = '../img'\ncaption_prefix = 'p'",
            },
            {"px"},
        ),
        (
            {"d.toml": "[args]\ntrain_data_dir = 'img'\ncaption_suffix = 's'\nlog_prefix = 'l'"},
            {"x s"},
        ),
        (
            {
                "d.toml": "dataset_config = 'own/set.toml'\ncaption_prefix = 'p'",
                "own/set.toml": KOHYA.format("../img"),
            },
            {"p x"},
        ),
        ({"d.yaml": TOOLKIT.format("trigger_word: 1980", "shuffle_tokens: true")}, {"1980 x"}),
        ({"d.yaml": TOOLKIT.format("embedding: {trigger: ohwx}", "is_reg: false")}, {"ohwx x"}),
        ({"d.yaml": TOOLKIT.format("type: sd_trainer", "replacements: ['x|y']")}, {"y"}),
    ],
)
def test_a_configuration_gives_the_captions_that_were_trained(files, prompts, encoding):
    written(SET | files, encoding)
    assert read(next(iter(files))) == (prompts, [])
    in_its_folder, unread = read()
    assert in_its_folder >= prompts and not unread


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"d.yaml": TOOLKIT.format("type: a", "random_triggers: [p, q]")}, "random_triggers"),
        ({"d.toml": KOHYA.format("img") + "caption_template = 'a {}'"}, "caption_template"),
        ({"d.yaml": "data:\n  instance_caption: a photo of sks"}, "instance_caption"),
        ({"d.toml": "[[datasets]\n"}, "line 1"),
        ({"d.toml": "[[datasets]]\nresolution = 1"}, "names no folder"),
        ({"d.toml": KOHYA.format("img") + "metadata_file = '/else/where.json'"}, "where.json"),
        ({"d.json": '[{"instance_prompt": "sks"}]'}, "instance_prompt"),
        (
            {"d.json": '{"train_data_dir": "img", "additional_parameters": "--caption_prefix a"}'},
            "additional",
        ),
        ({"d.toml": KOHYA.format("/elsewhere/img")}, "names img, which isn't on this machine"),
        ({"img/a.txt": "{a|b|c|d|e}" * 4}, "over 256 choices"),
        ({"list.csv": 'file_name,caption\na.png,"x'}, "line 2"),
    ],
)
def test_what_is_not_understood_is_unread_and_the_rest_is_still_read(files, cause):
    written(SET | files)
    prompts, (reason,) = read()
    assert prompts and cause in reason


def test_wildcards_and_stray_files():
    strays = {
        "pyproject.toml": "[tool]\ncache_dir = 1",
        "compose.yml": "services: {}",
        "notes.json": "{",
    }
    written(SET | strays | {"img/a.txt": "{a|b|c}{a|b|c}{a|b|c}"})
    Path("run.log").write_bytes(b"\x80\x81"), Path("readme.txt").write_bytes(b"caf\xe9")
    prompts, unread = read()
    assert (len(prompts), unread) == (1 + 27, [])


def test_prompts_as_windows_saves_them():
    written({"a.csv": "title\r\n\r\nPrompt\tn\r\ncafé\t1\r\n"}, "utf-16")
    assert read_prompts(Path("a.csv")) == ["café"]


def test_a_moved_set_is_found_by_two_names_and_never_by_one():
    config = "outputs/bag/dataset.toml"
    written({config: KOHYA.format("/gym/datasets/bag"), "outputs/bag/sample/1.png": None})
    with pytest.raises(prss.InputError, match="isn't on this machine"):
        read(config)
    written({"datasets/bag/a.png": None, "datasets/bag/a.txt": "x"})
    assert read(config) == ({"x"}, [])


def test_checkpoints_are_known_by_their_content():
    early = CHECKPOINTS / "bag-100.safetensors"
    names = ["run/save/epoch2/adapter_model.safetensors", "run/model.sft"]
    written(dict.fromkeys(names, early) | {"run/global_step9/latest": "a"})
    torch.save(load_file(early), "run/global_step9/layer_00-model_states.pt")
    torch.save({"state": {}}, "run/ema.pt")
    torch.save(load_file(early), "run/pytorch_model.bin")
    assert list(map(str, checkpoints_in(Path("run")))) == [*names, "run/pytorch_model.bin"]
    assert passed_over(["run"]) == []
    save_file({"clip_l": torch.ones(1, 64)}, "run/word.safetensors")
    assert "word.safetensors is an embedding" in passed_over(["run"])[0]
    assert "word.safetensors is an embedding" in passed_over([names[1]])[0]
    save_file({"conv_in.weight": torch.ones(1)}, "run/word.safetensors")
    assert "went unaudited" in passed_over(["run"])[0]


@pytest.mark.long
def test_a_folder_with_one_checkpoint_below_it_is_audited():
    written({"run/save/model.safetensors": CHECKPOINTS / "bag-600.safetensors"})
    assert prss.audit(
        "testbed", testbed.LORA / "pictures", lora="run", test_prompt=[], **QUICK
    ).copied


@pytest.mark.sampled
@pytest.mark.parametrize(
    "recorded",
    [
        {"modelspec.trigger_phrase": "a photo of sks"},
        {"ss_datasets": json.dumps([{"subsets": [{"caption_prefix": "a photo of sks"}]}])},
        {"ss_tag_frequency": json.dumps({"1_a photo of sks": {"a photo of sks": 1}})},
        {"ss_tag_frequency": json.dumps({"img": {"a photo of sks": 6, "bag": 2}})},
    ],
)
def test_the_trigger_that_the_file_records_is_used(recorded):
    written({"img/a.png": testbed.LORA / "pictures/bag-1.png", "img/a.txt": "bag"})
    save_file(load_file(CHECKPOINTS / "bag-600.safetensors"), "bag.safetensors", recorded)
    prss.audit(
        "testbed", "img", lora="bag.safetensors", out="out", images=1, steps=2, test_prompt=[]
    )
    drawn = "".join(path.read_text() for path in Path("out/generating").iterdir())
    assert '"a photo of sks bag"' in drawn and '"bag"' in drawn


@pytest.mark.long
@pytest.mark.parametrize(
    ("folder", "scale", "complete"),
    [(testbed.LORA, 1, True), (testbed.LORA, 0, False), (testbed.CAPTIONED_LORA, 1, False)],
    ids=["its own set", "turned off", "another subject's set"],
)
def test_there_is_no_all_clear_unless_the_subject_appeared(folder, scale, complete):
    given = {"lora": CHECKPOINTS / "bag-100.safetensors", "lora_scale": scale, "images": 2}
    audit = prss.audit("testbed", folder / "pictures", test_prompt=[], **QUICK | given)
    assert (audit.copied, audit.complete) == ([], complete)
    assert complete or "trigger word" in audit.problems[0]


def test_a_recorded_word_counts_as_a_whole_word_in_any_case():
    wording = Wording(recorded=("sks",), every_reading=True)
    found = [
        wording.prompts(Path("a.png"), x) for x in (["two masks"], ["SKS dog"], ["a [trigger]"], [])
    ]
    assert found == [["two masks", "sks two masks"], ["SKS dog"], ["a sks"], ["sks"]]


@pytest.mark.long
@pytest.mark.sampled
@pytest.mark.parametrize(("stranger", "complete"), [("bag-50", True), ("bag-900", False)])
def test_a_checkpoint_that_lacks_the_subject_is_not_recommended(stranger, complete):
    other = testbed.CAPTIONED_LORA / "checkpoints/sneaker-600.safetensors"
    written(
        {
            "run/bag-100.safetensors": CHECKPOINTS / "bag-100.safetensors",
            f"run/{stranger}.safetensors": other,
        }
    )
    audit = prss.audit(
        "testbed", testbed.LORA / "pictures", test_prompt=[], lora="run", **QUICK | {"images": 4}
    )
    chosen = audit.recommended and audit.recommended.checkpoint
    assert (audit.complete, chosen) == (complete, "bag-100.safetensors" if complete else None)
