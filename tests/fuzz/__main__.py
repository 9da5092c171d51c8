"""Run one harness under atheris: `python -m tests.fuzz TARGET CORPUS_FOLDER [libFuzzer's options]`."""

import importlib
import sys
from pathlib import Path

import atheris

target, corpus, *options = sys.argv[1:]
with atheris.instrument_imports(include=["sandbox_kernel"], enable_loader_override=False):
    harness = importlib.import_module(f"tests.fuzz.{target}")
atheris.enabled_hooks.add("RegEx")

Path(corpus).mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(harness.seeds()):
    Path(corpus, f"seed-{number}").write_bytes(seed)


def check(data: bytes) -> None:
    harness.check(data)


atheris.Setup([sys.argv[0], corpus, *options], check)
atheris.Fuzz()
