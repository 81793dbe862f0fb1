"""Loads TorchScript and `torch.export` files. Loading either can run arbitrary code."""

import warnings
from contextlib import suppress
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile, ZipFile

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from feint.engine.model import Model
from feint.errors import FeintError
from feint.io.formatting import wrap_errors
from feint.io.models.from_onnx import infer_input_format

ProgramFormat = Literal["TorchScript", "torch.export"]

# A member that identifies each format, by its name without the archive's root directory.
_FORMATS_BY_MEMBER: dict[str, ProgramFormat] = {
    "constants.pkl": "TorchScript",
    "archive_format": "torch.export",
    "serialized_exported_program.json": "torch.export",
}
_BATCH_TOLERANCE = 1e-2  # relative to the largest score; allows for half precision and TF32


def detect_program_format(path: Path) -> ProgramFormat | None:
    """Identify a program by the member names of its zip archive, whatever its suffix."""
    with suppress(OSError, ValueError, BadZipFile):
        if path.is_file():
            with ZipFile(path) as archive:
                names = (member.split("/", 1)[-1] for member in archive.namelist())
                return next(filter(None, map(_FORMATS_BY_MEMBER.get, names)), None)
    return None


def load_program(path: Path, program_format: ProgramFormat, device: torch.device) -> Model:
    with wrap_errors(f"Cannot load {path} as a {program_format} file"):
        program = SavedProgram(path.read_bytes(), program_format, torch.empty(0, device=device))
    shapes = program.input_shapes
    if len(shapes) != 1 or (shapes[0] is not None and len(shapes[0]) != 4):
        raise FeintError(
            f"{path} must take one floating-point batch of images with 4 dimensions, but its "
            f"input shapes are {shapes}. Load and adapt it in my_net.py:build."
        )
    if (shape := shapes[0]) is None:
        return Model(program)
    layout, preprocessing = infer_input_format(shape[1:])
    model = Model(program, layout=layout, preprocessing=preprocessing)
    if program_format == "TorchScript" and (batch_size := shape[0]):
        with wrap_errors(f"{path} fails on an input of its traced shape {shape}"):
            if _has_fixed_batch_size(model, batch_size):
                model.batch_sizes = range(batch_size, batch_size + 1)
    return model


class SavedProgram(nn.Module):
    """A loaded program. It keeps the file's bytes, because neither format can be pickled.

    Args:
        device_marker: An empty tensor on the device to load to. A frozen program has no other
            tensor that shows its device, and a worker maps this one to its own.

    Attributes:
        input_shapes: The shape of each required input, with None for an unknown shape or side.
    """

    device_marker: Tensor

    def __init__(self, content: bytes, program_format: ProgramFormat, device_marker: Tensor):
        super().__init__()
        self.content, self.program_format = content, program_format
        self.register_buffer("device_marker", device_marker, persistent=False)
        load = _load_torchscript if program_format == "TorchScript" else _load_export
        with warnings.catch_warnings():  # they are about PyTorch's loader, not about the model
            warnings.filterwarnings("ignore", ".*(is deprecated|buffer is not writable)")
            self.net, self.input_shapes = load(content, device_marker.device)
        self.training = False

    @property
    def weights_hash(self) -> str:
        """Identifies a frozen program, whose weights are constants of its graph."""
        return sha256(self.content).hexdigest()

    def forward(self, images: Tensor) -> Any:
        return self.net(images)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.content, self.program_format, self.device_marker
        return type(self), arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)  # the weights may have changed since the file was read


_InputShapes = list[tuple[int | None, ...] | None]


def _load_torchscript(content: bytes, device: torch.device) -> tuple[nn.Module, _InputShapes]:
    net = torch.jit.load(BytesIO(content), map_location=device).eval()
    arguments = net.forward.schema.arguments[1:]
    required_count = sum(not argument.has_default_value() for argument in arguments)
    shapes: _InputShapes = [None] * max(required_count, min(len(arguments), 1))
    # Only a trace stores its inputs. Restoring their shapes runs the module, so it uses a copy.
    with suppress(RuntimeError), ZipFile(BytesIO(content)) as archive:
        if any(name.endswith("/traced_inputs.pkl") for name in archive.namelist()):
            traced = torch.jit.load(BytesIO(content), map_location=device, _restore_shapes=True)
            types = [value.type() for value in traced.graph.inputs()][1:]
            sizes = [item.sizes() if isinstance(item, torch.TensorType) else () for item in types]
            shapes = [None if sides is None else tuple(sides) for sides in sizes]
    return net, shapes


def _load_export(content: bytes, device: torch.device) -> tuple[nn.Module, _InputShapes]:
    # `Module.to` would leave the constants and the device arguments of the graph's operators.
    program = move_to_device_pass(torch.export.load(BytesIO(content)), device)
    shapes: _InputShapes = []
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in program.graph_signature.user_inputs:
            value = node.meta.get("val")
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                dtype = getattr(value, "dtype", type(value).__name__)
                raise TypeError(f"its input {node.name} is {dtype}, not a floating-point tensor")
            shapes.append(tuple(side if isinstance(side, int) else None for side in value.shape))
    return program.module(), shapes


@torch.no_grad()
def _has_fixed_batch_size(model: Model, batch_size: int) -> bool:
    """Return whether a trace fails, or gives other scores, at other sizes than `batch_size`."""
    channels, size = model.preprocessing.channels, model.preprocessing.size
    assert channels is not None
    assert size is not None
    shape = batch_size, channels, *size
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    images = images.to(model.get_device(images.device), model.get_dtype())
    expected = model(images.clone())
    tolerance = _BATCH_TOLERANCE * float(expected.abs().max())
    for row_count in (1, batch_size + 1):
        rows = [index % batch_size for index in range(row_count)]
        try:
            if not torch.allclose(model(images[rows]), expected[rows], rtol=0, atol=tolerance):
                return True
        except (RuntimeError, FeintError):
            return True
    return False
