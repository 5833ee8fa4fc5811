import os
from pathlib import Path

import pytest

import metaprobe as mp
from metaprobe.data.readers.records import numbered, tabulate
from metaprobe.grading import code
from metaprobe.grading.execute import passes
from tests.scripted import scripted

pytestmark = pytest.mark.skipif(os.name != "posix", reason="limits need POSIX")


@pytest.mark.parametrize(
    "program",
    [
        "assert 1 == 2",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import time; time.sleep(60)",
        "while True: print('x' * 10000)",
        "open('big', 'wb', buffering=0).write(bytes(2**20)); open('big', 'ab', buffering=0).write(b'1')",
        "x = bytearray(2**31)",
        "input()",
    ],
)
def test_what_fails_exits_early_or_passes_a_limit_has_not_passed(program):
    assert not passes(program, seconds=1)


def test_it_runs_in_a_folder_that_goes_away_and_sees_no_variable_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert passes(
        f"import os; assert 'HF_TOKEN' not in os.environ; open({str(tmp_path / 'x')!r}, 'w').write(os.getcwd())"
    )
    assert not Path((tmp_path / "x").read_text()).exists()


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("    return math.floor(x / 2)", True),
        ("Here it is:\n```python\ndef half(x):\n    return x // 2\n```\nDone.", True),
        ("def half(x):\n    return x / 2", False),
        ("", False),
    ],
)
def test_humaneval_takes_a_body_or_a_whole_function(reply, right):
    row = {"prompt": 'import math\ndef half(x):\n    """Round down."""\n', "entry_point": "half"}
    row["test"] = "def check(f):\n    assert f(5) == 2\n"
    (item,) = code.read_code(tabulate("f", "f", numbered([row])))
    assert code.run_tests(reply, list(item.answers)) is right


def test_mbpp_is_graded_by_all_its_tests():
    rows = [
        {
            "prompt": f"Add {n}.",
            "test_imports": ["import math"],
            "test_list": [f"assert f(0) == {n}", f"assert math.isclose(f(2), {n + 2})"],
        }
        for n in range(6)
    ]

    def script(chat):
        return (
            "50%"
            if "percentage" in chat.system
            else f"def f(x): return {chat.last[4]}" + " + x" * (chat.last[4] in "01")
        )

    result = mp.study("confidence", scripted(script), rows, allow_code_execution=True, scales="numbers")
    assert result.items.label.tolist() == [True, True, False, False, False, False]
