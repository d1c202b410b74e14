"""Times a parametric voice through the Python package, and its export in ONNX Runtime. Needs `pip install .`."""

import argparse
from pathlib import Path

import checkrail
from cases import TEXTS
from prediction_timing import create_session, time_predictors
from processes import temporary_directory
from tables import print_header, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voice", type=Path, help="a run directory")
    voice = checkrail.load(parser.parse_args().voice, device="cpu")
    with temporary_directory() as directory:
        session = create_session(Path(voice.export(directory / "voice.onnx")))

    def speak_with_session(text: str) -> object:
        return [session.run(["audio"], {"tokens": tokens}) for tokens in voice.tokenize(text)]

    print_header("Text", "Time", "Over ONNX Runtime")
    for text in TEXTS.values():
        seconds = time_predictors({"checkrail": voice.speak, "onnxruntime": speak_with_session}, text)
        speedup = seconds["onnxruntime"] / seconds["checkrail"]
        print_row(f"{len(text)} characters", f"{1e3 * seconds['checkrail']:.0f} ms", f"{speedup:.1f}x")


if __name__ == "__main__":
    main()
