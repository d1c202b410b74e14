"""Prediction on videos and streams, through the real ffmpeg."""

import json
import signal
import socket
import subprocess
import threading

import numpy
import pytest
from binaries import CHECKRAIL
from PIL import Image, ImageDraw

FRAME_COUNT = 50
SIDE = 24


def list_disc_corners(frame_index):
    """Two discs of one color that cross in the middle of the video."""
    return [(4 + 2 * frame_index, 16), (102 - 2 * frame_index, 24)]


def draw_discs(corners, seed):
    image = Image.fromarray(numpy.random.default_rng(seed).integers(30, 50, (64, 131, 3), numpy.uint8))
    for x, y in corners:
        ImageDraw.Draw(image).ellipse([x, y, x + SIDE - 1, y + SIDE - 1], fill=(230, 200, 120))
    return image


def run_ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], check=True)


def probe_video(path):
    command = ["ffprobe", "-v", "error", "-count_frames", "-show_streams", "-of", "json", path]
    return json.loads(subprocess.check_output(command))["streams"][0]


@pytest.fixture(scope="module")
def directory(run_checkrail, tmp_path_factory):
    """It has the run `run`, the images `frames`, and their lossless video `discs.mkv`."""
    root = tmp_path_factory.mktemp("video")
    for name in ["data", "frames"]:
        (root / name).mkdir()
    rows = []
    for index in range(100):
        corners = numpy.random.default_rng(index).integers([0, 0], [131 - SIDE, 64 - SIDE], (2, 2)).tolist()
        draw_discs(corners, index).save(root / f"data/{index}.png")
        rows += [f"{index}.png,{x},{y},{x + SIDE},{y + SIDE},disc\n" for x, y in corners]
    (root / "data/boxes.txt").write_text("".join(rows))
    flags = ["--backbone", "mini", "--weights", "none", "--imgsz", 131, "--steps", 200, "--batch", 2]
    run_checkrail("train", root / "data", *flags, "--out", root / "run")
    for index in range(FRAME_COUNT):
        draw_discs(list_disc_corners(index), index).save(root / f"frames/{index:02}.png")
    run_ffmpeg("-framerate", 12, "-i", root / "frames/%02d.png", "-c:v", "ffv1", root / "discs.mkv")
    return root


def test_a_video_gives_the_results_of_its_frames(run_checkrail, directory, tmp_path):
    expected = run_checkrail("predict", directory / "run", directory / "frames", "--json")
    outputs = ["--draw", tmp_path / "drawn", "--labels", tmp_path / "labels", "--format", "coco"]
    actual = run_checkrail("predict", directory / "run", directory / "discs.mkv", "--json", *outputs)
    assert [line["frame"] for line in actual] == list(range(FRAME_COUNT))
    assert [line["boxes"] for line in actual] == [line["boxes"] for line in expected]
    stream = probe_video(tmp_path / "drawn/discs.mp4")
    assert (stream["nb_read_frames"], stream["r_frame_rate"], stream["width"]) == (str(FRAME_COUNT), "12/1", 132)
    assert (tmp_path / "labels/images/default/discs_000049.jpg").is_file()


def test_tracks_keep_their_ids_when_objects_cross(run_checkrail, directory):
    lines = run_checkrail("predict", directory / "run", directory / "discs.mkv", "--track", "--json")
    ids = [set(), set()]
    for index in [*range(18), *range(32, FRAME_COUNT)]:
        for disc_ids, corner in zip(ids, list_disc_corners(index), strict=True):
            [match] = [entry for entry in lines[index]["boxes"] if numpy.allclose(entry["box"][:2], corner, atol=5)]
            disc_ids.add(match["track_id"])
    assert sorted(map(list, ids)) == [[1], [2]]


def test_tracking_reads_numbered_images_in_numeric_order(run_checkrail, directory, tmp_path):
    for index, path in enumerate(sorted((directory / "frames").iterdir())[:12]):
        (tmp_path / f"frame{index}.png").symlink_to(path)
    lines = run_checkrail("predict", directory / "run", tmp_path, "--track", "--json")
    assert [line["image"] for line in lines] == [str(tmp_path / f"frame{index}.png") for index in range(12)]


def test_a_variable_frame_rate_is_no_damage(run_checkrail, directory, tmp_path):
    timing = ["-vf", "settb=1/1000,setpts='N*83-eq(mod(N,7),3)*80'", "-fps_mode", "passthrough"]
    run_ffmpeg("-i", directory / "discs.mkv", *timing, "-enc_time_base", "1/1000", "-c", "ffv1", tmp_path / "phone.mkv")
    assert len(run_checkrail("predict", directory / "run", tmp_path / "phone.mkv", "--json")) == FRAME_COUNT


def test_an_image_with_the_name_of_a_frame_is_refused(run_checkrail, directory, tmp_path):
    draw_discs([], 0).save(tmp_path / "discs_000003.png")
    sources = [directory / "discs.mkv", tmp_path / "discs_000003.png"]
    error = run_checkrail("predict", directory / "run", *sources, "--yolo", tmp_path / "out", expected_status=1)
    assert "name of a video frame" in error


@pytest.mark.parametrize("extension", ["mkv", "mp4", "avi"])
def test_a_truncated_video_gives_its_good_frames_and_status_1(run_checkrail, directory, tmp_path, extension):
    path = tmp_path / f"cut: short.{extension}"
    run_ffmpeg("-i", directory / "discs.mkv", "-s", "132x64", "-g", 1, "-movflags", "faststart", f"file:{path}")
    path.write_bytes(path.read_bytes()[: 2 * path.stat().st_size // 3])
    lines = run_checkrail("predict", directory / "run", path, "--json", "--draw", tmp_path / "out", expected_status=1)
    assert 10 < len(lines) < FRAME_COUNT
    assert probe_video(tmp_path / "out/cut: short.mp4")["nb_read_frames"] == str(len(lines))
    assert "damaged-video" in run_checkrail("predict", directory / "run", path, expected_status=1)
    path.write_text("not a video")
    assert "unreadable-video" in run_checkrail("predict", directory / "run", path, expected_status=1)


def test_ctrl_c_on_a_stream_completes_its_drawing(run_checkrail, directory, tmp_path):
    run_ffmpeg("-stream_loop", 9, "-i", directory / "discs.mkv", "-c", "copy", tmp_path / "long.nut")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://user:secret@127.0.0.1:{server.getsockname()[1]}"
        command = [CHECKRAIL, "predict", directory / "run", url, "--json", "--draw", tmp_path / "out"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            server.settimeout(60)
            # The connection stays open, as a camera's does.
            with server.accept()[0] as connection:
                content = (tmp_path / "long.nut").read_bytes()[:400_000]
                threading.Thread(target=connection.sendall, args=[content], daemon=True).start()
                lines = [process.stdout.readline() for _ in range(5)]
                process.send_signal(signal.SIGINT)
                lines += process.stdout.readlines()
        assert "--overwrite" in run_checkrail(*command[1:4], "--draw", tmp_path / "out", expected_status=1)
    assert process.returncode == 130 and "secret" not in "".join(lines)
    assert probe_video(tmp_path / "out/stream.mp4")["nb_read_frames"] == str(len(lines))
