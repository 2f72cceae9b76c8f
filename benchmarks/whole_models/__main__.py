"""Time whole models in jaxint8, JAX FP32, ONNX Runtime INT8 and OpenVINO INT8.

The encoders of transformers 4, and keras-hub's ResNets and MobileNetV3, are pretrained, with
weights from huggingface.co. The other nets have random weights. The inputs are Python's help
topics, as text or as speech made by eSpeak NG, and scikit-image's photographs. Some models also
race other spellings of themselves: ports to linen, a plain function or Equinox, bfloat16, tiny
images as a dense layer, and ConvTranspose as a sub-pixel convolution. `closed` is a convolutional
net whose jitted function closes over its variables, and `onednn` is jaxint8 with that backend
forced. The peers' quantized models are kept in build/peers.

The rest have tables of their own. `smollm2` gives that model's loss and speed at 8 and 4 bits,
beside llama.cpp's where llama-cpp-python is installed. `spellings` is the same model with scans and
in bfloat16, and `keras-llama` is it in keras-hub.
`stock-berts` are those of transformers 4 and keras-hub, and `experts` is a mixture of experts.
`llama-1.3b-tokens` times a Llama of random weights at 8 and 4 bits.
`smollm2-cost` and `llama-1.3b` give the time and memory of quantizing and loading those two.
"""

import argparse
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.suite import describe_machine
from benchmarks.whole_models import (
    convnets,
    encoders,
    experts,
    libraries,
    lone_convolutions,
    serving,
    spellings,
)
from benchmarks.whole_models.contestants import CONTESTANTS
from benchmarks.whole_models.measure import Result, measure
from benchmarks.whole_models.subject import Subject
from benchmarks.whole_models.tables import markdown

_IN_KERAS = ("mobilenetv3", "unet", "yolo", "ResNet50V2", "DenseNet121", "ConvNeXtTiny")


def _in_keras(name: str, archive: Path | None) -> Subject:
    from benchmarks.whole_models import keras_nets  # Late, as Keras takes seconds to import.

    return keras_nets.subject(name, archive)


# Each is given the archive of pictures, if there is one.
SUBJECTS: dict[str, Callable[[Path | None], Subject]] = {
    "minilm": lambda _: encoders.minilm(),
    "bert": lambda _: encoders.bert(),
    "whisper": lambda _: encoders.whisper(),
    "resnet18": partial(convnets.resnet, 18),
    "resnet50": partial(convnets.resnet, 50),
    "mobilenet": partial(convnets.mobile, "mobilenet"),
    "efficientnet": partial(convnets.mobile, "efficientnet"),
    **{name: partial(_in_keras, name) for name in _IN_KERAS},
    "conv-transpose": lambda _: lone_convolutions.transposed(),
    "tiny-images-1x1": lambda _: lone_convolutions.tiny_images(window=1),
    "tiny-images-3x3": lambda _: lone_convolutions.tiny_images(window=3),
}
# Each is given the command's options, and yields paragraphs of Markdown.
OWN_TABLES: dict[str, Callable[[argparse.Namespace], Iterator[str]]] = {
    "smollm2": lambda options: serving.smollm2(options.text, options.seconds),
    "spellings": lambda options: spellings.paragraphs(options.seconds),
    "stock-berts": lambda options: libraries.berts(options.seconds),
    "keras-llama": lambda options: libraries.keras_llama(options.seconds),
    "experts": lambda options: experts.paragraphs(options.seconds),
    "llama-1.3b-tokens": lambda options: serving.large_tokens(options.seconds),
    "smollm2-cost": lambda _: serving.cost_of_quantizing("smollm2"),
    "llama-1.3b": lambda _: serving.cost_of_quantizing("llama-1.3b"),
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
    for flag, choices in (("--only", SUBJECTS | OWN_TABLES), ("--contestants", CONTESTANTS)):
        everyone = ",".join(choices)
        add(flag, type=_some_of(choices), default=everyone, metavar="A,B", help=f"of {everyone}")
    add("--seconds", type=float, default=8.0, metavar="S", help="timed seconds for each shape")
    add("--pictures", type=Path, metavar="ZIP", help="use these pictures, at least 48 of them")
    add("--text", type=Path, metavar="FILE", help="score SmolLM2 on the start of this text")
    add("--chart", type=Path, metavar="PATH", help="also draw the speed-ups")
    add("--json", type=Path, metavar="PATH", help="also write the figures and the peers' operators")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(with_jaxint8="jaxint8" in options.contestants)
    results: list[Result] = []
    for name in filter(SUBJECTS.__contains__, options.only):
        results += measure(SUBJECTS[name](options.pictures), options.contestants, options.seconds)
    print(markdown(results, machine) if results else f"{machine}.\n", end="", flush=True)
    for name in filter(OWN_TABLES.__contains__, options.only):
        for paragraph in OWN_TABLES[name](options):
            print(f"\n{paragraph}", flush=True)
    if options.chart:
        from benchmarks.chart import draw

        draw({f"{r.model}, {r.shape}": r.seconds for r in results}, str(machine), options.chart)
    if options.json:
        record = {"machine": asdict(machine), "results": [asdict(result) for result in results]}
        options.json.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
