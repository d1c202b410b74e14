"""Times `checkrail check` against a Pillow script that decodes the same images on the same cores."""

import argparse
import json
import os
import sys
from multiprocessing import Pool
from pathlib import Path

from cases import write_yolo_dataset
from PIL import Image
from processes import CHECKRAIL, build_checkrail, measure_command, temporary_directory
from tables import print_header, print_row


def decode_image(path: Path) -> None:
    with Image.open(path) as image:
        image.load()


def decode_directory(directory: Path) -> None:
    with Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(decode_image, [path for path in directory.iterdir() if path.suffix != ".txt"], chunksize=32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000, 100_000], help="data set sizes")
    parser.add_argument("--pillow-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.pillow_only:
        decode_directory(arguments.image_directory)
        return
    build_checkrail()
    print_header("Images", "checkrail", "Pillow", "Speed-up", "Peak memory")
    for image_count in arguments.counts:
        with temporary_directory() as dataset:
            write_yolo_dataset(sorted(arguments.image_directory.iterdir()), image_count, dataset)
            checkrail = measure_command(CHECKRAIL, "check", dataset, "--json")
            if (accepted_count := json.loads(checkrail.stdout)["images"]) != image_count:
                sys.exit(f"checkrail must accept all {image_count} images for a fair comparison, got {accepted_count}")
            pillow = measure_command(sys.executable, __file__, dataset, "--pillow-only")
            times = [f"{measurement.seconds:.2f} s" for measurement in (checkrail, pillow)]
            speedup = pillow.seconds / checkrail.seconds
            print_row(f"{image_count:,}", *times, f"{speedup:.2f}x", f"{checkrail.peak_rss_gib:.2f} GiB")


if __name__ == "__main__":
    main()
