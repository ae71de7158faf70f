"""Matrices and word vectors as their usual libraries save them, and rows' way back out."""

import gzip
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import embedps

# Exact in every float type that is tried.
MATRIX = np.arange(21, dtype=np.float32).reshape(7, 3) / 4
TENSOR = torch.from_numpy(MATRIX)
WORDS = ["the", "Größe", "1990", ". . .", "no\xa0break", "#", '"']
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, MATRIX, strict=True))

MATRICES = {
    "plain.npy": lambda path: np.save(path, MATRIX),
    "by-column.npy": lambda path: np.save(path, np.asfortranarray(MATRIX).astype(">f8")),
    "plain.npz": lambda path: np.savez(path, MATRIX),
    "packed.npz": lambda path: np.savez_compressed(
        path, rows=np.asfortranarray(MATRIX, "f2"), bias=np.ones(7)
    ),
    "plain.safetensors": lambda path: safetensors.numpy.save_file({"w": MATRIX, "b": np.ones(3)}, path),
    "bfloat16.safetensors": lambda path: safetensors.torch.save_file({"w": TENSOR.bfloat16()}, path),
    "tensor.pt": lambda path: torch.save(torch.nn.Parameter(TENSOR), path),
    "state.pth": lambda path: torch.save(
        torch.nn.Embedding.from_pretrained(TENSOR).half().state_dict(), path
    ),
    "nested.ckpt": lambda path: torch.save({"epoch": 3, "state_dict": {"items.weight": TENSOR}}, path),
}
TEXTS = {
    "glove.txt": GLOVE.encode(),
    "word2vec.vec": ("7 3\n" + GLOVE.replace("\n", " \n")).encode(),
    "windows.TXT": ("7 3\n" + GLOVE + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "unended.txt": GLOVE.rstrip().encode(),
    "glove.txt.gz": gzip.compress(GLOVE.encode()),
}


@pytest.mark.parametrize("name", MATRICES)
def test_row_i_of_a_matrix_is_id_i(psctl, client, tmp_path, name):
    MATRICES[name](tmp_path / name)
    result = psctl("table", "import", "new", tmp_path / name, "--create", "--json").json

    assert (result["added"], result["created"], client.table("new").spec.index_num) == (7, True, 7)
    np.testing.assert_array_equal(client.table("new").get_values(), MATRIX)


def test_torchs_old_format_is_read_if_torch_reads_it_safely(psctl, client, tmp_path):
    path = tmp_path / "old.bin"
    torch.save({"w": TENSOR}, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:
        assert "torch.save's defaults" in psctl("table", "import", "new", path, "--create", expect=2).stderr
    else:
        psctl("table", "import", "new", path, "--create")
        np.testing.assert_array_equal(client.table("new").get_values(), MATRIX)


@pytest.mark.parametrize("name", TEXTS)
def test_words_become_ids(psctl, client, tmp_path, name):
    (tmp_path / name).write_bytes(TEXTS[name])
    psctl("table", "import", "new", tmp_path / name, "--create", "--salt=en")

    assert len(client.table("new")) == 7
    np.testing.assert_array_equal(client.table("new").get(embedps.hash_ids(WORDS, "en"), False), MATRIX)


def test_ids_beside_a_matrix_are_taken_or_asked_about(psctl, client, tmp_path):
    ids, table = np.arange(7) - 2**62, client.create_table("t", 3, 100)
    np.savez(tmp_path / "ids.npz", ids=ids, rows=MATRIX)
    np.savez(tmp_path / "words.npz", words=WORDS, rows=MATRIX)
    np.savez(unclear := tmp_path / "unclear.npz", films=ids + 50, a=MATRIX, b=-MATRIX)

    psctl("table", "import", "t", tmp_path / "ids.npz", "--create")
    psctl("table", "import", "t", tmp_path / "words.npz")
    assert "--tensor" in psctl("table", "import", "t", unclear, expect=2).stderr
    assert "--row-numbers" in psctl("table", "import", "t", unclear, "--tensor=a", expect=2).stderr
    psctl("table", "import", "t", unclear, "--tensor=a", "--id-column=films")
    psctl("table", "import", "t", unclear, "--tensor=a", "--row-numbers")

    for each in (ids, embedps.hash_ids(WORDS), ids + 50, range(7)):
        np.testing.assert_array_equal(table.get(each, False), MATRIX)


def test_ids_may_be_a_list_or_a_column(psctl, client, tmp_path):
    torch.save({"words": WORDS, "vectors": TENSOR}, tmp_path / "words.pt")
    torch.save({"ids": [*range(50, 57)], "vectors": TENSOR}, tmp_path / "ids.pt")
    np.savez(tmp_path / "column.npz", ids=np.arange(9, 16)[:, None], rows=MATRIX)
    for name, ids in (
        ("words.pt", embedps.hash_ids(WORDS)),
        ("ids.pt", range(50, 57)),
        ("column.npz", range(9, 16)),
    ):
        psctl("table", "import", name, tmp_path / name, "--create")
        np.testing.assert_array_equal(client.table(name).get(ids, False), MATRIX)


class Code:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (f"{self.path}-ran",)


def cut_short(path):
    MATRICES[f"plain{path.suffix}"](path)
    path.write_bytes(path.read_bytes()[:-9])


WRONG = {
    "code.pt": (lambda path: torch.save({"w": TENSOR, "code": Code(path)}, path), "could run code"),
    "code.npy": (lambda path: np.save(path, np.array([[Code(path)]])), "could run code"),
    "vector.npy": (lambda path: np.save(path, MATRIX[0]), "expected a matrix"),
    "nan.npy": (lambda path: np.save(path, np.where(MATRIX == 1, np.nan, MATRIX)), "id 1"),
    "huge.npy": (lambda path: np.save(path, MATRIX.astype(float) * 1e300), "infinity"),
    "cut.npy": (cut_short, "cut short"),
    "cut.npz": (cut_short, "cannot read"),
    "cut.safetensors": (cut_short, "cannot read"),
    "matrix.txt": (lambda path: np.savetxt(path, MATRIX), "starts with a number"),
    "rows.csv": (lambda path: path.write_text("1,2"), ".npy"),
    "floats.npz": (lambda path: np.savez(path, item_ids=np.arange(7.0), rows=MATRIX), "item_ids"),
    "empty.txt": (lambda path: path.write_text(""), "expected a word"),
    "fewer.txt": (lambda path: path.write_text(GLOVE + "odd 1 2\n"), "line 8"),
    "more.txt": (lambda path: path.write_text(GLOVE + "odd 1 2 3 4\n"), "line 8"),
    "cut.vec": (lambda path: path.write_text("8 3\n" + GLOVE), "announces 8 words"),
    "utf16.txt": (lambda path: path.write_text(GLOVE, "utf-16"), "UTF-8"),
    "word2vec.bin": (lambda path: path.write_bytes(b"1 3\nthe " + MATRIX[0].tobytes()), "word2vec"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_file_is_named_and_leaves_nothing_behind(psctl, client, tmp_path, name):
    write, cause = WRONG[name]
    write(tmp_path / name)
    message = psctl("table", "import", "new", tmp_path / name, "--create", expect=2).stderr

    assert name in message
    assert cause in message
    assert (client.tables(), os.listdir(tmp_path)) == ([], [name])


def test_a_dry_run_creates_nothing_and_an_option_that_does_not_apply_is_refused(psctl, client, tmp_path):
    np.save(path := tmp_path / "rows.npy", MATRIX)
    assert "would import 7 rows" in psctl("table", "import", "new", path, "--create", "--dry-run").stdout
    assert "--salt" in psctl("table", "import", "new", path, "--create", "--salt=x", expect=2).stderr
    assert client.tables() == []


@pytest.mark.parametrize("name", ["large.npy", "large.npz", "large.safetensors"])
def test_a_large_matrix_is_read_in_pieces(psctl, client, tmp_path, name):
    large = np.ones((20_000, 1024), np.float32)
    save = {".npy": np.save, ".npz": np.savez}.get((path := tmp_path / name).suffix)
    save(path, large) if save else safetensors.numpy.save_file({"w": large}, path)
    tracemalloc.start()
    psctl("table", "import", "new", path, "--create", "--dry-run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 3


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_an_export_of_any_dtype_and_name_makes_a_table(psctl, client, tmp_path, dtype):
    client.create_table("t", (1, 3), 100).put(np.arange(7), MATRIX[:, None])
    psctl("table", "export", "t", path := tmp_path / "rows.bin", f"--dtype={dtype}")
    psctl("table", "import", "new", path, "--create")

    assert embedps.Rows.load(path).dtype == dtype
    np.testing.assert_allclose(client.table("new").get_values(), MATRIX[:, None], atol=1e-3)


def test_an_export_names_the_users_own_files(psctl, client, tmp_path):
    client.create_table("t", 3, 100)
    missing = psctl("table", "export", "t", tmp_path / "d", "--since", tmp_path / "gone.parquet", expect=2)
    assert "no file" in missing.stderr
    assert "gone.parquet" in missing.stderr
    # Not even root may make a file there.
    refused = psctl("table", "export", "t", "/proc/rows.parquet", expect=None).stderr
    assert "/proc/rows.parquet" in refused
    assert "/proc/." not in refused


def test_nearest_lists_the_other_ids_best_first(psctl, client):
    client.create_table("t", 2, 100).put([-1, 2, 3, 4], [[1, 0], [9, 9], [2, 0], [-1, 0]])

    assert psctl("table", "nearest", "t", -1).stdout.split() == ["2", "9", "3", "2", "4", "-1"]
    by_angle = psctl("table", "nearest", "t", -1, "--metric=cosine", "--count=1", "--json")
    assert by_angle.json == [{"id": 3, "score": 1}]
    assert "no row for id 8" in psctl("table", "nearest", "t", 8, expect=None).stderr
