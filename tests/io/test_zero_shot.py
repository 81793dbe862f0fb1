"""Zero-shot CLIP and SigLIP classifiers give the logits of transformers' own models."""

import pytest
import torch
import transformers
from PIL import Image
from tiny_zero_shot import save_checkpoint

import feint
from feint import FeintError, attacks, load_model
from feint.cli import main

CLASS_NAMES = ["cat", "dog", "fire truck"]


@pytest.fixture(scope="module", params=["CLIP", "Siglip"])
def directory(request, tmp_path_factory):
    save_checkpoint(path := tmp_path_factory.mktemp(request.param), request.param)
    return path


def compute_reference_logits(directory, paths, template):
    net = transformers.AutoModel.from_pretrained(directory)
    padding = {"padding": "max_length", "max_length": 64}
    padding = {"padding": True} if net.config.model_type == "clip" else padding
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(
        [template.format(name) for name in CLASS_NAMES], return_tensors="pt", **padding
    )
    processor = transformers.AutoImageProcessor.from_pretrained(
        directory, backend="pil", use_fast=False
    )
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt")
    return net(**tokens, **pixels).logits_per_image


@pytest.mark.parametrize("template", [None, "a sketch of a {}"])
def test_logits_equal_those_of_transformers(directory, image_paths, template):
    model = load_model(directory, class_names=CLASS_NAMES, prompt_template=template, device="cpu")
    images = feint.load_images(image_paths[0].parent, model).images
    expected = compute_reference_logits(
        directory, image_paths, template or "This is a photo of {}."
    )
    torch.testing.assert_close(model(images), expected, rtol=0, atol=1e-3)
    assert model.class_names == tuple(CLASS_NAMES)
    assert not any("Text" in type(module).__name__ for module in model.modules())


def test_command_line_run_is_verified_with_its_prompts(directory, image_paths, tmp_path):
    template, output_directory = "a sketch of a {}", tmp_path / "run"
    arguments = ["attack", "pgd", directory, image_paths[0].parent, "--eps", "0.3"]
    arguments += ["--class-names", "cat, dog,fire truck", "--prompt-template", template]
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, arguments), "--out", str(output_directory), "--device", "cpu"])
    samples = feint.load_run(output_directory).samples
    expected = compute_reference_logits(directory, image_paths, template).argmax(1)
    assert [int(sample["clean_prediction"]) for sample in samples] == expected.tolist()
    assert any(sample["success"] == "True" for sample in samples)
    assert feint.verify_run(output_directory, device="cpu").passed


def test_other_prompts_do_not_resume_a_run(directory, tmp_path):
    def run_attack(template):
        model = load_model(directory, class_names=CLASS_NAMES, prompt_template=template)
        images = torch.linspace(0, 1, 1536).view(2, 3, 16, 16)
        return feint.run_attack(attacks.FGSM(0.1), model, images, out=tmp_path / "run", seed=0)

    run_attack("a {}")
    assert run_attack("a {}").stored_count == 2
    with pytest.raises(FeintError, match="different run"):
        run_attack("a sketch of a {}")


def test_fine_tuned_weights_replace_both_encoders(tmp_path):
    save_checkpoint(tmp_path / "base")
    state = save_checkpoint(tmp_path / "tuned", seed=1).state_dict()
    torch.save({f"clip.{key}": state[key] for key in state}, weights := tmp_path / "tuned.pt")
    options, images = {"class_names": CLASS_NAMES, "device": "cpu"}, torch.rand(2, 3, 16, 16)
    actual = load_model(tmp_path / "base", weights=weights, **options)(images)
    torch.testing.assert_close(actual, load_model(tmp_path / "tuned", **options)(images))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"class_names": None}, "--class-names"),
        ({"class_names": "cat"}, "at least 2 names"),
        ({"class_names": ["cat"]}, "at least 2 names"),
        ({"class_names": ["cat", " "]}, "non-empty"),
        ({"class_names": ["cat", "cat"]}, "same tokens"),
        ({"class_names": ["cat", "dog " * 64]}, "accepts 64"),
        ({"prompt_template": "a photo"}, "for the class name"),
    ],
)
def test_invalid_prompts_are_rejected(directory, keywords, message):
    with pytest.raises(FeintError, match=message):
        load_model(directory, **{"class_names": CLASS_NAMES} | keywords)


def test_prompt_template_is_rejected_for_another_model(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn; net = nn.Flatten()")
    with pytest.raises(FeintError, match="applies to a CLIP or SigLIP"):
        load_model(f"{tmp_path}/net.py:net", prompt_template="a {}")
