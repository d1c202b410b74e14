"""`explain` on public crash reports, and on crashes that are provoked here."""

import inspect
import random
import re
import traceback
from typing import NamedTuple

import pytest
from provoked_crashes import CRASHES


class Frame(NamedTuple):
    file: str
    # None accepts any line.
    line: int | None


# The catalogue was written from the logs of the other two thirds.
HELD_OUT_NAMES = set(random.Random(0).sample([crash.program.__name__ for crash in CRASHES if crash.cause], 16))
EXPECTED_FRAMES = {
    "too-few-regions": Frame("losses.py", 56),
    "no-positives": Frame("training_person_edge.py", None),
    "no-regions": Frame("network.py", 208),
    "no-anchors": Frame("argmax_matcher.py", 169),
    "vocabulary-grew": Frame("train_transfer.py", 171),
}
SHAPE_REPLACEMENTS = {
    "[2,2]": "[7,21]",
    "[32,2]": "[300,21]",
    "[64,8]": "[256,84]",
    "[0,8]": "[0,84]",
    "[1,0]": "[14,0]",
    "[35,128]": "[71,256]",
    "[32,128]": "[64,256]",
}


def capture_traceback(program, directory):
    with pytest.raises(Exception) as raised:  # noqa: B017
        program(directory)
    return "".join(traceback.format_exception(raised.value))


def format_test_id(crash):
    return ("held-out-" if crash.program.__name__ in HELD_OUT_NAMES else "") + crash.program.__name__


def collapse_whitespace(text):
    return " ".join(text.split())


def replace_shapes_and_paths(text):
    for shape, replacement in SHAPE_REPLACEMENTS.items():
        text = text.replace(shape, replacement)
    return re.sub(r"[\w-]+(?=\.py)", lambda name: name[0][::-1], text).replace("/home/user", "D:\\Users\\Ann Lee")


def add_terminal_escapes(text):
    return text.replace(' File "', '\r\n\x1b[31m  File "').replace("\n", "\x1b[0m\n")


@pytest.mark.parametrize("crash", CRASHES, ids=format_test_id)
def test_provoked_crashes(run_checkrail, tmp_path, crash):
    source_lines, first_line = inspect.getsourcelines(crash.program)
    [expected_line] = [first_line + index for index, text in enumerate(source_lines) if "# here" in text]
    log = capture_traceback(crash.program, tmp_path)
    for text in (log, collapse_whitespace(log)):
        (tmp_path / "crash.log").write_text(text)
        [explanation] = run_checkrail("explain", tmp_path / "crash.log", "--json")
        first_cause = next((cause["code"] for cause in explanation["causes"]), None)
        frame = Frame(explanation["frame"]["file"], explanation["frame"]["line"])
        assert first_cause == crash.cause and frame == Frame("provoked_crashes.py", expected_line), explanation


@pytest.mark.parametrize(
    "transform",
    [
        str,
        replace_shapes_and_paths,
        lambda text: collapse_whitespace(replace_shapes_and_paths(text)),
        add_terminal_escapes,
    ],
)
@pytest.mark.parametrize("cause", EXPECTED_FRAMES)
def test_public_crash_reports(run_checkrail, data_root, tmp_path, cause, transform):
    [path] = (data_root.parent / "crash-logs").glob(f"*-{cause}.txt")
    text = transform(path.read_text())
    (tmp_path / "crash.log").write_text(text)
    [explanation] = run_checkrail("explain", tmp_path / "crash.log", "--json")
    assert explanation["causes"][0]["code"] == cause and not explanation["causes"][0]["guess"]
    expected = EXPECTED_FRAMES[cause]
    expected_file = expected.file if expected.file in text else replace_shapes_and_paths(expected.file)
    assert explanation["frame"]["file"] == expected_file
    assert expected.line in (None, explanation["frame"]["line"])
