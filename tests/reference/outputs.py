"""Reads checkrail's run directories and findings."""

import json
import re
import tomllib


def read_config(run_directory):
    return tomllib.loads((run_directory / "config.toml").read_text())


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def read_findings(run_directory):
    return json.loads((run_directory / "findings.json").read_text())


def get_error(report):
    """Returns the only error among the findings of a `check --json` report."""
    [error] = [finding for finding in report["findings"] if finding["level"] == "error"]
    return error


def join_transfer_notes(findings):
    """Returns the messages about loaded weights, whose values JSON has no separate fields for."""
    return "\n".join(finding["message"] for finding in findings if finding["code"] == "transfer")


def parse_loaded_percentage(transfer_notes):
    [percentage] = re.findall(r"(\d+)%", transfer_notes)
    return int(percentage)


def parse_unused_tensor_count(transfer_notes):
    return sum(map(int, re.findall(r"(\d+) tensors?\b", transfer_notes)))
