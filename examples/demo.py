"""Quantizes a trained LSTM language model and scores it on held-out text. Run `make demo`."""

import jax

import jaxint8
from examples.models import pydoc_lm


def main() -> None:
    model, variables, calibration, held_out, score = pydoc_lm.load()
    print(jaxint8.info(), end="\n\n")

    qmodel, qvariables = jaxint8.quantize(model, variables, data=calibration)
    print(jaxint8.report(qmodel), end="\n\n")

    fp32, int8 = jax.jit(model.apply), jax.jit(qmodel.apply)
    before = score([fp32(variables, ids) for ids in held_out])["perplexity"]
    after = score([int8(qvariables, ids) for ids in held_out])["perplexity"]
    both = jaxint8.compare(model, variables, qmodel, qvariables, data=held_out[:1])

    shares = jaxint8.report(qmodel).engine_shares
    engines = " and ".join(f"{share:.0%} of the work on {name}" for name, share in shares.items())

    print("A byte-level LSTM language model, on held-out text from Python's documentation")
    print("      perplexity  ms a batch  size in MB")
    print(f"FP32  {before:10.4f}  {both.float_seconds * 1e3:10.2f}  {both.float_bytes / 1e6:10.2f}")
    print(f"INT8  {after:10.4f}  {both.seconds * 1e3:10.2f}  {both.bytes / 1e6:10.2f}")
    print(
        f"Perplexity {after / before - 1:+.2%}, {both.speedup:.1f}x the speed and "
        f"{both.float_bytes / both.bytes:.1f}x smaller, with {engines}."
    )


if __name__ == "__main__":
    main()
