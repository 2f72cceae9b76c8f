"""Trains `pydoc_lm.npz` in a few CPU minutes: `python -m examples.models.train_pydoc_lm`."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict

from examples.models import pydoc_lm

_ROWS = 32
_LENGTH = 64


def train(steps: int) -> dict[str, Any]:
    """Returns parameters fitted to the training text. The held-out text is never read."""
    ids = pydoc_lm.encode(pydoc_lm.texts()[0])
    model = pydoc_lm.PydocLM()
    schedule = optax.warmup_cosine_decay_schedule(0.0, 5e-3, steps // 20, steps)
    # The corpus is smaller than the model, so strong weight decay holds off memorisation.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))

    def loss_fn(params: Any, rows: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @jax.jit
    def update(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, rows)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = model.init(jax.random.key(0), ids[None, :_LENGTH])["params"]
    # From Flax's default start, the gates saturate to model byte frequencies and training stalls.
    # Give the head those frequencies, and the first layer inputs of unit variance.
    embedding = params["embed"]["embedding"]
    params["embed"]["embedding"] = embedding / embedding.std()
    counts = np.bincount(ids, minlength=len(embedding)) + 1
    params["head"]["bias"] = np.log(counts / counts.mean()).astype(np.float32)
    state = optimizer.init(params)
    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        starts = rng.integers(len(ids) - _LENGTH, size=(_ROWS, 1))
        params, state, loss = update(params, state, ids[starts + np.arange(_LENGTH + 1)])
        if step % 50 == 0:
            print(f"step {step}: {float(loss) / np.log(2):.3f} bits per byte", flush=True)
    return dict(params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1300)
    parser.add_argument("--output", type=Path, default=pydoc_lm.CHECKPOINT)
    args = parser.parse_args()
    flat = flatten_dict(train(args.steps), sep="/")
    # float16 halves the size of a file that lives in the repository.
    stored: dict[str, Any] = {name: np.asarray(value, np.float16) for name, value in flat.items()}
    np.savez_compressed(args.output, **stored)


if __name__ == "__main__":
    main()
