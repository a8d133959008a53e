"""`tfless run` and `install_as_tensorflow`. Each test has its own process, as they change `sys.meta_path`."""

import textwrap

from support import ROOT, run_python

MODEL = str(ROOT / "examples/tiny-gpt/model.ckpt-10")


def run(folder, script, *arguments):
    (folder / "script.py").write_text(textwrap.dedent(script))
    return run_python("-m", "tfless", "run", folder / "script.py", *arguments)


def test_every_spelling(tmp_path):
    done = run(
        tmp_path,
        """
        import importlib.util, pickle, sys
        import tensorflow as tf, tensorflow.compat.v1.train as train, tensorflow.compat.v2 as tf2
        from tensorflow.compat import v1
        from tensorflow.errors import NotFoundError
        from tensorflow.python import pywrap_tensorflow
        from tensorflow.python.tools.inspect_checkpoint import print_tensors_in_checkpoint_file
        from tensorflow.python.training import py_checkpoint_reader

        path = sys.argv[1]
        v1.disable_v2_behavior(), v1.disable_eager_execution(), tf.config.set_visible_devices([], "GPU")
        tf.get_logger().setLevel("ERROR"), v1.logging.set_verbosity(v1.logging.INFO), v1.logging.info("%d", 7)
        assert tf.__version__.startswith("2.") and importlib.util.find_spec("tensorflow")
        assert train.checkpoint_exists(path) and tf.io.gfile.exists(path + ".index")
        assert not tf.gfile.Exists(path)
        assert tf.contrib.framework.list_variables(path) == tf2.train.list_variables(path) != []
        assert tf.compat.as_str(b"a") == "a" and tf.compat.as_bytes("a") == b"a"
        for module in (train, pywrap_tensorflow, py_checkpoint_reader):
            with tf.device("/cpu:0"):
                reader = module.NewCheckpointReader(path)
            assert reader.get_variable_to_dtype_map()["model/wte"] == tf.float32
            assert reader._HasTensor(b"model/wte")
        try:
            reader.get_tensor("absent")
        except tf.errors.OutOfRangeError:
            raise
        except NotFoundError as error:
            assert isinstance(pickle.loads(pickle.dumps(error)), v1.errors.NotFoundError)
            print_tensors_in_checkpoint_file(path, "model/wte", False)
        # As einops asks of any array, once it sees the module.
        assert not isinstance(reader.get_tensor("model/wte"), (tf.Tensor, tf.Variable))
        assert not hasattr(tf, "keras")
        """,
        MODEL,
    )
    assert (done.returncode, done.stderr) == (0, "INFO:tensorflow:7\n")
    assert done.stdout.startswith("tensor: model/wte (float32)")


def test_what_would_compute_says_why_not(tmp_path):
    done = run(
        tmp_path,
        """
        import tensorflow as tf
        for code in ("tf.Variable(1)", "tf.train.Saver", "import tensorflow.nn", "from tensorflow import nn"):
            try:
                exec(code)
            except Exception as error:
                print(error)
        tf.matmul
        """,
    )
    assert done.stdout.count("does not build or run models") == 4
    assert done.returncode == 1 and "tensorflow.matmul is not available" in done.stderr
    assert "script.py" in done.stderr and "runpy" not in done.stderr


def test_it_runs_as_python_would(tmp_path):
    (tmp_path / "beside.py").write_text("import sys, tensorflow\nprint(__name__, sys.argv[1:])")
    done = run(tmp_path, "import beside; raise SystemExit(7)", "-m", "--help")
    assert (done.returncode, done.stdout) == (7, "beside ['-m', '--help']\n")
    done = run_python("-m", "tfless", "run", "-m", "beside", "--json", "--", "x", cwd=tmp_path)
    assert done.stdout == "__main__ ['--json', '--', 'x']\n"
    done = run_python("-m", "tfless", "run", tmp_path / "absent.py")
    assert done.returncode == 2 and "no such script" in done.stderr


def test_installing_twice_and_too_late():
    install = "import sys, tfless; tfless.install_as_tensorflow(); "
    assert run_python("-c", f"{install} import tensorflow; {install}").returncode == 0
    done = run_python("-c", f"import sys; sys.modules['tensorflow'] = sys; {install}")
    assert "imported already" in done.stderr
