"""Open handles and thread pools that workers inherit."""

import numpy as np
import pytest
import torch

import potluck
from tests.support.loader_datasets import Made
from tests.support.parity import assert_same


def test_an_open_hdf5_file(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["rows"] = np.random.default_rng(0).random((8, 3000))
    with h5py.File(tmp_path / "data.h5") as file:
        assert_same(lambda cls: cls(Made(lambda index: file["rows"][index]), 3, True, num_workers=2))


def test_an_open_lmdb_environment(tmp_path):
    lmdb = pytest.importorskip("lmdb")

    def read(index):
        with environment.begin() as transaction:
            return np.frombuffer(transaction.get(bytes([index])), np.uint8).copy()

    with lmdb.open(str(tmp_path)) as environment, environment.begin(write=True) as transaction:
        for index in range(8):
            transaction.put(bytes([index]), bytes([index]) * 9000)
    with lmdb.open(str(tmp_path), readonly=True, lock=False) as environment:
        assert_same(lambda cls: cls(Made(read), 3, True, num_workers=2))


def test_opencv_threads_ran_before_the_fork():
    cv2 = pytest.importorskip("cv2")
    image = np.random.default_rng(0).integers(256, size=(900, 900, 3), dtype=np.uint8)

    def make(_):
        return cv2.resize(cv2.GaussianBlur(image, (9, 9), 2), (600, 600)), cv2.getNumThreads()

    before = cv2.getNumThreads()
    cv2.setNumThreads(4)
    try:
        expected, _ = make(0)
        samples = list(potluck.DataLoader(Made(make, 4), None, num_workers=2, timeout=60))
        assert cv2.getNumThreads() == 4
    finally:
        cv2.setNumThreads(before)
    assert [(np.array_equal(pixels, expected), threads) for pixels, threads in samples] == [(True, 1)] * 4


def test_openmp_threads_ran_before_the_fork():
    def make(_):
        return torch.ones(1_000_000).mul(2).sum().item(), torch.get_num_threads()

    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        make(0)
        assert list(potluck.DataLoader(Made(make, 4), None, num_workers=2, timeout=60)) == [[2e6, 1]] * 4
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_tensor_in_the_dataset_works_under_spawn_and_names_its_cause_under_fork():
    rows = torch.arange(8.0, device="cuda").view(4, 2)
    with pytest.raises(RuntimeError, match="CUDA"):
        list(potluck.DataLoader(rows, 2, num_workers=1, multiprocessing_context="fork"))
    loader = potluck.DataLoader(rows, 2, num_workers=1, multiprocessing_context="spawn")
    assert [row for batch in loader for row in batch.tolist()] == rows.tolist()
