import functools
import os
import random
from itertools import islice

import pytest
import torch

torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if torch.cuda.device_count() == 0:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["YUNMO_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def short_documents(tmp_path_factory):
    """Real text cut into documents of 2 to about 150 tokens, so that every sample holds several."""
    from yunmo_megatron.data.builtin import builtin_documents
    from yunmo_megatron.data.prepare import write_dataset
    from yunmo_megatron.data.tokenizers import ByteTokenizer

    rng, text, pieces = random.Random(0), " ".join(islice(builtin_documents(), 40)), []
    while len(text) > 200:
        length = rng.choice([1, 2, 5, 20, 45, 70, 150])
        pieces.append(text[:length])
        text = text[length:]
    prefix = tmp_path_factory.mktemp("data") / "short"
    write_dataset(pieces, prefix, ByteTokenizer())
    return prefix


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Gives a checkpoint for a model's flags, a few steps in, so that no weight is at its initial value."""
    from tests.runs import SMALL, train

    @functools.cache
    def checkpoint(model):
        folder = tmp_path_factory.mktemp("start")
        train(f"{model} {SMALL} --train-iters 3 --init-method-std 0.08 --save {folder}")
        return folder

    return checkpoint
