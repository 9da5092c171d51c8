"""Jupyter's own test suite for kernels."""

import jupyter_kernel_test
import pytest

pytestmark = pytest.mark.slow


class Conformance(jupyter_kernel_test.KernelTests):
    __test__ = False

    kernel_name = "sandboxed-python"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('test', file=sys.stderr)"
    completion_samples = ({"text": "zi", "matches": {"zip"}},)
    complete_code_samples = ("1", "print('hello')", "def f(x):\n  return x * 2\n\n")
    incomplete_code_samples = ("print('''hello", "def f(x):\n  x * 2")
    invalid_code_samples = ("import = 7q",)
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = ({"code": "1 + 2 + 3", "result": "6"},)
    code_display_data = (
        {"code": "from IPython.display import HTML, display; display(HTML('<b>x</b>'))", "mime": "text/html"},
    )
    code_history_pattern = "1?+?2*"
    # Not "range": IPython calls the current session 0 there, and fails that part without a sandbox too.
    supported_history_operations = ("tail", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


@pytest.fixture(scope="module")
def suite(shared_world, engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(shared_world.workspace)
        Conformance.setUpClass()
    if engine == "gvisor":  # Jedi's first parse takes minutes on gVisor's ptrace platform
        Conformance.kc.execute_interactive("%config Completer.use_jedi = False", store_history=False, timeout=60)
    yield Conformance
    Conformance.tearDownClass()


@pytest.mark.parametrize("name", [name for name in dir(Conformance) if name.startswith("test_")])
def test_jupyter_kernel_test(suite, name):
    outcome = suite(name).run()
    assert (outcome.errors, outcome.failures, outcome.testsRun) == ([], [], 1)
    assert {reason for _, reason in outcome.skipped} <= {"History range not supported"}
