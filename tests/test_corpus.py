"""Real public checkpoints, against the hashes of what TensorFlow reads from them."""

import hashlib
import json
import struct

import pytest

import tfless
from tfless import errors

from support import CORPUS, needs_shared

pytestmark = needs_shared
SPECIMENS = sorted(path.stem for path in CORPUS.glob("expected/*.json"))


def digest(array):
    strings = (
        b"".join(struct.pack("<Q", len(item)) + item for item in array.flat)
        if array.dtype == object
        else None
    )
    return hashlib.sha256(array.tobytes() if strings is None else strings).hexdigest()


@pytest.mark.parametrize("specimen", SPECIMENS)
def test_reads_bit_for_bit(specimen, tmp_path):
    expected = json.loads((CORPUS / f"expected/{specimen}.json").read_text())
    path = CORPUS / specimen / expected["prefix"]
    tfless.convert(path, tmp_path / "copy")
    with tfless.open(path) as file:
        by_folder = file if specimen == "v1-haskell-mnist" else tfless.load(CORPUS / specimen)
        for tensors in (file, by_folder, tfless.load(path, mmap=True), tfless.load(tmp_path)):
            found = {
                name: {
                    "dtype": file.info(name).dtype.name,
                    "shape": list(array.shape),
                    "sha256": digest(array),
                }
                for name, array in tensors.items()
            }
            assert found == expected["tensors"]
    assert tfless.verify(path).ok


@pytest.mark.parametrize(("specimen", "count"), [("gpt2", 148), ("minigo", 333), ("deepconsensus", 217)])
def test_an_index_alone_lists(specimen, count, cli):
    path = CORPUS / f"index-only-{specimen}"
    assert len(cli("ls", path, "--json").json["tensors"]) == len(tfless.verify(path).problems) == count


def test_a_missing_shard_spares_the_other():
    with tfless.open(CORPUS / "missing-shard-t5") as file:
        assert file["global_step"] == 0
        with pytest.raises(errors.MissingFileError, match=r"data-00001-of-00002.*shared/embedding"):
            file.get("shared/embedding")


def test_lfs_pointers_are_named():
    with pytest.raises(errors.DataLossError, match="git lfs pull"):
        tfless.open(CORPUS / "lfs-pointers-easyrec")


@pytest.mark.parametrize(
    ("specimen", "marks"),
    [
        ("v2-packt-lstm", ["/RMSProp"]),
        ("v1-deepq-karpathy", ["/RMSProp"]),
        ("v2-tflearn-windows", ["/Adam", "_power"]),
        ("v2-cloudml-two-shards", ["/Ftrl", "/Adagrad", "/t_0/Adam", "/Adam", "_power"]),
        ("missing-shard-t5", ["_slot_v"]),
        ("sm-basic-pitch", [".OPTIMIZER_SLOT", "optimizer/"]),
    ],
)
def test_optimizer_state_is_recognised(specimen, marks):
    with tfless.open(CORPUS / specimen) as file:
        expected = [name for name in file if any(mark in name for mark in marks)]
        assert expected
        assert [name for name in file if file.info(name).role == "optimizer"] == expected
