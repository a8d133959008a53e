import json
import pickle

import pytest

from tfless import errors
from tfless.compat import gfile


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    if request.param == "local":
        return tmp_path.as_posix()
    pytest.importorskip("fsspec")
    return f"memory://{tmp_path.name}"


def test_reading_and_writing(folder):
    path = f"{folder}/vocab.txt"
    gfile.GFile(path, "w").write('["é",\r\n2]')
    assert gfile.GFile(path).readlines() == ['["é",\n', "2]"]
    assert json.load(gfile.GFile(path)) == ["é", 2]
    with gfile.GFile(path, "wb") as file:
        pickle.dump({"a": 1}, file)
    with gfile.GFile(path, "rb") as file:
        assert pickle.load(file) == {"a": 1} and file.tell() == file.size() == gfile.stat(path).length
    with pytest.raises(errors.NotFoundError):
        gfile.GFile(f"{folder}/absent").read()


def test_folders(folder):
    gfile.makedirs(f"{folder}/run")
    gfile.GFile(f"{folder}/run/a.index", "w").write("a")
    gfile.copy(f"{folder}/run/a.index", f"{folder}/run/b")
    with pytest.raises(errors.AlreadyExistsError):
        gfile.rename(f"{folder}/run/b", f"{folder}/run/a.index")
    gfile.rename(f"{folder}/run/b", f"{folder}/run/c.index")
    gfile.copy(f"{folder}/run/c.index", f"{folder}/run/c.index", overwrite=True)
    assert gfile.GFile(f"{folder}/run/c.index").read() == "a"
    assert gfile.glob(f"{folder}/r*/*.index") == [f"{folder}/run/a.index", f"{folder}/run/c.index"]
    assert [entry[1:] for entry in gfile.walk(folder)] == [(["run"], []), ([], ["a.index", "c.index"])]
    with pytest.raises(errors.InvalidArgumentError, match="rmtree"):
        gfile.remove(f"{folder}/run")
    gfile.rmtree(f"{folder}/run")
    assert not gfile.exists(f"{folder}/run/a.index")
    with pytest.raises(errors.NotFoundError):
        gfile.listdir(f"{folder}/run")
