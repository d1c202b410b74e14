"""The Python package, and a run's event files in TensorBoard."""

import importlib
import io
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy
import onnxruntime
import pytest
import soundfile
from binaries import RELEASE_DIRECTORY, ROOT
from outputs import read_metrics
from PIL import Image
from pycocotools import mask as coco_mask
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

DATASET = ROOT / "tests/fixtures/format-1/data"
IMAGE = DATASET / "0001.png"
DETECTOR_RUN = ROOT / "tests/fixtures/format-1/run"
MASK_DATASET = ROOT / "tests/fixtures/format-4/data"
MASK_IMAGE = MASK_DATASET / "00.png"
MASK_RUN = ROOT / "tests/fixtures/format-4/run"
VOICE_RUN = ROOT / "tests/fixtures/voice-1/run"
TINY_SETTINGS = {"backbone": "mini", "weights": "none", "imgsz": 64, "batch": 2, "threads": 1, "head_width": 32}


@pytest.fixture(scope="module")
def site_packages(run_checkrail, tmp_path_factory):
    """A directory with the files of a wheel. `run_checkrail` builds the extension module."""
    directory = tmp_path_factory.mktemp("site-packages")
    shutil.copytree(ROOT / "python/checkrail", directory / "checkrail")
    shutil.copy(RELEASE_DIRECTORY / "libcheckrail_python.so", directory / "checkrail/_native.abi3.so")
    return directory


@pytest.fixture(scope="module")
def checkrail(site_packages):
    sys.path.insert(0, str(site_packages))
    yield importlib.import_module("checkrail")
    sys.path.remove(str(site_packages))


def test_predictions_match_the_cli(checkrail, run_checkrail):
    model = checkrail.load(DETECTOR_RUN)
    [prediction] = run_checkrail("predict", DETECTOR_RUN, IMAGE, "--conf", 0.01, "--json")
    expected = prediction["boxes"]
    pixels = numpy.array(Image.open(IMAGE))
    inputs = [IMAGE, str(IMAGE), pixels, numpy.asfortranarray(pixels), Image.open(IMAGE)]
    for result in [*model.predict(inputs, conf=0.01), *model.predict(pixels, conf=0.01)]:
        assert result.labels == [detection["label"] for detection in expected] != []
        assert numpy.allclose(result.boxes, [detection["box"] for detection in expected])
        assert numpy.allclose(result.scores, [detection["score"] for detection in expected])
    palette_image = Image.open(IMAGE).quantize()
    results = [model.predict(image, conf=0.01)[0] for image in (palette_image, palette_image.convert("RGB"))]
    assert numpy.array_equal(results[0].scores, results[1].scores)
    assert model.predict(pixels[:, :, 0], conf=1)[0].boxes.shape == (0, 4)
    assert [model.eval(DATASET)] == run_checkrail("eval", DETECTOR_RUN, DATASET, "--json")


def test_a_hub_name_loads_a_pretrained_detector(checkrail, run_checkrail, data_root, tmp_path):
    # A strip is resized to the fewest pixels.
    path = tmp_path / "strip.png"
    Image.open(data_root / "voc100/images/2007_000129.jpg").crop((0, 30, 334, 100)).save(path)
    [prediction] = run_checkrail("predict", "facebook/detr-resnet-50", path, "--json")
    [result] = checkrail.load("facebook/detr-resnet-50").predict(path)
    assert result.labels == [detection["label"] for detection in prediction["boxes"]] and "person" in result.labels
    assert numpy.allclose(result.boxes, [detection["box"] for detection in prediction["boxes"]])


def test_a_model_predicts_before_and_after_fork(site_packages):
    script = f"""import checkrail, os, sys
model = checkrail.load({str(DETECTOR_RUN)!r})
count_detections = lambda: len(model.predict({str(IMAGE)!r}, conf=0.01)[0].labels)
expected = count_detections()
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else count_detections() != expected)"""
    subprocess.run([sys.executable, "-c", script], cwd=site_packages, check=True, timeout=60)


def test_check_train_resume_and_export(checkrail, tmp_path):
    result = checkrail.check(DATASET, report=tmp_path / "page.html", **TINY_SETTINGS)
    assert result.ok and result.counts["images"] == 6 and "Ready to train" in (tmp_path / "page.html").read_text()
    checkrail.train(DATASET, steps=numpy.int64(2), out=tmp_path / "run", freeze="conv1", **TINY_SETTINGS)
    model = checkrail.train(resume=tmp_path / "run", steps=3)
    assert model.classes == result.counts["classes"]
    assert read_metrics(model.path)[-1]["step"] == 3
    assert model.export(tmp_path / "model.onnx").stat().st_size > 10_000


def test_a_users_file_needs_overwrite_and_an_input_is_never_replaced(checkrail, tmp_path):
    detector = checkrail.load(DETECTOR_RUN)
    voice = checkrail.load(VOICE_RUN)
    writers = {
        "model.onnx": detector.export,
        "speech.wav": lambda path, **options: voice.speak("abba", out=path, **options),
        "page.html": lambda path, **options: checkrail.check(DATASET, report=path, **options, **TINY_SETTINGS),
    }
    for name, write_file in writers.items():
        (tmp_path / name).write_text("the user's")
        with pytest.raises(checkrail.FileError, match="overwrite=True"):
            write_file(tmp_path / name)
        write_file(tmp_path / name, overwrite=True)
        write_file(tmp_path / name)
        assert (tmp_path / name).stat().st_size > 100
    (tmp_path / "link.onnx").symlink_to(DETECTOR_RUN / "best.safetensors")
    with pytest.raises(checkrail.FileError, match="input") as raised:
        detector.export(tmp_path / "link.onnx", overwrite=True)
    assert raised.value.finding.code == "cannot-write" and (tmp_path / "link.onnx").is_symlink()


def test_the_detection_limit_warns_once_for_many_images(checkrail):
    model = checkrail.load(DETECTOR_RUN)
    with pytest.warns(checkrail.CheckrailWarning, match=r"\b69\b.*max_det") as warnings:
        results = model.predict([IMAGE] * 70, conf=0, max_det=2)
    assert len(warnings) == 1 and {len(result.labels) for result in results} == {2}
    assert model.eval(DATASET, max_det=500)["max_detections"] == 500


def test_speak(checkrail, tmp_path):
    voice = checkrail.load(VOICE_RUN)
    with pytest.raises(checkrail.CheckrailError, match="`7`") as raised:
        voice.speak("abbabba7")
    assert raised.value.finding.code == "unknown-symbol"
    with pytest.warns(checkrail.CheckrailWarning, match="`!`"):
        speech = voice.speak("abbabba!", out=tmp_path / "speech.wav")
    samples, sample_rate = soundfile.read(tmp_path / "speech.wav")
    assert sample_rate == speech.sample_rate and len(samples) > 0
    assert numpy.allclose(samples, speech.samples, atol=1e-4)
    with pytest.raises(checkrail.CheckrailError) as raised:
        voice.predict("a.jpg")
    assert raised.value.finding.code == "weights-mismatch"


def test_a_parametric_voice_has_a_speed_and_exports(checkrail, tmp_path):
    voice = checkrail.load(ROOT / "tests/fixtures/voice-5/run", precision="f32")
    samples = voice.speak("abba").samples
    assert len(voice.speak("abba", speed=0.5).samples) > 1.5 * len(samples)
    [tokens] = voice.tokenize("abba")
    session = onnxruntime.InferenceSession(voice.export(tmp_path / "voice.onnx"))
    [audio] = session.run(["audio"], {"tokens": tokens})
    assert numpy.allclose(audio, samples, atol=1e-3 * abs(samples).max())


def test_exceptions_have_standard_types_and_findings(checkrail, tmp_path):
    with pytest.raises(ValueError, match="epochs") as raised:
        checkrail.train(DATASET, epoch=3)
    assert pickle.loads(pickle.dumps(raised.value)).finding.code == "unknown-setting"
    with pytest.raises(OSError, match="nonexistent"):
        checkrail.load(tmp_path / "nonexistent.safetensors")
    model = checkrail.load(DETECTOR_RUN)
    with pytest.raises(ValueError, match="float64"):
        model.predict(numpy.zeros((8, 8, 3)))
    with pytest.raises(checkrail.CheckrailError) as raised:
        model.predict(numpy.zeros((0, 8, 3), numpy.uint8))
    assert raised.value.finding.code == "unreadable-image"
    assert [finding.level for finding in checkrail.check(tmp_path).findings] == ["error"]


def interrupt_after_first_step(run_directory):
    deadline = time.monotonic() + 120
    metrics_path = run_directory / "metrics.jsonl"
    while not (metrics_path.exists() and metrics_path.stat().st_size):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)


def test_training_releases_the_gil_and_saves_on_sigint(checkrail, run_checkrail, tmp_path):
    """The signal comes from a Python thread, which runs only if training releases the GIL."""
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_after_first_step, args=[tmp_path]).start()
    with pytest.raises(KeyboardInterrupt):
        checkrail.train(DATASET, time="100s", out=tmp_path, **TINY_SETTINGS)
    [listing] = run_checkrail("inspect", tmp_path / "last.safetensors", "--json")
    assert listing["description"]["step"] > 0 and "Stopped" in (tmp_path / "report.html").read_text()


def test_the_package_runs_the_cli(site_packages):
    command = [sys.executable, "-m", "checkrail", "inspect", "nonexistent"]
    completed = subprocess.run(command, cwd=site_packages, capture_output=True)
    assert completed.returncode == 1 and b"nonexistent" in completed.stderr


def test_tensorboard_reads_a_run_resumed_from_an_earlier_checkpoint(run_checkrail, tmp_path, tmp_path_factory):
    val_directory = tmp_path_factory.mktemp("val")
    noise = numpy.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=numpy.uint8)
    Image.fromarray(noise).save(val_directory / "noise.png")
    (val_directory / "boxes.txt").write_text("noise.png,5,5,30,30,disc\n")
    flags = [f"--set={key}={value}" for key, value in TINY_SETTINGS.items()]
    run_checkrail("train", DATASET, *flags, "--val", val_directory, "--steps", 3, "--out", tmp_path)
    earlier_checkpoint = (tmp_path / "last.safetensors").read_bytes()
    run_checkrail("train", "--resume", tmp_path, "--steps", 9)
    (tmp_path / "last.safetensors").write_bytes(earlier_checkpoint)
    run_checkrail("train", "--resume", tmp_path, "--steps", 6)
    events = EventAccumulator(str(tmp_path)).Reload()
    metrics = read_metrics(tmp_path)
    expected_scalars = {
        "loss": [(entry["step"], entry["loss"]) for entry in metrics if "loss" in entry],
        "losses/box": [(entry["step"], entry["losses"]["box"]) for entry in metrics if "loss" in entry],
        "val/ap50": [(entry["step"], entry["val"]["ap50"]) for entry in metrics if "val" in entry],
    }
    for tag, expected in expected_scalars.items():
        assert expected and numpy.allclose([(event.step, event.value) for event in events.Scalars(tag)], expected)


def test_a_result_draws_itself_and_converts_to_supervision(checkrail, run_checkrail, tmp_path):
    model = checkrail.load(MASK_RUN)
    [prediction] = run_checkrail("predict", MASK_RUN, MASK_IMAGE, "--conf", 0.1, "--json", "--draw", tmp_path)
    expected_drawing = numpy.array(Image.open(tmp_path / MASK_IMAGE.name))
    expected_masks = [coco_mask.decode(detection["segmentation"]) for detection in prediction["boxes"]]
    for result in model.predict([MASK_IMAGE, numpy.array(Image.open(MASK_IMAGE))], conf=0.1):
        assert (result.plot() == expected_drawing).all()
        assert (numpy.array(Image.open(io.BytesIO(result._repr_png_()))) == expected_drawing).all()
        assert result.polygons[0].tolist() == prediction["boxes"][0]["polygon"]
        detections = pickle.loads(pickle.dumps(result)).to_supervision()
        assert detections.mask.any() and (detections.mask == expected_masks).all()
        assert detections.data["class_name"].tolist() == [model.classes[index] for index in detections.class_id]
    assert len(model.predict(MASK_IMAGE, conf=1)[0].to_supervision()) == 0
    [result] = model.predict(MASK_IMAGE, conf=0, classes=1, imgsz=96, iou=0.3)
    assert set(result.labels) == {model.classes[1]}


def test_a_video_streams_with_tracks(checkrail, run_checkrail, tmp_path):
    video = tmp_path / "still.mkv"
    subprocess.run(["ffmpeg", "-v", "error", "-loop", "1", "-i", MASK_IMAGE, "-frames", "40", video], check=True)
    model = checkrail.load(MASK_RUN)
    expected = run_checkrail("predict", MASK_RUN, video, "--conf", 0.1, "--track", "--json")
    results = model.predict(video, conf=0.1, track=True)
    assert [result.frame for result in results] == list(range(40))
    assert results[-1].track_ids.tolist() == [detection["track_id"] for detection in expected[-1]["boxes"]] != []
    with pytest.raises(ValueError, match="stream=True"):
        results[0].plot()
    stream = model.predict(video, conf=0.1, stream=True, draw=tmp_path / "drawn")
    frame = next(stream).plot()
    stream.close()
    assert 0 < len(model.predict(tmp_path / "drawn/still.mp4")) < 40
    first, second = model.predict(iter([frame, frame]), conf=0.1, stream=True, track=True)
    assert first.track_ids.tolist() == second.track_ids.tolist() != []


def test_training_reports_progress_and_stops_on_its_exception(checkrail, tmp_path):
    records = []
    model = checkrail.train(MASK_DATASET, steps=4, out=tmp_path / "first", progress=records.append, **TINY_SETTINGS)
    assert [record["progress"] for record in records if "loss" in record] == [0.25, 0.5, 0.75, 1]
    assert records[-1]["val"]["conf"] == model.conf == model.eval()["conf"]
    with pytest.raises(ZeroDivisionError):
        checkrail.train(MASK_DATASET, time="100s", out=tmp_path / "second", progress=lambda _: 1 / 0, **TINY_SETTINGS)
    assert "time" in checkrail.compare(tmp_path / "first", tmp_path / "second")["settings"]


def test_convert_audit_and_results_match_the_cli(checkrail, run_checkrail, tmp_path):
    converted = checkrail.convert(MASK_DATASET, format="coco", out=tmp_path / "coco")
    issues = checkrail.load(MASK_RUN).audit(converted, report=tmp_path / "audit.html")
    assert issues == run_checkrail("audit", MASK_RUN, converted, "--json")[0]["issues"]
    run_checkrail("predict", MASK_RUN, MASK_DATASET, "--coco", tmp_path / "results.json")
    [expected] = run_checkrail("eval", tmp_path / "results.json", MASK_DATASET, "--json")
    assert checkrail.eval_results(tmp_path / "results.json", MASK_DATASET) == expected and expected["ap50"] > 0
