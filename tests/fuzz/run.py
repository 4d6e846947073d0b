"""Fuzzes one parser with atheris, which the tests do not need and so is installed apart.

    PYTHONPATH=tests python tests/fuzz/run.py TARGET [SECONDS [MAX_BYTES]]

An input that breaks a property is saved in the current folder as crash-*, or as timeout-* if it took over 5 seconds.
"""

import os
import re
import sys
import tempfile
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["colibrid"]):
    from fuzz.properties import TARGETS, Target, scratch_model


def fuzz(target: Target, work: Path, seconds: int = 40, max_bytes: int = 16384) -> None:
    def mutate(data: bytes, most: int, seed: int) -> bytes:
        """Half the changes are to whole words, since JSON is decoded in C, where coverage gives no guidance."""
        dice = Random(seed)
        if dice.random() < 0.5 or not (words := re.findall(rb"\w+|\W", data)):
            return atheris.Mutate(data, most)
        place = dice.randrange(len(words))
        words[place : place + dice.randint(0, 1)] = [dice.choice(dice.choice([target.words, words]))]
        return b"".join(words)[:most]

    folder = scratch_model(work)
    (corpus := work / "corpus").mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
    flags = [f"-max_total_time={seconds}", f"-max_len={max_bytes}", "-timeout=5", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], lambda data: target.check(data, folder), custom_mutator=mutate)
    atheris.Fuzz()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    with tempfile.TemporaryDirectory() as work:
        if not (child := os.fork()):  # libFuzzer ends its process without unwinding, which would leave the folder
            fuzz(TARGETS[sys.argv[1]], Path(work), *map(int, sys.argv[2:]))
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    main()
