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


def cut_text(folder, lengths):
    """Real text as a dataset, in documents of these lengths."""
    from yunmo_megatron.data.builtin import builtin_documents
    from yunmo_megatron.data.prepare import write_dataset
    from yunmo_megatron.data.tokenizers import ByteTokenizer

    rng, text, pieces = random.Random(0), " ".join(islice(builtin_documents(), 40)), []
    while len(text) > max(200, *lengths):
        length = rng.choice(lengths)
        pieces.append(text[:length])
        text = text[length:]
    write_dataset(pieces, folder / "text", ByteTokenizer())
    return folder / "text"


@pytest.fixture(scope="session")
def short_documents(tmp_path_factory):
    """Every sample holds several."""
    return cut_text(tmp_path_factory.mktemp("data"), [1, 2, 5, 20, 45, 70, 150])


@pytest.fixture(scope="session")
def uneven_documents(tmp_path_factory):
    """Some samples of 96 tokens lie within one document, and some do not."""
    return cut_text(tmp_path_factory.mktemp("data"), [30, 60, 250])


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
