import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads it on import, and then runs kernels in NumPy.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def reference_data():
    directory = os.environ.get("FEINT_DATA")
    if not directory:
        pytest.skip("FEINT_DATA is not set")
    return Path(directory)
