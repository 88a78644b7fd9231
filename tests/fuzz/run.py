"""Fuzzes parsers with atheris (`pip install atheris`), outside CI.

    nice -n 19 python -m tests.fuzz.run FOLDER NAME [--seconds 600]
    python -m tests.fuzz.run FOLDER NAME --replay FOLDER/NAME/findings/FILE

FOLDER keeps each harness's seeds, corpus and findings, so a second run goes on from the first.
Seconds are of CPU time. A run goes on after a finding, and keeps one input for each place.
"""

import argparse
import importlib
import json
import logging
import os
import random
import sys
import time
import traceback
from pathlib import Path

from tests.fuzz.harness import NAMES, mutate_json

MAX_MEGABYTES = 2048
MAX_SECONDS_AN_INPUT = 3


def load(name, folder):
    return importlib.import_module(f"tests.fuzz.{name}").Harness(folder)


class Campaign:
    def __init__(self, harness, folder, seconds, wall_seconds):
        self.harness, self.folder = harness, folder
        self.seconds, self.wall_seconds = seconds, wall_seconds
        self.cpu, self.wall = time.process_time(), time.monotonic()
        self.executions, self.found = 0, set()

    def __call__(self, data):
        began = time.process_time()
        try:
            self.harness(data)
            assert time.process_time() - began < MAX_SECONDS_AN_INPUT, "it is slow"
        except Exception as error:
            self.keep(data, error)
        self.executions += 1
        cpu, wall = time.process_time() - self.cpu, time.monotonic() - self.wall
        if cpu >= self.seconds or wall >= self.wall_seconds:
            totals = {"cpu": round(cpu), "wall": round(wall), "executions": self.executions}
            with (self.folder / "runs.jsonl").open("a") as file:
                print(json.dumps(totals | {"findings": sorted(self.found)}), file=file)
            print(totals, *sorted(self.found), sep="\n", flush=True)
            os._exit(bool(self.found))  # libFuzzer never returns

    def keep(self, data, error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        name = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if name not in self.found:
            self.found.add(name)
            (self.folder / "findings" / name).write_bytes(data)
            (self.folder / "findings" / f"{name}.txt").write_text(
                "".join(traceback.format_exception(error)), errors="backslashreplace"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--wall-seconds", type=float, default=float("inf"))
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()
    folder = options.folder.absolute() / options.name
    os.environ["OTEL_WITNESS_HOME"] = str(folder / "home")
    logging.disable(logging.WARNING)
    os.fsync = os.fdatasync = lambda fd: None  # nothing here has to survive, and syncs are slow
    for inner in "corpus", "findings":
        (folder / inner).mkdir(parents=True, exist_ok=True)
    if options.replay:
        return load(options.name, folder)(options.replay.read_bytes())

    import atheris

    def mutate(data, max_size, seed):
        if seed % 2 and b'":' in data:
            return mutate_json(data, random.Random(seed))[:max_size]
        return atheris.Mutate(data, max_size)

    with atheris.instrument_imports(include=["otel_witness"]):  # most of it is imported lazily
        harness = load(options.name, folder)
        for number, seed in enumerate(harness.seeds):
            (folder / "corpus" / f"seed-{number}").write_bytes(seed)
            harness(seed)
        words = ("".join(f"\\x{byte:02x}" for byte in word) for word in harness.words)
        (folder / "words").write_text("".join(f'"{word}"\n' for word in words))
        flags = [
            f"-max_len={2 * max(map(len, harness.seeds)) + 4096}",
            f"-rss_limit_mb={MAX_MEGABYTES}",
            "-timeout=300",
            f"-dict={folder}/words",
            f"-artifact_prefix={folder}/findings/",
        ]
        campaign = Campaign(harness, folder, options.seconds, options.wall_seconds)
        atheris.Setup(
            [sys.argv[0], *flags, str(folder / "corpus")], campaign, custom_mutator=mutate
        )
        return atheris.Fuzz()


if __name__ == "__main__":
    main()
