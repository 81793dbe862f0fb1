"""The layouts in which datasets are distributed give the right labels, or a FeintError."""

import io
import json
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from openpyxl import Workbook
from PIL import Image
from torch import nn

import feint
from feint import FeintError, Goal, attacks, load_images
from feint.cli.options import CommonOptions
from feint.io.images.label_table import FileIndex

NAMES = ["ant", "café", "sea lion", "train"]
WORDNET_IDS = ["n00000001", "n00000002", "n00000003", "n00000004"]


def build_model(class_count=4, **keywords):
    torch.manual_seed(0)
    return feint.Model(nn.Sequential(nn.Flatten(), nn.Linear(192, class_count)), **keywords)


MODEL = build_model(class_names=NAMES, wordnet_ids=WORDNET_IDS)


@pytest.fixture
def write_tree(tmp_path, write_image):
    """Return a function that writes images and text files, and returns their directory."""

    def write(images, files=None, encoding="utf-8"):
        for name in images:
            write_image(f"data/{name}")
        for name, text in (files or {}).items():
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "data" / name).write_bytes(text.encode(encoding))
        return tmp_path / "data"

    return write


def load_labels(*arguments, **keywords):
    images = load_images(*arguments, **keywords)
    return dict(zip(images.names, images.labels.tolist(), strict=True))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8", "utf-8-sig"])
@pytest.mark.parametrize("stem", ["é", "größe", "niño", "€5", "œuf", "Ångström"])
def test_short_table_is_decoded(write_tree, encoding, stem):
    files = {"truth.csv": f"file;label\r\n{stem}.png;café\r\n"}
    assert load_labels(write_tree([f"{stem}.png"], files, encoding), MODEL) == {f"{stem}.png": 1}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.txt", "a.png 2\nb c.png 0\n"),
        ("val.txt", "# file and label\na.png   sea lion\n\nb c.png ant"),
        ("val.txt", "file label\na.png 2\nb c.png 0\n"),
        ("labels.txt", "a\t2\nb c\t0\n"),
        ("labels.csv", "a.png,2\nb c.png,0\n"),
        ("labels.csv", "photo,label\na.png,2\nb c.png,0\n"),
        ("annotations/val.txt", "a.png 2\nb c.png 0\n"),
        ("../data.csv", "file,label\na.png,2\nb c.png,0\n"),
        ("boxes.txt", "a.png\tn00000003\t0\t1\t5\t6\nb c.png\tn00000001\t1\t1\t7\t7\n"),
        ("metadata.jsonl", '{"file_name":"a.png","label":2}\n{"label":0,"file_name":"b c.png"}'),
    ],
)
def test_table_layout_is_read(write_tree, name, text):
    directory = write_tree(["a.png", "b c.png"], {name: text, "README.txt": "a.png is red"})
    assert load_labels(directory, MODEL) == {"a.png": 2, "b c.png": 0}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val.txt", "a.png 2 1\nb.png 0 1\n"),
        ("val.txt", "a.png\nb.png\n"),
        ("images.txt", "1 a.png\n2 b.png\n"),
        ("scores.csv", "file,width\na.png,2\nb.png,0\n"),
        ("ground_truth.txt", "2\n0\n"),
        ("labels.txt", "ant\nant\n"),
        ("labels.csv", ""),
        ("labels.csv", "file,label,true_label\na.png,1,2\nb.png,0,0\n"),
        ("labels.csv", "file,label,split\na.png,1,train\nb.png,0,test\n"),
        ("../labels.csv", "file,label\na.png,1\nb.png,0\n"),
        ("metadata.jsonl", '{"file_name":"a.png","text":"red"}'),
        ("metadata.jsonl", "[1]"),
        ("truth.xls", "binary"),
        ("truth.xlsx", "binary"),
        ("imagelabels.mat", "binary"),
    ],
)
def test_ambiguous_file_is_rejected_by_name(write_tree, name, text):
    directory = write_tree(["a.png", "b.png"], {name: text})
    with pytest.raises(FeintError, match=Path(name).name):
        load_images(directory, MODEL)
    assert load_images(directory, MODEL, labels=directory).labels is None


def test_table_beside_class_directories_is_rejected_only_if_it_has_classes(write_tree):
    directory = write_tree(["0/a.png", "1/b.png"], {"sizes.csv": "file,width\na.png,64\nb.png,80"})
    assert "sizes.csv not used" in load_images(directory).description
    write_tree([], {"review.csv": "file,diagnosis\na.png,1\nb.png,1"})
    with pytest.raises(FeintError, match=r"review\.csv.*diagnosis"):
        load_images(directory)
    assert load_images(directory, label_column="Diagnosis").labels.tolist() == [1, 1]


def test_workbook_is_read(write_tree):
    directory, workbook = write_tree(["1.png", "2.png"]), Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in (["Title"], [], ["Image ID", "Label"], [2, 3.0], [1, "café"]):
        sheet.append(row)
    workbook.save(directory / "truth.xlsx")
    assert load_labels(directory, MODEL) == {"2.png": 3, "1.png": 1}
    workbook.copy_worksheet(sheet)
    workbook.save(directory / "truth.xlsx")
    with pytest.raises(FeintError, match="2 sheets"):
        load_images(directory, MODEL)


def test_tiny_imagenet_is_read_by_split(write_tree):
    files = {
        "wnids.txt": "n00000003\nn00000002\n",
        "words.txt": "n00000002\tcafé\nn00000003\tsea lion\n",
        "train/n00000003/n00000003_boxes.txt": "n00000003_0.JPEG\t0\t1\t5\t6\n",
        "val/val_annotations.txt": "val_0.JPEG\tn00000002\t0\t1\t5\t6\n",
    }
    root = write_tree(["train/n00000003/images/n00000003_0.JPEG", "val/images/val_0.JPEG"], files)
    assert load_images(root / "train", MODEL).labels.tolist() == [2]
    assert load_images(root / "val", MODEL).labels.tolist() == [1]
    with pytest.raises(FeintError, match="train, val"):
        load_images(root, MODEL)


def test_kaggle_ilsvrc_tables_are_read(write_tree):
    mapping = [f"{wnid} {name}" for wnid, name in zip(WORDNET_IDS, NAMES, strict=True)]
    files = {
        "LOC_synset_mapping.txt": "\n".join(mapping),
        "LOC_sample_submission.csv": "ImageId,PredictionString\ntest_1,n00000001 1 1 2 2\n",
        "LOC_val_solution.csv": "ImageId,PredictionString\n"
        "val_2,n00000003 1 2 3 4 n00000003 5 6 7 8 \nval_1,n00000001 1 2 3 4 \n",
    }
    root = write_tree([f"ILSVRC/Data/CLS-LOC/val/val_{n}.JPEG" for n in (1, 2)], files)
    directory = root / "ILSVRC/Data/CLS-LOC/val"
    for model in (MODEL, build_model(), build_model(class_names=mapping)):
        assert load_labels(directory, model) == {"val_2.JPEG": 2, "val_1.JPEG": 0}
    assert load_images(directory, build_model(class_names=NAMES[::-1])).labels.tolist() == [1, 3]


def test_class_list_defines_the_indices(write_tree):
    table = "file,label,target\na.png,0,1\nb.png,1,0"
    directory = write_tree(["a.png", "b.png"], {"t.csv": table, "classes.txt": "train\nant\n"})
    images = load_images(directory, MODEL)
    assert (images.labels.tolist(), images.targets.tolist()) == ([3, 0], [0, 3])


def test_homonym_in_a_full_class_list_keeps_its_index(write_tree):
    directory = write_tree(["0/a.png", "1/a.png"], {"classes.txt": "Cardigan\ncardigan\n"})
    model = build_model(2, class_names=["Cardigan, Welsh corgi", "cardigan"])
    assert load_images(directory, model).labels.tolist() == [0, 1]


def test_class_list_that_contradicts_sorted_order_is_rejected(write_tree):
    directory = write_tree(["cat/a.png", "dog/a.png"], {"classes.txt": "dog\ncat\n"})
    with pytest.raises(FeintError, match=r"classes\.txt"):
        load_images(directory, build_model(2))


def test_label_options_reach_the_loader(write_tree, tmp_path):
    table = "file,label,grade,targeted_label\na.png,0,4,1\nb.png,0,1,2\n"
    directory = write_tree(["a.png", "b.png"], {"labels.csv": table})
    flags = CommonOptions("", str(directory), label_column="grade", one_based=True)
    images = flags._load_images(build_model(class_names=["3", "2", "1", "0"]), Goal(), None)
    assert (images.labels.tolist(), images.targets.tolist()) == ([3, 0], [0, 1])
    with pytest.raises(FeintError, match="indices from 1, but there is '0'"):
        load_images(directory, one_based=True)
    with pytest.raises(FeintError, match="species"):
        load_images(directory, label_column="species")

    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 4))"
    )
    (tmp_path / "study.toml").write_text(
        'data = "data"\nlabel_column = "grade"\none_based = true\nmodels = ["net.py:build"]\n'
        '[[attacks]]\nattack = "FGSM"\neps = 0.1'
    )
    (run,) = feint.study(tmp_path / "study.toml", tmp_path / "study").runs.values()
    assert [sample["label"] for sample in run.samples] == ["3", "0"]


def test_headerless_column_is_chosen_by_number(write_tree):
    directory = write_tree(["a.png", "b.png"], {"list.txt": "# id class species\na 3 1\nb 1 2\n"})
    assert load_labels(directory, label_column="2", one_based=True) == {"a.png": 2, "b.png": 0}


@pytest.mark.parametrize(
    "directories",
    [
        ["train/0", "val/0"],
        ["Training", "Testing"],
        ["seg_train/0", "seg_test/0"],
        ["train2017", "val2017"],
        ["train/ant"],
        ["cat", "test"],
        ["0/train", "0/test", "1/train"],
        ["fold1/cat", "fold1/dog", "fold2/cat", "fold2/dog"],
    ],
)
@pytest.mark.parametrize("model", [MODEL, build_model(2)], ids=["named", "unnamed"])
def test_split_directories_are_rejected(write_tree, directories, model):
    with pytest.raises(FeintError, match="splits rather than classes"):
        load_images(write_tree([f"{name}/a.png" for name in directories]), model)


def test_class_may_be_named_like_a_split(write_tree):
    assert load_images(write_tree(["train/a.png"]), MODEL).labels.tolist() == [3]
    directory = write_tree(["bus/a.png", "bullet_train/a.png"])
    assert load_images(directory, build_model(3)).labels.tolist() == [0, 1, 2]
    write_tree(["test_tube/a.png"])
    assert load_images(directory, build_model(4)).labels.tolist() == [0, 1, 2, 3]


def test_unsupported_image_types_are_counted_and_named(write_tree):
    directory = write_tree(["0/a.png"], {"0/a.cr2": "", "1/scan.dcm": "", "logo.svg": ""})
    Image.new("RGB", (8, 8)).save(directory / "0/b.dng", "TIFF")
    images = load_images(directory)
    assert images.names == ["0/a.png", "0/b.dng", "1/scan.dcm"]
    assert list(images.read(range(3))[1]) == [1, 2]
    assert "2 file(s) of an unsupported type skipped (0/a.cr2, logo.svg)" in images.description
    with pytest.raises(FeintError, match=r"1 unsupported file.*scan\.dcm"):
        load_images(directory / "1")


@pytest.mark.parametrize("output", ["run", "runs/first", "cat/run"])
def test_run_directory_inside_the_data_is_skipped(write_tree, output):
    directory, model = write_tree(["cat/a.png", "dog/b.png"]), build_model(2)
    expected = load_images(directory, model)

    def assert_unchanged():
        actual = load_images(directory, model)
        assert actual.fingerprint() == expected.fingerprint()
        assert actual.description == expected.description

    (directory / output).mkdir(parents=True)
    assert_unchanged()
    for _ in range(2):
        feint.run_attack(attacks.FGSM(0.1), model, directory, out=directory / output)
        assert_unchanged()
    (directory / output / "summary.json").unlink()
    (directory / output / "unfinished.json").write_text(json.dumps({"format_version": 1}))
    assert_unchanged()


def test_study_directory_inside_the_data_resumes(write_tree):
    directory = write_tree(["a.png", "b.png"], {"val.txt": "a.png 1\nb.png 0"})
    plan = feint.Study(models={"A": MODEL}, attacks={"F": attacks.FGSM(0.1)}, data=directory)
    for _ in range(2):
        (run,) = feint.study(plan, directory / "study").runs.values()
        assert len(run.samples) == 2


def test_matching_files_of_the_same_name_is_linear():
    names = [f"all/{number}/image.png" for number in range(20_000)]
    start = time.process_time()
    cells = [f"{number}\\Image" for number in range(20_000)]
    assert FileIndex(names).match_files(cells, Path("labels.csv")) == names
    with pytest.raises(FeintError, match="could be"):
        FileIndex(names).match_files(["image.png"] * 20_000, Path("labels.csv"))
    assert time.process_time() - start < 10


@pytest.mark.parametrize("image_count", [-1, 1, 10**9, 10**30])
def test_npz_with_a_false_shape_is_rejected(tmp_path, image_count):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (image_count, 8, 8)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "set.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue() + bytes(128))
    with pytest.raises(FeintError, match=r"set\.npz is corrupt"):
        load_images(tmp_path / "set.npz")


def test_npz_label_array_and_class_names(tmp_path):
    images = np.zeros((2, 8, 8, 3), np.uint8)
    np.savez(tmp_path / "set.npz", images=images, fine=[0, 1], classes=["train", "ant"])
    assert load_images(tmp_path / "set.npz", MODEL, label_column="fine").labels.tolist() == [3, 0]


@pytest.mark.parametrize(
    ("load", "name"), [(load_images, "a.zip"), (load_images, "a.npz"), (feint.load_model, "a.zip")]
)
def test_zip_archive_is_named_as_the_cause(tmp_path, load, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("0/a.png", "")
    with pytest.raises(FeintError, match=r"zip archive.*Extract it"):
        load(tmp_path / name)
