"""Time pretrained models in jaxint8, Flax FP32, ONNX Runtime INT8 and OpenVINO INT8.

The weights come from huggingface.co. The inputs are Python's help topics, as text or as speech
synthesized by eSpeak NG. The peers' quantized models are kept in build/peers.
"""

import argparse
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.suite import describe_machine
from benchmarks.whole_models import encoders
from benchmarks.whole_models.contestants import CONTESTANTS
from benchmarks.whole_models.measure import Result, measure
from benchmarks.whole_models.subject import Subject
from benchmarks.whole_models.tables import markdown

SUBJECTS: dict[str, Callable[[], Subject]] = {
    "minilm": encoders.minilm,
    "bert": encoders.bert,
    "whisper": encoders.whisper,
}


def _some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"unknown {unknown}; choose from {', '.join(choices)}")
        return names

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_models", description=__doc__)
    add = parser.add_argument
    for flag, choices in (("--only", SUBJECTS), ("--contestants", CONTESTANTS)):
        everyone = ",".join(choices)
        add(flag, type=_some_of(choices), default=everyone, metavar="A,B", help=f"of {everyone}")
    add("--seconds", type=float, default=8.0, metavar="S", help="timed seconds for each shape")
    add("--json", type=Path, metavar="PATH", help="also write the figures and the peers' operators")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(with_jaxint8="jaxint8" in options.contestants)
    results: list[Result] = []
    for name in options.only:
        results += measure(SUBJECTS[name](), options.contestants, options.seconds)
    print(markdown(results, machine), end="")
    if options.json:
        record = {"machine": asdict(machine), "results": [asdict(result) for result in results]}
        options.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
