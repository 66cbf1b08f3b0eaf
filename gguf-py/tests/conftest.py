from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def data():
    return Path(__file__).parents[2] / "tests" / "data"


@pytest.fixture
def noise():
    generator = np.random.default_rng(1)
    return lambda *shape: generator.standard_normal(shape, np.float32)
