"""Scores a checkrail voice, a Piper voice or existing audio: word error rate, pitch, predicted MOS and speed.

Does not build checkrail. The metric `mos` needs the package `speechmos`; `--piper` and `speed` need `piper-tts`.
"""

import argparse
import json
import logging
import os
import sys
import time
import wave
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import librosa
import numpy
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from processes import BENCH_DIRECTORY, CHECKRAIL, Process, measure_command, temporary_directory

Waveform = NDArray[numpy.float32]

WHISPER_REPOSITORY = "openai/whisper-small"
PIPER_REPOSITORY = "rhasspy/piper-voices"
PIPER_MODEL = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TEST_SENTENCES = BENCH_DIRECTORY / "voice_sentences/test.txt"
QUALITY_METRICS = ["wer", "pitch", "mos"]

SAMPLE_RATE = 16_000
TARGET_LEVEL_DBFS = -26
# Frames more than this far below the loudest frame do not count toward the level.
ACTIVE_RANGE_DB = 30
WHISPER_WINDOW_SAMPLES = 30 * SAMPLE_RATE
# Silence on each side of a clip. The pause between two packed clips is twice as long.
PADDING_SAMPLES = SAMPLE_RATE // 4
WHISPER_BATCH_SIZE = 10
MAX_TOKENS_PER_SENTENCE = 60
# Whisper's decoder has 448 positions, of which the prompt uses 4.
MAX_TOKENS_PER_WINDOW = 444
SYNTHESIS_THREAD_COUNT = 2
WAV_HEADER_SIZE = 44
WAV_BYTE_RATE_OFFSET = 28
LONG_TEXT_REPETITIONS = 10


@dataclass
class Clip:
    text: str
    waveform: Waveform


@dataclass
class Speed:
    audio_seconds: float
    total_seconds: float
    first_audio_seconds: float

    @property
    def real_time_multiple(self) -> float:
        return self.audio_seconds / self.total_seconds

    def __str__(self) -> str:
        return (
            f"{self.real_time_multiple:.1f}x real time ({self.audio_seconds:.1f} s of audio in "
            f"{self.total_seconds:.2f} s), first audio after {self.first_audio_seconds * 1000:.0f} ms"
        )


def read_lines(path: Path, count: int | None) -> list[str]:
    """Returns `count` evenly spaced non-blank lines, or all of them if `count` is None or exceeds their number."""
    lines = [line.strip() for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]
    if not lines:
        sys.exit(f"{path} has no non-blank lines")
    count = min(count or len(lines), len(lines))
    return [lines[index * len(lines) // count] for index in range(count)]


def normalize_level(waveform: Waveform) -> Waveform:
    """Scales the RMS of the active frames to TARGET_LEVEL_DBFS, or lower if a sample would exceed full scale."""
    if not waveform.any():
        return waveform
    powers = librosa.feature.rms(y=waveform, frame_length=400, hop_length=160)[0] ** 2
    active_rms = numpy.sqrt(powers[powers >= powers.max() * 10 ** (-ACTIVE_RANGE_DB / 10)].mean())
    gain = min(10 ** (TARGET_LEVEL_DBFS / 20) / active_rms, 0.99 / numpy.abs(waveform).max())
    return numpy.asarray(waveform * gain, dtype=numpy.float32)


def load_clips(transcript: Path, count: int | None) -> list[Clip]:
    """Loads the audio of a transcript's NAME|TEXT lines at SAMPLE_RATE, and normalizes its level."""
    audio_directory = transcript.parent / "wavs"
    paths = {path.stem: path for path in audio_directory.glob("*.*")}
    clips = []
    for line in read_lines(transcript, count):
        name, *texts = line.split("|")
        if not texts:
            sys.exit(f"{transcript}: expected NAME|TEXT, found {line!r}")
        if name not in paths:
            sys.exit(f"{audio_directory} has no audio file for {name!r}")
        waveform, _ = librosa.load(paths[name], sr=SAMPLE_RATE)
        if waveform.size == 0:
            sys.exit(f"{paths[name]} has no samples")
        clips.append(Clip(texts[-1], normalize_level(waveform)))
    return clips


def load_piper() -> Any:
    from piper_tts import PiperConfig, PiperVoice

    # The model samples noise, so its output is reproducible only with a fixed seed.
    onnxruntime.set_seed(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = SYNTHESIS_THREAD_COUNT
    model_path = hf_hub_download(PIPER_REPOSITORY, PIPER_MODEL)
    config_path = Path(hf_hub_download(PIPER_REPOSITORY, f"{PIPER_MODEL}.json"))
    return PiperVoice(
        session=onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"]),
        config=PiperConfig.from_dict(json.loads(config_path.read_text(encoding="utf-8"))),
    )


def synthesize_sentences(sentences: list[str], executable: Path, voice: Path | None, output_directory: Path) -> Path:
    """Writes a WAV file for each sentence, with Piper if `voice` is None. Returns the path of their transcript."""
    (output_directory / "wavs").mkdir(parents=True, exist_ok=True)
    piper = None if voice else load_piper()
    lines = []
    for index, sentence in enumerate(sentences):
        path = output_directory / f"wavs/{index:03}.wav"
        if piper:
            with wave.open(str(path), "wb") as wav_file:
                piper.synthesize_wav(sentence, wav_file)
        else:
            measure_command(executable, "speak", voice, sentence, "--out", path)
        lines.append(f"{path.stem}|{sentence}\n")
    transcript = output_directory / "transcript.txt"
    transcript.write_text("".join(lines), encoding="utf-8")
    return transcript


def compute_edit_distance(hypothesis: list[str], reference: list[str]) -> int:
    row = list(range(len(reference) + 1))
    for word in hypothesis:
        previous_row = row
        row = [previous_row[0] + 1]
        for index, reference_word in enumerate(reference):
            row.append(min(previous_row[index] + (word != reference_word), previous_row[index + 1] + 1, row[index] + 1))
    return row[-1]


def build_windows(clips: list[Clip], pack: bool) -> list[Clip]:
    """Returns Whisper's inputs: one padded clip each, or with `pack` as many consecutive clips as fit."""
    windows: list[Clip] = []
    for clip in clips:
        waveform = numpy.pad(clip.waveform, PADDING_SAMPLES)
        if len(waveform) > WHISPER_WINDOW_SAMPLES:
            print(f"warning: the audio of {clip.text!r} is truncated to Whisper's 30 s window", file=sys.stderr)
        if pack and windows and len(windows[-1].waveform) + len(waveform) <= WHISPER_WINDOW_SAMPLES:
            windows[-1] = Clip(f"{windows[-1].text} {clip.text}", numpy.concatenate([windows[-1].waveform, waveform]))
        else:
            windows.append(Clip(clip.text, waveform))
    return windows


def report_word_error_rate(clips: list[Clip], pack: bool) -> None:
    # These imports take seconds, and no other metric needs them.
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    logging.getLogger("transformers").setLevel(logging.ERROR)
    processor: Any = WhisperProcessor.from_pretrained(WHISPER_REPOSITORY)
    whisper: Any = WhisperForConditionalGeneration.from_pretrained(WHISPER_REPOSITORY)
    windows = build_windows(clips, pack)
    error_count = word_count = 0
    for start in range(0, len(windows), WHISPER_BATCH_SIZE):
        batch = windows[start : start + WHISPER_BATCH_SIZE]
        inputs = processor([window.waveform for window in batch], sampling_rate=SAMPLE_RATE, return_tensors="pt")
        with torch.inference_mode():
            tokens = whisper.generate(
                inputs.input_features,
                language="en",
                task="transcribe",
                do_sample=False,
                num_beams=1,
                max_new_tokens=MAX_TOKENS_PER_WINDOW if pack else MAX_TOKENS_PER_SENTENCE,
            )
        for window, transcription in zip(batch, processor.batch_decode(tokens, skip_special_tokens=True), strict=True):
            reference = processor.tokenizer.normalize(window.text).split()
            distance = compute_edit_distance(processor.tokenizer.normalize(transcription).split(), reference)
            error_count += distance
            word_count += len(reference)
            if distance:
                print(f"  {distance}: {window.text} -> {transcription.strip()}", flush=True)
    label = "packed word error rate" if pack else "word error rate"
    print(f"{label}: {error_count / word_count:.2%} ({error_count} errors in {word_count} words)", flush=True)


def report_pitch(clips: list[Clip]) -> None:
    voiced_pitches: list[float] = []
    for clip in clips:
        pitches, is_voiced, _ = librosa.pyin(clip.waveform, fmin=60, fmax=400, sr=SAMPLE_RATE, frame_length=1024)
        voiced_pitches.extend(pitches[is_voiced])
    median = f"{numpy.median(voiced_pitches):.0f} Hz" if voiced_pitches else "no voiced frames"
    print(f"median pitch: {median}", flush=True)


def report_mos(clips: list[Clip]) -> None:
    from speechmos import dnsmos

    results = [dnsmos.run(clip.waveform, SAMPLE_RATE) for clip in clips]
    for label, key in [("OVRL", "ovrl_mos"), ("P.808", "p808_mos")]:
        scores = numpy.array([result[key] for result in results])
        standard_error = f" (standard error {scores.std(ddof=1) / len(scores) ** 0.5:.2f})" if len(scores) > 1 else ""
        print(f"DNSMOS {label}: {scores.mean():.2f}{standard_error}", flush=True)


def measure_checkrail_speed(command: list[object]) -> Speed:
    """Times a `command` that writes a WAV stream to standard output, from the start of its process."""
    process = Process(*command)
    output = bytearray()
    first_audio_seconds = None
    while chunk := os.read(process.stdout.fileno(), 2**20):
        output += chunk
        if first_audio_seconds is None and len(output) > WAV_HEADER_SIZE:
            first_audio_seconds = time.perf_counter() - process.start_time
    total_seconds = process.wait().seconds
    if first_audio_seconds is None:
        sys.exit(f"`speak` wrote {len(output)} bytes: no samples after the {WAV_HEADER_SIZE}-byte header")
    byte_rate = int.from_bytes(output[WAV_BYTE_RATE_OFFSET : WAV_BYTE_RATE_OFFSET + 4], "little")
    return Speed((len(output) - WAV_HEADER_SIZE) / byte_rate, total_seconds, first_audio_seconds)


def measure_piper_speed(text: str) -> Speed:
    """Excludes the process start, the model load and a warm-up call, which favors Piper."""
    piper = load_piper()
    list(piper.synthesize("This sentence initializes the phonemizer."))
    audio_seconds = 0.0
    chunk_times = []
    start_time = time.perf_counter()
    for chunk in piper.synthesize(text):
        chunk_times.append(time.perf_counter() - start_time)
        audio_seconds += len(chunk.audio_float_array) / chunk.sample_rate
    return Speed(audio_seconds, chunk_times[-1], chunk_times[0])


def measure_peak_rss_mib(command: list[object]) -> float:
    """Starts `command` from a minimal interpreter, because a child's `ru_maxrss` is at least its parent's RSS."""
    script = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(measure_command(sys.executable, "-S", "-c", script, *command).stdout) / 2**10


def report_speed(sentences: list[str], executable: Path, voice: Path | None) -> None:
    """Measures Piper, and `voice` unless it is None, on all the sentences in one call."""
    text = " ".join(sentences)
    piper_speed = measure_piper_speed(text)
    print(f"Piper: {piper_speed}", flush=True)
    if voice is None:
        return
    command = [executable, "speak", voice, "--out", "-", "--device", "cpu", "--threads", SYNTHESIS_THREAD_COUNT]
    speed = measure_checkrail_speed([*command, text])
    print(f"checkrail: {speed}")
    print(
        f"checkrail / Piper: {speed.real_time_multiple / piper_speed.real_time_multiple:.2f}x the speed, "
        f"{speed.first_audio_seconds / piper_speed.first_audio_seconds:.2f}x the time to first audio",
        flush=True,
    )
    peak_rss = measure_peak_rss_mib([*command, text])
    long_peak_rss = measure_peak_rss_mib([*command, " ".join([text] * LONG_TEXT_REPETITIONS)])
    print(
        f"checkrail peak RSS: {peak_rss:.0f} MiB, and {long_peak_rss:.0f} MiB for {LONG_TEXT_REPETITIONS}x the text "
        f"({long_peak_rss / peak_rss:.2f}x)"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--voice", type=Path, help="a checkrail run directory or .safetensors file")
    source.add_argument("--piper", action="store_true", help=f"Piper's {Path(PIPER_MODEL).stem}")
    source.add_argument("--transcript", type=Path, help="existing audio: NAME|TEXT lines, beside a directory `wavs`")
    parser.add_argument("--sentences", type=Path, help=f"one sentence per line (default: {TEST_SENTENCES.name})")
    parser.add_argument("--count", type=int, help="the number of lines to use, evenly spaced (default: all)")
    parser.add_argument("--executable", type=Path, default=CHECKRAIL, help="checkrail (default: the release build)")
    parser.add_argument(
        "--metrics",
        nargs="+",
        choices=[*QUALITY_METRICS, "speed"],
        default=QUALITY_METRICS,
        help="default: all but `speed`, which needs an idle machine and always measures Piper too",
    )
    parser.add_argument("--pack", action="store_true", help="approximate `wer` with several sentences per 30 s window")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep the audio, and a transcript.txt for --transcript")
    arguments = parser.parse_args()
    if arguments.count is not None and arguments.count < 1:
        parser.error(f"--count must be at least 1, not {arguments.count}")
    if arguments.transcript and (arguments.sentences or arguments.out or "speed" in arguments.metrics):
        parser.error("--sentences, --out and the metric `speed` require --voice or --piper")
    for path in [arguments.transcript, arguments.sentences, arguments.voice and arguments.executable]:
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    clips = []
    if arguments.transcript:
        clips = load_clips(arguments.transcript, arguments.count)
    else:
        sentences = read_lines(arguments.sentences or TEST_SENTENCES, arguments.count)
        executable = arguments.executable.absolute()
        if "speed" in arguments.metrics:
            report_speed(sentences, executable, arguments.voice)
        if arguments.out or set(arguments.metrics) & set(QUALITY_METRICS):
            with temporary_directory() as directory:
                transcript = synthesize_sentences(sentences, executable, arguments.voice, arguments.out or directory)
                clips = load_clips(transcript, None)
    if clips:
        print(f"{len(clips)} clips, {sum(len(clip.waveform) for clip in clips) / SAMPLE_RATE:.1f} s", flush=True)
    if "wer" in arguments.metrics:
        report_word_error_rate(clips, arguments.pack)
    if "pitch" in arguments.metrics:
        report_pitch(clips)
    if "mos" in arguments.metrics:
        report_mos(clips)


if __name__ == "__main__":
    main()
