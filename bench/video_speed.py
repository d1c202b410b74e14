"""Compares the frame rate of `predict` on a video with that on its decoded frames, and measures a long video's memory.

The video pans across PHOTO. It needs ffmpeg, and the Python package.
"""

import argparse
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import checkrail
import numpy as np
from processes import CHECKRAIL, measure_command, temporary_directory
from tables import print_header, print_row

ROUND_COUNT = 3


def write_video(photo: Path, size: str, frame_count: int, path: Path) -> None:
    width, height = map(int, size.split("x"))
    pan = f"scale={width + 200}:{height},crop={width}:{height}:abs(mod(n\\,400)-200):0,format=yuv420p"
    source = ["-i", str(photo), "-vf", f"loop=-1:1,{pan}", "-frames", str(frame_count)]
    subprocess.run(["ffmpeg", "-v", "error", *source, "-preset", "veryfast", path], check=True)


def compare_frame_rates(run: Path, photo: Path, size: str, frame_count: int, directory: Path) -> None:
    """Both sides run in this process, with the model loaded. Each rate is the best of interleaved rounds."""
    video = directory / f"{size}.mp4"
    write_video(photo, size, frame_count, video)
    width, height = map(int, size.split("x"))
    pixels = subprocess.check_output(["ffmpeg", "-v", "error", "-i", video, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"])
    frames = np.frombuffer(pixels, np.uint8).reshape(-1, height, width, 3)
    model = checkrail.load(run)
    jobs: list[Callable[[], list[checkrail.Result]]] = [
        lambda: model.predict(frames),
        lambda: model.predict(video),
        lambda: model.predict(video, track=True, draw=directory / "drawn"),
    ]
    rates = [0.0] * len(jobs)
    for _ in range(ROUND_COUNT):
        for index, job in enumerate(jobs):
            start_time = time.perf_counter()
            rates[index] = max(rates[index], len(job()) / (time.perf_counter() - start_time))
    print_row(size, f"{rates[0]:.1f}", *(f"{rate:.1f} ({rate / rates[0]:.0%})" for rate in rates[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--sizes", nargs="*", default=["640x480", "1280x720"])
    parser.add_argument("--frames", type=int, default=120, help="the length of the timed videos")
    parser.add_argument("--lengths", nargs="*", type=int, default=[2000, 20_000], help="for the memory, in frames")
    arguments = parser.parse_args()
    with temporary_directory() as directory:
        # This is first, because a child's peak memory starts at its parent's.
        print_header("Frames of 128x96", "Peak memory")
        for length in arguments.lengths:
            video = directory / f"{length}.mp4"
            write_video(arguments.photo, "128x96", length, video)
            flags = ["--imgsz", "64", "--track", "--json", "--draw", directory / "drawn"]
            peak_gib = measure_command(CHECKRAIL, "predict", arguments.run, video, *flags).peak_rss_gib
            print_row(length, f"{1024 * peak_gib:.0f} MiB")
        print_header("Video", "Decoded frames per second", "From the video", "Also tracked and drawn")
        for size in arguments.sizes:
            compare_frame_rates(arguments.run, arguments.photo, size, arguments.frames, directory)


if __name__ == "__main__":
    main()
