"""`threat_space="source"`, checked against torchvision's transforms on the saved files."""

import numpy as np
import pytest
import torch
from contract import tiny
from contract.subjects import build_attack
from PIL import Image
from torch import nn
from torchvision import transforms

import feint
from feint import attacks
from feint.attacks import target_selection
from feint.cli import main
from feint.io.images import source_files
from feint.io.run_writer import RunWriter
from feint.nets.trainers.patch import Patch

SIZES = [(24, 18), (8, 8), (13, 21), (24, 18), (6, 5), (30, 20)]  # (width, height)
PREPROCESSING = feint.Preprocessing((8, 8), resize=9, interpolation="bicubic")
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(9, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(8),
        transforms.ToTensor(),
    ]
)
SOURCE = {"threat_space": "source"}
SUPPORTED = [name for name, attack in attacks.REGISTRY.items() if attack.supports_source_space]


@pytest.fixture
def model():
    return feint.Model(tiny.build_cnn(), preprocessing=PREPROCESSING)


@pytest.fixture
def directory(tmp_path):
    return write_files(tmp_path / "photos", SIZES)


def write_files(directory, sizes):
    directory.mkdir()
    for index, (image, size) in enumerate(
        zip(tiny.make_samples(len(sizes))[0], sizes, strict=True)
    ):
        transforms.ToPILImage()(image).resize(size).save(directory / f"{index}.jpg", quality=95)
    return directory


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image, np.int16)


def predict_file(model, path):
    with Image.open(path) as image:
        return int(model(TRANSFORM(image)[None]).argmax())


def check_examples(model, directory, run_directory, max_levels=255):
    """Assert that each success holds for torchvision's pipeline, and return their count."""
    samples = [row for row in feint.load_run(run_directory).samples if row["status"] == "broken"]
    for sample in samples:
        original, example = directory / sample["name"], run_directory / sample["file"]
        assert example.suffix == ".png"
        assert read_pixels(example).shape == read_pixels(original).shape
        assert np.abs(read_pixels(example) - read_pixels(original)).max() <= max_levels
        assert predict_file(model, original) == int(sample["clean_prediction"])
        assert predict_file(model, example) == int(sample["prediction"]) != int(sample["label"])
    return len(samples)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(("height", "width"), [(300, 41), (16, 16), (7, 10)])
@pytest.mark.parametrize(("resize", "channels"), [(18, 3), (13, 3), ((20, 17), 1)])
def test_preprocessor_matches_torchvision(interpolation, height, width, resize, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    image = Image.fromarray(pixels)
    steps = [transforms.Grayscale()] * (channels == 1)
    steps += [transforms.Resize(resize, transforms.InterpolationMode(interpolation))]
    expected = transforms.Compose([*steps, transforms.CenterCrop(16), transforms.ToTensor()])(image)
    preprocessing = feint.Preprocessing((16, 16), resize, interpolation, channels)
    preprocessor = source_files.build_preprocessor(preprocessing, (3, height, width))
    images = transforms.ToTensor()(image)[None]

    assert torch.equal(preprocessor.compute_exact_inputs(images)[0], expected)
    error = (preprocessor.compute_search_inputs(images)[0] - expected).abs() * 255
    assert error.max() < 1.01  # the order of Pillow's two rounded passes depends on the sizes


def test_gradient_matches_autograd():
    preprocessing = feint.Preprocessing((8, 8), 10, "bilinear", channels=1)
    preprocessor = source_files.build_preprocessor(preprocessing, (3, 30, 42))
    images, gradient = torch.rand(2, 3, 30, 42, requires_grad=True), torch.randn(2, 1, 8, 8)
    steps = transforms.Grayscale(), transforms.Resize(10), transforms.CenterCrop(8)
    (expected,) = torch.autograd.grad(transforms.Compose(steps)(images), images, gradient)
    torch.testing.assert_close(preprocessor.backpropagate(gradient), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("is_black_box", [False, True])
def test_evaluation_stores_verifies_and_renders(directory, tmp_path, is_black_box):
    model = feint.Model(tiny.build_cnn(), preprocessing=PREPROCESSING, black_box=is_black_box)
    options = {"eps": 40 / 255, "effort": "quick", "out": tmp_path / "run", **SOURCE}
    report = feint.evaluate(model, directory, **options)

    assert check_examples(model, directory, tmp_path / "run", max_levels=40) == len(SIZES)
    verification = feint.verify_run(tmp_path / "run", model)
    assert (verification.checked, verification.mismatches) == (len(SIZES), ())
    assert "source file" in report.threat
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert report.threat in page
    assert page.count("data:image/") >= 3 * len(SIZES)
    assert feint.evaluate(model, directory, **options).stored_count == len(SIZES)
    with pytest.raises(feint.FeintError, match="threat_space was source"):
        feint.evaluate(model, directory, **options | {"threat_space": "input"})


@pytest.mark.parametrize(("norm", "eps"), [("linf", 1 / 255), ("l2", 0.05), ("l1", 0.1)])
def test_robust_images_pass_the_gradient_check(model, directory, norm, eps):
    report = feint.evaluate(model, directory, eps=eps, norm=norm, effort="quick", **SOURCE)
    assert report.conclusive
    assert report.result.robust.any()
    assert report.diagnostics["gradient_check"] == "passed"
    assert report.findings == ()


@pytest.mark.parametrize("max_grouped_values", [2**20, 1])
def test_evaluation_reaches_the_linear_optimum(directory, monkeypatch, max_grouped_values):
    monkeypatch.setattr(target_selection, "_MAX_GROUPED_IMAGE_VALUES", max_grouped_values)
    torch.manual_seed(0)
    model = feint.Model(nn.Sequential(nn.Flatten(), nn.Linear(192, 6)), preprocessing=PREPROCESSING)
    levels, is_breakable = 5, []
    for path in sorted(directory.iterdir()):
        image = transforms.ToTensor()(read_pixels(path).astype(np.uint8)).requires_grad_()
        logits = model(transforms.Compose(TRANSFORM.transforms[:2])(image)[None])[0]
        label, predictions = predict_file(model, path), set()
        for margin in logits - logits[label]:
            step = torch.autograd.grad(margin, image, retain_graph=True)[0].sign() * levels
            optimum = transforms.ToPILImage()((image * 255 + step).round().clamp(0, 255).byte())
            predictions.add(int(model(TRANSFORM(optimum)[None]).argmax()))
        is_breakable.append(predictions != {label})
    assert any(is_breakable)
    result = feint.evaluate(model, directory, eps=levels / 255, **SOURCE).result
    assert result.success[is_breakable].all()


def test_queries_equal_an_independent_count(directory):
    network, row_counts = tiny.build_cnn(), []
    network.register_forward_hook(lambda module, inputs, output: row_counts.append(len(output)))
    model = feint.Model(network, preprocessing=PREPROCESSING)
    files = feint.load_images(directory, model)
    row_counts.clear()
    result = feint.evaluate(model, files, eps=1 / 255, max_queries=12, **SOURCE).result
    assert result.queries.sum() == sum(row_counts)
    assert result.queries.max() <= 12


def test_stochastic_model_that_masks_its_gradient(directory, tmp_path):
    network = tiny.build_cnn()

    def predict(images):
        return network((images * 32).round() / 32 + 0.002 * torch.randn_like(images))

    model = feint.Model(predict, preprocessing=PREPROCESSING)
    report = feint.evaluate(model, directory, eps=40 / 255, out=tmp_path / "run", **SOURCE)
    assert report.result.count("broken") == report.result.correct.sum() > 0
    assert report.diagnostics["gradient_masking"] == "failed"
    assert feint.verify_run(tmp_path / "run", model).passed


def test_sweep(model, directory, tmp_path):
    options = {"eps": [20 / 255, 40 / 255], "effort": "quick", "out": tmp_path / "sweep"}
    feint.evaluate_sweep(model, directory, **options, **SOURCE)
    assert check_examples(model, directory, tmp_path / "sweep/runs/Linf-20_255", max_levels=20) > 0
    assert "8-bit source file" in (tmp_path / "sweep/report.html").read_text(encoding="utf-8")


def test_minimum_norm_evaluation(model, directory, tmp_path):
    feint.evaluate(model, directory, effort="quick", out=tmp_path / "run", **SOURCE)
    assert check_examples(model, directory, tmp_path / "run", max_levels=40) == len(SIZES)
    assert feint.verify_run(tmp_path / "run", model).passed


@pytest.mark.parametrize("name", sorted(set(SUPPORTED) - {"adversarialpatch"}))
def test_attack_writes_examples_that_hold(name, model, tmp_path):
    directory = write_files(tmp_path / "photos", [(12, 10), (12, 10), (8, 8)])
    attack = build_attack(attacks.REGISTRY[name], eps_scale=10)
    feint.run_attack(attack, model, directory, out=tmp_path / "run", **SOURCE)
    assert check_examples(model, directory, tmp_path / "run") > 0
    assert feint.verify_run(tmp_path / "run", model).passed


def test_patch_lies_inside_the_crop(model, tmp_path):
    files = feint.load_images(write_files(tmp_path / "photos", [(90, 18)] * 8), model)
    weights = Patch(shape=(3, 4, 4), target=None, area=0.25, min_scale=1, max_angle=0)
    result = attacks.AdversarialPatch(weights=weights)(model, files, seed=0, **SOURCE)
    is_changed = (result.images != result.originals).any(1)
    # The crop keeps the columns 36 to 51. A quarter of it is 8x8, plus a blended border.
    assert all(8**2 <= count <= 10**2 for count in is_changed.flatten(1).sum(1))
    assert not is_changed[..., :35].any()
    assert not is_changed[..., 53:].any()


def test_interrupted_run_resumes(model, directory, tmp_path, monkeypatch):
    def run(name):
        attack = attacks.PGD(eps=8 / 255, steps=3)
        return feint.run_attack(attack, model, directory, out=tmp_path / name, **SOURCE)

    def write_or_interrupt(writer, index, *arguments):
        if index == 3:
            raise KeyboardInterrupt
        return write_shard(writer, index, *arguments)

    run("expected")
    write_shard = RunWriter.write_shard
    monkeypatch.setattr(RunWriter, "write_shard", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("resumed")
    monkeypatch.undo()
    assert 3 <= run("resumed").stored_count < len(SIZES)
    for file in ["samples.csv", *(f"images/{index}.png" for index in range(len(SIZES)))]:
        expected, resumed = (tmp_path / name / file for name in ("expected", "resumed"))
        assert resumed.read_bytes() == expected.read_bytes()


def test_verification_detects_a_resized_example(model, directory, tmp_path):
    feint.run_attack(attacks.FGSM(eps=0.1), model, directory, out=tmp_path / "run", **SOURCE)
    Image.new("RGB", (8, 8)).save(tmp_path / "run/images/0.png")
    (mismatch,) = feint.verify_run(tmp_path / "run", model).mismatches
    assert "0.png does not hold an image of the shape (3, 18, 24)" in mismatch


def test_unreadable_and_grayscale_files(model, directory, tmp_path):
    (directory / "corrupt.jpg").write_bytes(b"not an image")
    Image.new("L", (11, 12), 128).save(directory / "gray.png")
    result = feint.evaluate(model, directory, eps=0.2, out=tmp_path / "run", **SOURCE).result
    assert result.status.tolist() == ["broken"] * len(SIZES) + ["error", "broken"]
    assert feint.verify_run(tmp_path / "run", model).passed


def test_wrong_labels_stop_an_evaluation_of_single_image_shards(model, tmp_path):
    directory = write_files(tmp_path / "photos", [(10 + index, 10) for index in range(22)])
    files = feint.load_images(directory, model)
    labels = [(predict_file(model, directory / name) + 2) % 4 for name in files.names]
    with pytest.raises(feint.FeintError, match="only 0 of 20 clean images"):
        feint.evaluate(model, files, labels, eps=0.1, **SOURCE)


def test_comparison_names_the_threat_space(model, directory, tmp_path):
    for space in ("input", "source"):
        feint.evaluate(model, directory, eps=0.2, threat_space=space, out=tmp_path / space)
    text = feint.compare([tmp_path / "input", tmp_path / "source"]).table.export("csv")
    assert "Linf budget 51/255, on each 8-bit source file" in text


def test_unsupported_inputs_are_refused(model, directory, monkeypatch):
    files, attack = feint.load_images(directory, model), attacks.PGD(eps=0.1)

    def assert_refused(message, images=files, attack=attack, **options):
        with pytest.raises(feint.FeintError, match=message):
            feint.run_attack(attack, model, images, **SOURCE | options)

    assert_refused("threat_space must be", threat_space="file")
    assert_refused("images is a Tensor", files.images)
    assert_refused("does not support mask", mask=torch.ones(8, 8, dtype=torch.bool))
    assert_refused("does not support start", start=files.images)
    assert_refused("does not support sixteen_bit", sixteen_bit=True)
    assert_refused("HSVShift does not support", attack=attacks.HSVShift())
    assert_refused("DIFGSM does not support", attack=attacks.DIFGSM(eps=0.1))
    dataset = torch.utils.data.Subset([Image.new("RGB", (20, 20))], [0])
    assert_refused("were resized during loading", dataset)
    with pytest.raises(feint.FeintError, match="differ in size"):
        attack(model, files, **SOURCE)
    monkeypatch.setattr(source_files, "MAX_SOURCE_PIXELS", 500)
    assert_refused(r"these have more: 5\.jpg")
    Image.fromarray(np.full((9, 9), 1000, np.uint16)).save(directory / "scan.png")
    assert_refused(r"more bits: scan\.png", directory)


@pytest.mark.parametrize("command", [["evaluate"], ["attack", "pgd"]])
def test_command_line(command, model, directory, tmp_path, monkeypatch):
    monkeypatch.setattr(feint, "load_model", lambda *arguments, **keywords: model)
    options = ["--eps", "40/255", "--threat-space", "source", "--out", str(tmp_path / "run")]
    with pytest.raises(SystemExit) as exit_info:
        main([*command, "tiny", str(directory), *options])
    assert not exit_info.value.code
    assert check_examples(model, directory, tmp_path / "run", max_levels=40) == len(SIZES)
