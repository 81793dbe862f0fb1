"""Tests the Keras reader and the download of NIMA's weights, against a local HTTP server."""

import csv
import hashlib
import socket
import threading
import tomllib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import h5py
import pytest
import torch
from contract import tiny
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms.functional import to_tensor

import feint
from feint import FeintError
from feint.io.models import nima

CHANNEL_COUNTS = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]
STRIDED_BLOCKS = (2, 4, 6, 12)
FILE_NAME = "weights.hdf5"


@pytest.fixture(scope="module")
def keras_model(tmp_path_factory):
    """A random MobileNet v1 in a Keras file, with an image and its functional forward pass."""
    generator, path = torch.Generator().manual_seed(0), tmp_path_factory.mktemp("www") / FILE_NAME
    image = torch.rand(1, 3, 224, 224, generator=generator)

    def write_random(layer, name, shape, scale, offset=0.0):
        values = offset + scale * (2 * torch.rand(shape, generator=generator) - 1)
        file[f"{layer}/{layer}/{name}:0"] = values.numpy()
        return values

    def apply_layer(features, layer, size, output_count, stride):
        padding = (0, 1, 0, 1) if stride == 2 else (size // 2,) * 4
        windows = F.pad(features, padding).unfold(2, size, stride).unfold(3, size, stride)
        shape = size, size, features.shape[1], output_count
        if output_count == 1:
            kernel = write_random(layer, "depthwise_kernel", shape, 0.8)
            features = torch.einsum("nchwij,ijc->nhwc", windows, kernel[..., 0])
        else:
            kernel = write_random(layer, "kernel", shape, 2 / size / shape[2] ** 0.5)
            features = torch.einsum("nchwij,ijco->nhwo", windows, kernel)
        write_statistic = partial(write_random, f"{layer}_bn", shape=features.shape[3:])
        features = features - write_statistic("moving_mean", scale=0.2)
        features /= (write_statistic("moving_variance", scale=0.005, offset=0.01) + 1e-3).sqrt()
        features *= write_statistic("gamma", scale=0.02, offset=0.1)
        return (features + write_statistic("beta", scale=0.2)).clamp(0, 6).movedim(3, 1)

    with h5py.File(path, "w") as file:
        features = apply_layer(2 * image - 1, "conv1", 3, CHANNEL_COUNTS[0], 2)
        for block, channel_count in enumerate(CHANNEL_COUNTS[1:], 1):
            features = apply_layer(
                features, f"conv_dw_{block}", 3, 1, 1 + (block in STRIDED_BLOCKS)
            )
            features = apply_layer(features, f"conv_pw_{block}", 1, channel_count, 1)
        logits = features.mean((2, 3)) @ write_random("dense_1", "kernel", (1024, 10), 0.2)
        logits += write_random("dense_1", "bias", (10,), 0.5)
    return SimpleNamespace(path=path, image=image, probabilities=logits.softmax(1))


@pytest.fixture
def start_server(tmp_path, monkeypatch):
    """Return a function that serves a directory as the repository, and returns the request log."""
    servers, requests = [], []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    def serve_directory(directory):
        servers.append(
            server := HTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory))
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(nima, "_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        return requests

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield serve_directory
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def requests(keras_model, start_server, monkeypatch):
    """Serve the random network as the aesthetic weights, and return the request log."""
    file_hash = hashlib.sha256(keras_model.path.read_bytes()).hexdigest()
    monkeypatch.setitem(nima._PUBLISHED_FILES, "aesthetic", (FILE_NAME, file_hash))
    return start_server(keras_model.path.parent)


def test_keras_file_matches_functional_forward_pass(keras_model):
    actual = feint.load_nima(keras_model.path)(keras_model.image)
    assert torch.allclose(actual.log(), keras_model.probabilities.log(), atol=1e-4)


def test_default_weights_are_downloaded_once(keras_model, requests):
    for _ in range(2):
        actual = feint.load_nima()(keras_model.image)
        assert torch.allclose(actual, keras_model.probabilities, atol=1e-4)
    assert requests == [f"/{FILE_NAME}"]


def test_corrupt_cached_file_is_replaced(keras_model, requests, tmp_path):
    feint.load_nima()
    (cached_path,) = tmp_path.rglob(FILE_NAME)
    cached_path.write_bytes(b"truncated")
    feint.load_nima()
    assert len(requests) == 2
    assert cached_path.read_bytes() == keras_model.path.read_bytes()


def test_hash_mismatch_raises_and_caches_nothing(requests, tmp_path, monkeypatch):
    monkeypatch.setitem(nima._PUBLISHED_FILES, "aesthetic", (FILE_NAME, "0" * 64))
    with pytest.raises(FeintError, match=r"has SHA-256 \w{64}, not 0{64}"):
        feint.load_nima()
    assert not list(tmp_path.rglob("*hdf5*"))


def test_http_error_names_the_url_and_the_alternative(requests):
    with pytest.raises(FeintError, match=r"127\.0\.0\.1.*technical.*404.*pass its path"):
        feint.load_nima("technical")


@pytest.mark.usefixtures("start_server")
def test_unresponsive_server_times_out(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(nima, "_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setattr(nima, "_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(FeintError, match="timed out"):
            feint.load_nima()


def test_invalid_files_raise_with_the_cause(tmp_path):
    (tmp_path / "text.hdf5").write_text("<html>")
    h5py.File(tmp_path / "empty.h5", "w").close()
    for source, message in [
        (tmp_path / "text.hdf5", "Cannot read .*Expected Keras weights"),
        (tmp_path / "empty.h5", "has no dataset dense_1"),
        ("weights/missing.hdf5", "There is no file"),
        ("esthetic", "'aesthetic', 'technical'"),
    ]:
        with pytest.raises(FeintError, match=message):
            feint.load_nima(source)


def test_example_study_source_gives_nima_change(requests, tmp_path):
    example = tomllib.loads((Path(__file__).parents[2] / "examples/study.toml").read_text())
    images, labels = tiny.make_samples(3)
    plan = feint.Study(
        models={"CNN": tiny.build_cnn()},
        attacks={"PGD": feint.attacks.PGD(eps=0.3, steps=5)},
        data=images,
        labels=labels,
        nima=example["nima"],
    )
    table = feint.study(plan, out=tmp_path / "study").tables["Measures"]
    (path,) = tmp_path.glob("study/**/summary.json")
    examples, originals = (
        torch.stack([to_tensor(Image.open(file)) for file in sorted(path.parent.glob(pattern))])
        for pattern in ("images/*.png", "originals/*.png")
    )
    after, before = map(feint.load_nima().predict_mean_rating, (examples, originals))
    actual = table.rows[0][table.columns.index("NIMA change")]
    assert actual != 0
    assert actual == pytest.approx(float((after - before).median()), abs=1e-5)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["aesthetic", "technical"])
def test_published_weights_match_keras_scores(name, reference_data, start_server):
    start_server(reference_data / "nima")
    with (reference_data / "nima/expected_scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    images = [to_tensor(Image.open(reference_data / "photos/eval" / row["file"])) for row in rows]
    actual = feint.load_nima(name).predict_mean_rating(torch.stack(images))
    assert actual.tolist() == pytest.approx([float(row[name]) for row in rows], abs=1e-3)
